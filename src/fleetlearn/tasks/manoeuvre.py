"""The `manoeuvre` task: from the last seconds of a passing vehicle's track, a roadside unit predicts what it does."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import cKDTree

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress
from fleetlearn.tasks.classify.dataset import HELD_OUT_SHARE, Dataset
from fleetlearn.tasks.classify.problem import create_problem
from fleetlearn.tasks.classify.scores import BALANCED_ACCURACY
from fleetlearn.tasks.dealing import by_owner
from fleetlearn.tasks.settings import TaskSettings
from fleetlearn.tasks.task import MAX_DATA_BYTES, DealtTask
from fleetlearn.world.build import passing_traffic
from fleetlearn.world.movement import Movement
from fleetlearn.world.settings import WorldSettings

MANOEUVRES = ["carry on", "stop", "wait", "move off", "turn left", "turn right"]
PAST_S, AHEAD_S = 4, 3
_STANDING_MPS, _TURN_RAD = 0.5, np.radians(30)


def manoeuvre_task(
    settings: TaskSettings, world: WorldSettings, seed: int, progress: Progress
) -> Callable[[Movement], DealtTask]:
    def deal(movement: Movement) -> DealtTask:
        traffic = passing_traffic(world, settings.drive_s, seed, progress)
        data = sightings(traffic, movement.roadside, settings.sight_m)
        assert data.node is not None
        holdings, tests = (by_owner(data.node[part], movement.learners) for part in (~data.is_test, data.is_test))
        if idle := [str(unit) for unit in range(movement.learners) if not (len(holdings[unit]) and len(tests[unit]))]:
            raise InputError(
                f"world.rsus: too few vehicles pass unit {', '.join(idle[:10])} for a training and a test set. "
                "Move it to a road, or raise task.sight_m, task.drive_s or world.cars."
            )
        problem, _ = create_problem(settings, data, seed, {"balanced_accuracy": BALANCED_ACCURACY})
        return DealtTask(problem, holdings, tests, MANOEUVRES)

    return deal


def sightings(traffic: Movement, units: Array, sight_m: float) -> Dataset:
    """A sample for each second that a vehicle is in a unit's sight. The last fifth of the time is for tests."""
    first, last = traffic.stays[:, 1:].T
    stay = np.repeat(np.arange(len(first)), last - first + 1)
    second = first[stay] + np.arange(len(stay)) - stay.searchsorted(stay)
    test_s = (1 - HELD_OUT_SHARE) * traffic.duration_s
    overlaps_both = (second + AHEAD_S >= test_s) & (second - PAST_S < test_s)
    rows = np.flatnonzero((second - PAST_S >= first[stay]) & (second + AHEAD_S <= last[stay]) & ~overlaps_both)
    tree = cKDTree(traffic.xy[rows])
    if tree.query_ball_point(units, sight_m, return_length=True).sum() * 500 > MAX_DATA_BYTES:
        raise InputError("task.sight_m: the units would see too much to hold. Lower it, or task.drive_s.")
    seen = tree.query_ball_point(units, sight_m, return_sorted=True)
    unit = np.repeat(np.arange(len(units)), list(map(len, seen)))
    rows = rows[np.concatenate([*seen]).astype(int)]
    places = traffic.xy @ [1, 1j]  # as complex numbers, which a division turns
    facing = _facing(places, stay)[rows]
    steps = np.diff(places[rows[:, None] + np.arange(-PAST_S, AHEAD_S + 1)], axis=1) / facing[:, None]
    seen_so_far = np.column_stack([(units[unit] @ [1, 1j] - places[rows]) / facing, steps[:, :PAST_S]])
    x = np.hstack([seen_so_far.real, seen_so_far.imag])
    y = _manoeuvres(steps[:, PAST_S - 1], steps[:, -1])
    return Dataset(x.astype(np.float32), y, MANOEUVRES, second[rows] >= test_s, np.arange(len(y)), unit)


def _facing(places: Array, stay: Array) -> Array:
    """The direction of each row's latest move in its stay, with a length of 1; east before the first."""
    begins = np.diff(stay, prepend=-1) != 0
    steps = np.where(begins, 1, np.diff(places, prepend=0))
    latest = np.maximum.accumulate(np.where(abs(steps) >= _STANDING_MPS, np.arange(len(steps)), 0))
    return np.asarray(steps[latest] / abs(steps[latest]))


def _manoeuvres(now: Array, then: Array) -> Array:
    """From a vehicle's movement in the last second, and in the last of those ahead, as it faces now."""
    stands, will_stand = abs(now) < _STANDING_MPS, abs(then) < _STANDING_MPS
    turn = np.angle(then)
    cases = {
        "wait": stands & will_stand,
        "move off": stands,
        "stop": will_stand,
        "turn left": turn > _TURN_RAD,
        "turn right": turn < -_TURN_RAD,
    }
    return np.select(list(cases.values()), list(map(MANOEUVRES.index, cases)), MANOEUVRES.index("carry on"))
