"""The exact solver beside the paper's algorithms and greedy selection over cvxpy, on the paper's Table II fleets.

Run it from the project's root, as `python -m benchmarks.allocation`: cvxpy's model is that of the tests.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

import fleetlearn
from fleetlearn.allocation.fleets import COVERAGE_M, table_two_fleet
from fleetlearn.arrays import Array
from fleetlearn.reproduction.selection.figure import able_fleet
from tests.allocation.reference import Convex

SELECT = 5


def timed[Value](work: Callable[[], Value]) -> tuple[Value, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def greedy_over_cvxpy(programs: list[Convex], fleet: dict[str, Array], able: Array) -> float:
    """The programs are compiled already, and theta is found only as finely as a cost within 0.1% needs."""
    chosen: list[int] = []
    for program in programs:
        candidates = (new for new in able.tolist() if new not in chosen)
        cost, best = min((program.least_cost(fleet, [*chosen, n], COVERAGE_M, precision=1e-3), n) for n in candidates)
        chosen.append(best)
    return float(cost)


def deadline_binds(plan: fleetlearn.Plan, fleet: dict[str, Array], coverage_m: float) -> bool:
    stay_s = (coverage_m - fleet["position_m"]) / fleet["speed_mps"]
    return any(vehicle.time_s > 0.999 * stay_s[int(vehicle.id)] for vehicle in plan.vehicles)


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=20)
    random = np.random.default_rng(1)
    programs = [Convex(size) for size in range(1, SELECT + 1)]
    fleets = [able_fleet(random, SELECT) for _ in range(parser.parse_args().fleets)]
    greedy_over_cvxpy(programs, fleets[0][0], fleets[0][2])

    seconds: dict[str, list[float]] = {"exact": [], "paper": [], "cvxpy": []}
    costs: dict[str, list[float]] = {name: [] for name in seconds}
    gaps: dict[bool, list[float]] = {True: [], False: []}
    for fleet, _, able in fleets:
        plans = {}
        for solver in ("exact", "paper"):
            plans[solver], taken_s = timed(partial(fleetlearn.allocate, fleet, SELECT, COVERAGE_M, solver=solver))
            seconds[solver].append(taken_s)
            costs[solver].append(plans[solver].cost)
        cost, taken_s = timed(partial(greedy_over_cvxpy, programs, fleet, able))
        seconds["cvxpy"].append(taken_s)
        costs["cvxpy"].append(cost)
        gaps[deadline_binds(plans["exact"], fleet, COVERAGE_M)].append(plans["paper"].cost / plans["exact"].cost)
        # On Table II's 10 m some deadline nearly always binds, so each fleet is also put on a longer road.
        ours, theirs = (fleetlearn.allocate(fleet, SELECT, 50, solver=solver) for solver in ("exact", "paper"))
        gaps[deadline_binds(ours, fleet, 50)].append(theirs.cost / ours.cost)

    for name in seconds:
        slower, costlier = (list(np.divide(each[name], each["exact"])) for each in (seconds, costs))
        print(f"{name}: {spread(seconds[name], '.4f')} s; time {spread(slower, '.0f')}; cost {spread(costlier, '.6f')}")
    for binds, ratios in gaps.items():
        print(f"the paper's cost, {'a' if binds else 'no'} deadline binding: {spread(ratios, '.4f')} in {len(ratios)}")
    crowds = [partial(fleetlearn.allocate, table_two_fleet(random, 10_000), 1000, COVERAGE_M) for _ in range(5)]
    print(f"1,000 of 10,000: {spread([timed(crowd)[1] for crowd in crowds], '.3f')} s")


if __name__ == "__main__":
    main()
