"""From a recording to a movement over the run's window."""

import logging
import math

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.world.movement import Movement, find_stays
from fleetlearn.world.settings import MAX_VEHICLES, WorldSettings
from fleetlearn.world.traces.recording import Recording

MAX_VEHICLE_SECONDS = 50_000_000
_SLACK_S = 1e-4  # times since 1970 lose their last digits

log = logging.getLogger(__name__)


def trace_movement(recording: Recording, world: WorldSettings, duration_s: float) -> Movement:
    path = recording.path
    for notice in recording.facts.notices():
        log.warning("%s: %s", path.name, notice)
    spans = presence(recording, world.start_s, math.ceil(duration_s))
    presence_s = np.bincount(spans[:, 0], spans[:, 2] - spans[:, 1])
    longest = np.argsort(-presence_s, kind="stable")[: np.count_nonzero(presence_s)][: world.vehicles]
    if len(longest) > MAX_VEHICLES:
        raise InputError(f"{path} has {len(longest):,} vehicles. Set world.vehicles to at most {MAX_VEHICLES:,}.")
    if presence_s[longest].sum() > MAX_VEHICLE_SECONDS:
        raise InputError(
            f"{path}: the run has over {MAX_VEHICLE_SECONDS:,} vehicle-seconds. Lower duration or world.vehicles."
        )
    vehicle, second, xy = each_second(recording, spans[np.isin(spans[:, 0], longest)], world.start_s)
    stays, in_a_stay = find_stays(vehicle, second, xy)
    if not len(stays):
        raise InputError(
            f"{path}: no vehicle is present for a whole second in the {duration_s:g} s after world.start_s = "
            f"{world.start_s:g}. The trace lasts {recording.facts.length_s:g} s; "
            "`fleetlearn inspect` says when it is busy."
        )
    length_s = math.floor(recording.facts.length_s - world.start_s + _SLACK_S)
    if length_s < duration_s:
        log.warning("%s ends after %d s, so the run does too.", path.name, length_s)
    chosen, stays[:, 0] = np.unique(stays[:, 0], return_inverse=True)
    return Movement(recording.names[chosen].tolist(), stays, xy[in_a_stay], min(duration_s, length_s))


def presence(recording: Recording, start_s: float, seconds: int) -> Array:
    """A row for each unbroken drive in a window: its vehicle, first and last whole second, and first and last fix."""
    first_fix, last_fix = np.flatnonzero(np.diff(recording.is_leg, prepend=False)).reshape(-1, 2).T
    first = np.maximum(np.ceil(recording.time_s[first_fix] - start_s - _SLACK_S), 0).astype(int)
    last = np.minimum(np.floor(recording.time_s[last_fix] - start_s + _SLACK_S), seconds).astype(int)
    return np.column_stack([recording.vehicle[first_fix], first, last, first_fix, last_fix])[last > first]


def each_second(recording: Recording, spans: Array, start_s: float) -> tuple[Array, Array, Array]:
    """Vehicles, whole seconds and positions over rows of `presence`, interpolated between neighbouring fixes."""
    counts = spans[:, 2] - spans[:, 1] + 1
    ends = counts.cumsum()
    second = np.repeat(spans[:, 1] - (ends - counts), counts) + np.arange(counts.sum())
    xy = np.empty((len(second), 2))
    for (first_fix, last_fix), end, count in zip(spans[:, 3:].tolist(), ends.tolist(), counts.tolist(), strict=True):
        fixes, rows = slice(first_fix, last_fix + 1), slice(end - count, end)
        for axis, known in enumerate((recording.x, recording.y)):
            xy[rows, axis] = np.interp(second[rows] + start_s, recording.time_s[fixes], known[fixes])
    return np.repeat(spans[:, 0], counts), second, xy
