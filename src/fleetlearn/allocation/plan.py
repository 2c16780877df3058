"""One edge server's decision for a fleet, with its reasons."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fleetlearn.allocation.camera import Camera
from fleetlearn.allocation.columns import LEAST, MOST, checked
from fleetlearn.allocation.policies import SOLVERS, Policy
from fleetlearn.allocation.problem import Problem
from fleetlearn.arrays import Array
from fleetlearn.defaults import MAX_BLUR_PX, MAX_UPLOAD_J, POLICY, SOLVER, WEIGHT
from fleetlearn.errors import InputError, suggestion

BLURRED, LATE, COSTLIER, PASSED_OVER = "too blurred", "cannot finish in time", "costlier", "passed over"
MAX_PAPER_TRIALS = 2000
_MOST_NAMED = 12


@dataclass(frozen=True)
class Chosen:
    """Time and energy are for one round, and the cost is over all rounds."""

    id: str
    cpu_hz: float
    power_w: float
    time_s: float
    energy_j: float
    cost: float


@dataclass(frozen=True)
class Excluded:
    id: str
    reason: str
    detail: str


@dataclass(frozen=True)
class Plan:
    cost: float
    """That of the costliest vehicle chosen."""
    theta: float
    """The local accuracy: a round has ln(1 / theta) local iterations, and there are 1 / (1 - theta) rounds."""
    vehicles: list[Chosen]
    excluded: list[Excluded]

    def summary(self) -> dict[str, Any]:
        return asdict(self)


def allocate(
    fleet: Mapping[str, Any],
    select: int,
    coverage_m: float,
    *,
    time_weight: float = WEIGHT,
    energy_weight: float = WEIGHT,
    max_transmit_energy_j: float = MAX_UPLOAD_J,
    max_blur_px: float = MAX_BLUR_PX,
    camera: Camera = Camera(),  # noqa: B008 - it is frozen
    policy: str = POLICY,
    solver: str = SOLVER,
    seed: int = 0,
) -> Plan:
    """Choose `select` vehicles, one local accuracy, and each one's frequency and power, for the least worst cost.

    `fleet` maps each column's name to an array, as a dict or a pandas table does. `seed` fixes what the
    baseline policies and the paper's solver draw.
    """
    _check_settings(select, coverage_m, time_weight, energy_weight, max_transmit_energy_j, max_blur_px, solver, seed)
    way = Policy.named(policy)
    ids, columns = checked(fleet)
    problem = fleet_problem(columns, coverage_m, max_transmit_energy_j, time_weight, energy_weight)
    blur_px, most_iterations = camera.blur_px(columns["speed_mps"]), problem.most_iterations()
    left_out = {
        n: Excluded(ids[n], BLURRED, f"{blur_px[n]:.4g} pixels, above the limit of {max_blur_px:g}")
        if blur_px[n] > max_blur_px
        else _late(ids[n], problem, n, 0)
        for n in np.flatnonzero((blur_px > max_blur_px) | (most_iterations <= 0)).tolist()
    }
    able = np.setdiff1d(np.arange(len(ids)), list(left_out))
    if len(able) < select:
        raise InputError(_too_few(len(able), select, list(left_out.values())))
    if (solver, way.selection) == ("paper", "optimal") and select * len(able) > MAX_PAPER_TRIALS:
        raise InputError(
            f"The paper's solver would try about {select * len(able):,} sets, and takes at most "
            f"{MAX_PAPER_TRIALS:,}. Use the exact solver."
        )

    speed_mps, position_m = columns["speed_mps"][able], columns["position_m"][able]
    places, found = way.decide(problem[able], int(select), speed_mps, position_m, solver, np.random.default_rng(seed))
    chosen, own = able[places], problem[able[places]]
    rows = np.column_stack([*found[1:], own.time_s(*found), own.energy_j(*found), own.cost(*found)]).tolist()
    vehicles = [Chosen(ids[n], *row) for n, row in sorted(zip(chosen.tolist(), rows, strict=True))]

    others = np.setdiff1d(able, chosen)
    if way == ("optimal", "optimal") and solver == "exact":
        in_time = others[most_iterations[others] >= found.iterations]
        costs = problem[in_time].cost(*SOLVERS["exact"].resources(problem[in_time], found.iterations))
        left_out |= {n: _late(ids[n], problem, n, found.iterations) for n in np.setdiff1d(others, in_time).tolist()}
        for n, cost in zip(in_time.tolist(), costs.tolist(), strict=True):
            left_out[n] = Excluded(ids[n], COSTLIER, f"it would cost {cost:.4g}")
    else:
        left_out |= {n: Excluded(ids[n], PASSED_OVER, _PREFERRED[way.selection]) for n in others.tolist()}
    worst = max(vehicle.cost for vehicle in vehicles)
    return Plan(worst, math.exp(-found.iterations), vehicles, [left_out[n] for n in sorted(left_out)])


_PREFERRED = {
    "optimal": "others were found cheaper",
    "vbs": "others are slower",
    "pbs": "others are nearer the entrance",
    "random": "others were drawn",
}


def fleet_problem(
    columns: Mapping[str, Array],
    coverage_m: float,
    max_transmit_energy_j: float,
    time_weight: float,
    energy_weight: float,
) -> Problem:
    ahead_m = coverage_m - columns["position_m"]
    residence_time_s = ahead_m / np.maximum(columns["speed_mps"], LEAST)  # Eq. 2
    cycles, load = columns["data_bits"] * columns["cycles_per_bit"], columns["model_bits"] / columns["link_state"]
    return Problem.of(
        cycles, load, residence_time_s, columns["max_cpu_hz"], max_transmit_energy_j, time_weight, energy_weight
    )


def _late(name: str, problem: Problem, n: int, iterations: float) -> Excluded:
    upload_s = problem.load[n] / math.sqrt(problem.max_power_w[n])
    needed_s = iterations * problem.cycles[n] / problem.max_cpu_hz[n] + upload_s
    work = "a round at this theta" if iterations else "the upload alone"
    return Excluded(name, LATE, f"it stays {problem.deadline_s[n]:.3g} s, and {work} takes {needed_s:.3g} s at best")


def _too_few(able: int, select: int, left_out: list[Excluded]) -> str:
    parts = [f"Only {able} of the {able + len(left_out)} vehicles can take part, and {select} are to be selected."]
    remedies = ["Select fewer"] * bool(able)
    for reason, remedy in ((BLURRED, "raise the blur limit"), (LATE, "raise the coverage or the transmit energy")):
        if named := [f"{each.id} ({each.detail})" for each in left_out if each.reason == reason]:
            more = f", and {len(named) - _MOST_NAMED:,} more" * (len(named) > _MOST_NAMED)
            parts.append(f"{reason.capitalize()}: {', '.join(named[:_MOST_NAMED])}{more}.")
            remedies.append(remedy)
    return " ".join([*parts, f"{', or '.join(remedies or ['add vehicles']).capitalize()}."])


def _check_settings(
    select: int,
    coverage_m: float,
    time_weight: float,
    energy_weight: float,
    max_transmit_energy_j: float,
    max_blur_px: float,
    solver: str,
    seed: int,
) -> None:
    for name, count, least in (("number of vehicles to select", select, 1), ("seed", seed, 0)):
        if not (least <= count < math.inf and count == int(count)):
            raise InputError(f"The {name} is {count}. Give a whole number from {least} up.")
    for name, value in (("coverage", coverage_m), ("most transmit energy", max_transmit_energy_j)):
        if not LEAST <= value <= MOST:
            raise InputError(f"The {name} is {value:g}. Give a finite number above 0.")
    for name, value in (("time weight", time_weight), ("energy weight", energy_weight)):
        if not 0 <= value <= MOST:
            raise InputError(f"The {name} is {value:g}. Give a finite number from 0 up.")
    if not max_blur_px >= 0:
        raise InputError(f"The blur limit is {max_blur_px:g}. Give a number from 0 up.")
    if time_weight + energy_weight < LEAST:
        raise InputError("The time weight and the energy weight are both 0, so nothing has a cost. Raise one.")
    if solver not in SOLVERS:
        raise InputError(f"{solver} is not a solver. {suggestion(solver, SOLVERS)}")
