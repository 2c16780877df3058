"""Dropping the fixes that cannot be right, and finding between which of the rest a vehicle drove."""

from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.world.movement import TELEPORT_MPS
from fleetlearn.world.traces import degrees
from fleetlearn.world.traces.fixes import Fixes, tally
from fleetlearn.world.traces.held_positions import has_held_positions, interpolate_held_positions

MAX_SPAN_YEARS = 10
GAP_PERIODS, SHORTEST_GAP_S, LONGEST_BRIDGE_S = 5, 2.5, 900
FAR_M, FAR_SPREADS = 100_000, 4
_DAY_S, _HOUR_S, _YEAR_S = 86_400, 3600, 31_557_600
_FEWEST_OWN_STEPS = 4
_SAMPLE = 200_000
_MOST_METRES = 1e8


def clean(path: Path, fixes: Fixes) -> str:
    """Leave the fixes sorted and in metres. Give the projection, if they were in degrees."""
    _check_some_remain(path, fixes)
    if fixes.has_only_clocks:
        _pass_midnight(path, fixes)
    _drop_wild_times(path, fixes)
    if not fixes.in_degrees:
        fixes.drop((abs(fixes.x) > _MOST_METRES) | (abs(fixes.y) > _MOST_METRES), "fixes not on Earth")
    _check_some_remain(path, fixes)
    fixes.sort()
    degrees.settle(path, fixes)
    projection = ""
    if fixes.in_degrees:
        fixes.drop((fixes.x == 0) & (fixes.y == 0), "fixes at (0, 0)")
        fixes.drop(~degrees.is_on_earth(fixes.x, fixes.y), "fixes not on Earth")
        _check_some_remain(path, fixes)
        projection = degrees.projection_around(_sample(fixes.x), _sample(fixes.y))
        fixes.x, fixes.y = degrees.projected(projection, fixes.x, fixes.y)
    if not fixes.is_continuous:
        _drop_far(fixes)
        is_repeat = (fixes.vehicle[1:] == fixes.vehicle[:-1]) & (fixes.time_s[1:] == fixes.time_s[:-1])
        fixes.drop(np.append(False, is_repeat), "fixes repeating a vehicle and time")
        step_s, step_m = fixes.steps()
        if fixes.is_mesoscopic or has_held_positions(step_s, step_m):
            interpolate_held_positions(fixes, (step_s > 0) & ~_gaps(fixes.vehicle[1:], step_s))
            step_s, step_m = fixes.steps()
        _drop_spikes(fixes, step_s, step_m)
    return projection


def legs(fixes: Fixes, step_s: Array, step_m: Array) -> tuple[Array, Array]:
    """Which steps are gaps, and which others are teleports."""
    is_gap = np.zeros(len(step_s), bool) if fixes.is_continuous else _gaps(fixes.vehicle[1:], step_s)
    return is_gap, _is_jump(step_s, step_m) & ~is_gap


def _check_some_remain(path: Path, fixes: Fixes) -> None:
    if not len(fixes.vehicle):
        raise InputError(
            f"{path} holds no vehicles, once these are left out: {tally(fixes.dropped)}. Check its columns."
        )


def _sample(column: Array) -> Array:
    return column[:: len(column) // _SAMPLE + 1]


def _pass_midnight(path: Path, fixes: Fixes) -> None:
    """Times of day that run up to midnight and on from it, with hours of nothing between, began the day before."""
    times_s = np.unique(fixes.time_s)
    if not _DAY_S - _HOUR_S < times_s[-1] - times_s[0] < _DAY_S:
        return
    pauses_s = np.diff(times_s)
    if pauses_s.max() > _DAY_S / 2:
        fixes.time_s[fixes.time_s <= times_s[pauses_s.argmax()]] += _DAY_S
        fixes.notes.append("The clock times pass midnight, and those after it are read as the next day's.")
        return
    fixes.take(np.argsort(fixes.vehicle, kind="stable"))
    step_s, _ = fixes.steps()
    if (back_s := step_s[step_s < 0]).size and (back_s < -_DAY_S / 2).all():
        raise InputError(f"{path}: the clock times pass midnight and cover over 12 hours. Add the date to them.")


def _drop_wild_times(path: Path, fixes: Fixes) -> None:
    if fixes.time_s.max() > fixes.time_s.min() + MAX_SPAN_YEARS * _YEAR_S:
        is_wild = abs(fixes.time_s - np.median(fixes.time_s)) > MAX_SPAN_YEARS * _YEAR_S / 2
        if is_wild.mean() > 0.05:
            raise InputError(
                f"{path}: its times span more than {MAX_SPAN_YEARS} years, from {fixes.time_s.min():g} s to "
                f"{fixes.time_s.max():g} s. Give a shorter stretch, or the time's unit with --columns "
                "(world.columns), as in time_ms, time_us or time_ns."
            )
        fixes.drop(is_wild, "fixes years from the rest")


def _drop_far(fixes: Fixes) -> None:
    x, y = _sample(fixes.x), _sample(fixes.y)
    centre_x, centre_y = np.median(x), np.median(y)
    reach_m = max(FAR_M, FAR_SPREADS * np.quantile(np.hypot(x - centre_x, y - centre_y), 0.9, method="lower"))
    is_near = (fixes.x > centre_x - reach_m) & (fixes.x < centre_x + reach_m)
    is_near &= (fixes.y > centre_y - reach_m) & (fixes.y < centre_y + reach_m)
    fixes.drop(~is_near, f"fixes over {reach_m / 1000:,.0f} km from the middle of the rest")


def _is_jump(step_s: Array, step_m: Array) -> Array:
    return np.asarray(step_m > TELEPORT_MPS * np.maximum(step_s, 1))


def _drop_spikes(fixes: Fixes, step_s: Array, step_m: Array) -> None:
    """A fix that is out of reach of its neighbours, while they are in reach of each other or it has only one."""
    jumps, ends = np.pad(_is_jump(step_s, step_m), 2), np.pad(np.isnan(step_s), 2, constant_values=True)
    is_calm = ~(jumps | ends)
    is_spike = (ends[1:-2] & jumps[2:-1] & is_calm[3:]) | (is_calm[:-3] & jumps[1:-2] & ends[2:-1])
    between = np.flatnonzero(jumps[1:-2] & jumps[2:-1])
    time_s, x, y = (column[between + 1] - column[between - 1] for column in (fixes.time_s, fixes.x, fixes.y))
    is_spike[between] = ~_is_jump(time_s, np.hypot(x, y))
    fixes.drop(is_spike, "fixes leaping away from their track")


def _gaps(vehicle: Array, step_s: Array) -> Array:
    """Steps much longer than is usual, both in the trace and for their vehicle."""
    known_s = _sample(step_s[step_s > 0])
    period_s = float(np.median(known_s)) if len(known_s) else 0
    longest_s = min(max(LONGEST_BRIDGE_S, 2.5 * period_s), _HOUR_S)
    is_gap = step_s > np.clip(GAP_PERIODS * period_s, SHORTEST_GAP_S, longest_s)
    doubtful = np.unique(vehicle[is_gap])
    for first, end in zip(vehicle.searchsorted(doubtful), vehicle.searchsorted(doubtful, "right"), strict=True):
        own_s = step_s[first:end]
        if np.count_nonzero(own_s > 0) >= _FEWEST_OWN_STEPS:
            is_gap[first:end] &= own_s > min(GAP_PERIODS * np.median(own_s[own_s > 0]), longest_s)
    return np.asarray(is_gap)
