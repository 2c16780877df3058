"""The time, bytes and energy that a method needs to reach a target score."""

import tomllib
from collections.abc import Sequence
from itertools import pairwise

from fleetlearn.experiment.folder import SCENARIO
from fleetlearn.experiment.results import Result

COSTS = ("time_s", "bytes_sent", "energy_j")

type Costs = dict[str, float | None]


def has_decaying_rate(run: Result) -> bool:
    """Return True if the stored `training.schedule` made the learning rate depend on the run's duration.

    Real nodes apply no schedule, and a result without a run directory has none.
    """
    path = run.out / SCENARIO
    if run.runtime == "devices" or not path.is_file():
        return False
    return bool(tomllib.loads(path.read_text(encoding="utf-8"))["training"]["schedule"] != "constant")


def interpolate_crossing_costs(run: Result, score: str, sign: int, target: float) -> Costs | None:
    """Return the costs at the curve's first crossing of `target`, or None. Valid at a constant learning rate."""
    for previous, point in pairwise([run.curve[0], *run.curve]):
        start, end = previous[score], point[score]
        if end is not None and sign * (end - target) >= 0:
            fraction = 1 if start is None or start == end else (target - start) / (end - start)
            costs: Costs = {
                cost: (1 - fraction) * (previous.get(cost) or 0) + fraction * (point.get(cost) or 0) for cost in COSTS
            }
            return costs | ({"energy_j": None} if run.energy_j is None else {})
    return None


def find_complete_run_costs(
    run: Result, results: Sequence[Result], score: str, sign: int, target: float
) -> Costs | None:
    """Return the total costs of the shortest run whose final score reaches `target`, or None.

    The candidates are `run` and those of `results` that differ from it only by a shorter `duration`. A crossing point
    is not used, because under a decaying rate it measures when the schedule decays and scales with `duration`.
    """
    final_points = [
        other.curve[-1]
        for other in results
        if (other.method, other.seed) == (run.method, run.seed)
        and other.simulated_s <= run.simulated_s
        and other.sweep | {"duration": 0} == run.sweep | {"duration": 0}
    ]
    for point in sorted(final_points, key=lambda point: point["time_s"] or 0):
        if (value := point[score]) is not None and sign * (value - target) >= 0:
            return {cost: point.get(cost) for cost in COSTS}
    return None
