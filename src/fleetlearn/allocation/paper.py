"""The paper's solver: Algorithms 3 and 4, over Algorithms 1 and 2. It has the functions that `exact` has."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fleetlearn.allocation.harmony import search
from fleetlearn.allocation.problem import Problem, Resources
from fleetlearn.allocation.subgradient import ascend
from fleetlearn.arrays import Array

_PENALTY = 1e9
_MOST_ALTERNATIONS, _PRECISION = 20, 1e-4


class Addition(NamedTuple):
    costs: dict[int, float]
    """For each vehicle not yet chosen, the worst cost if it were added."""
    chosen: list[int]
    resources: Resources


def select(problem: Problem, count: int, random: np.random.Generator) -> tuple[Array, Resources]:
    *_, last = additions(problem, count, random)
    return np.array(last.chosen), last.resources


def additions(problem: Problem, count: int, random: np.random.Generator) -> Iterator[Addition]:
    """Algorithm 4: add, each time, the vehicle that leaves the worst cost least."""
    chosen: list[int] = []
    for _ in range(count):
        tried = {new: joint(problem[[*chosen, new]], random) for new in range(len(problem)) if new not in chosen}
        costs = {new: _worst(problem[[*chosen, new]], found) for new, found in tried.items()}
        chosen = [*chosen, min(costs, key=costs.__getitem__)]
        yield Addition(costs, chosen, tried[chosen[-1]])


def joint(problem: Problem, random: np.random.Generator) -> Resources:
    return min(alternations(problem, random), key=lambda found: _worst(problem, found))


def alternations(problem: Problem, random: np.random.Generator) -> Iterator[Resources]:
    """Algorithm 3, from a random theta that all can finish."""
    found = resources(problem, random_iterations(problem, random))
    yield found
    for _ in range(_MOST_ALTERNATIONS):
        before, found = found, resources(problem, iterations(problem, found.cpu_hz, found.power_w, random))
        yield found
        if math.isclose(_worst(problem, before), _worst(problem, found), rel_tol=_PRECISION):
            return


def resources(problem: Problem, iterations: float) -> Resources:
    *_, last = ascend(problem, iterations)
    return last.best


def iterations(problem: Problem, cpu_hz: Array, power_w: Array, random: np.random.Generator) -> float:
    *_, thetas = harmonies(problem, cpu_hz, power_w, random)
    return min(-math.log(thetas[0]), float(problem.most_iterations(cpu_hz, power_w).min()))


def harmonies(problem: Problem, cpu_hz: Array, power_w: Array, random: np.random.Generator) -> Iterator[list[float]]:
    """Algorithm 2 on Eq. 31."""
    fixed = problem.round_cost(0, cpu_hz, power_w)
    lines = list(zip((problem.round_cost(1, cpu_hz, power_w) - fixed).tolist(), fixed.tolist(), strict=True))
    most = float(problem.most_iterations(cpu_hz, power_w).min())

    def badness(theta: float) -> float:
        count = -math.log(theta)
        return float(max([count * each + once for each, once in lines]) / (1 - theta) + _PENALTY * max(0, count - most))

    return search(badness, min(math.exp(-most), 1 - 1e-16), random)


def random_iterations(problem: Problem, random: np.random.Generator) -> float:
    """Those of a theta drawn uniformly from what all can finish."""
    most = float(problem.most_iterations().min())
    return min(most, -math.log1p((1 - random.random()) * math.expm1(-most)))


def _worst(problem: Problem, found: Resources) -> float:
    return float(problem.cost(*found).max())
