"""Traces that repeat a position and then jump, as SUMO's mesoscopic model does for each road segment."""

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.world.traces.fixes import Fixes

_MIN_JUMP_COUNT, _MIN_JUMP_M = 4, 5
_MAX_ACCELERATION_MPS2 = 10


def has_held_positions(step_s: Array, step_m: Array) -> bool:
    """Return True if most moves start from rest and are too long for any vehicle's acceleration."""
    is_move = (step_s[1:] > 0) & (step_m[1:] > 0)
    is_from_rest = is_move & (step_s[:-1] > 0) & (step_m[:-1] == 0)
    max_distance_m = np.maximum(_MIN_JUMP_M, _MAX_ACCELERATION_MPS2 / 2 * step_s[1:][is_from_rest] ** 2)
    jump_count = np.count_nonzero(step_m[1:][is_from_rest] > max_distance_m)
    return bool(jump_count >= _MIN_JUMP_COUNT and jump_count > np.count_nonzero(is_move) / 2)


def interpolate_held_positions(fixes: Fixes, is_connected: Array) -> None:
    """Move each repeated position linearly towards the next distinct one. `is_connected` has one entry per step."""
    is_repeat = is_connected & (np.diff(fixes.x) == 0) & (np.diff(fixes.y) == 0)
    starts = np.flatnonzero(np.append(True, ~is_repeat))
    is_stale = _find_stale_starts(fixes, starts, is_connected)
    is_repeat[starts[is_stale] - 1] = True
    starts = starts[~is_stale]
    rows = np.flatnonzero(is_repeat) + 1
    next_index = starts.searchsorted(rows)
    has_target = np.append(is_connected[starts[1:] - 1], False)[next_index - 1]
    start = starts[next_index - 1]
    end = np.where(has_target, starts.take(next_index, mode="clip"), start)
    duration_s = np.where(has_target, fixes.time_s[end] - fixes.time_s[start], np.inf)
    fraction = (fixes.time_s[rows] - fixes.time_s[start]) / duration_s
    for axis in (fixes.x, fixes.y):
        axis[rows] = axis[start] + fraction * (axis[end] - axis[start])
    fixes.notes.append("Positions are held and then jump, as in SUMO's mesoscopic model, so they are interpolated.")


def _find_stale_starts(fixes: Fixes, starts: Array, is_connected: Array) -> Array:
    """Return which of the rows in `starts` jump back to an earlier position, away from the next one.

    While a vehicle is inside a junction, SUMO's mesoscopic model reports the start of the edge that it has just left.
    """
    vehicle, position = fixes.vehicle[starts], fixes.x[starts] + 1j * fixes.y[starts]
    order = np.lexsort((position.imag, position.real, vehicle))
    is_revisit = np.zeros(len(starts), bool)
    is_revisit[order[1:]] = (np.diff(vehicle[order]) == 0) & (np.diff(position[order]) == 0)
    has_previous = np.append(False, is_connected[starts[1:] - 1])
    previous, following = np.roll(position, 1), np.roll(position, -1)
    is_backward = ~np.roll(has_previous, -1) | (abs(following - position) > abs(following - previous))
    return np.asarray(is_revisit & has_previous & is_backward)
