"""The paper's Algorithm 1: frequencies and powers, by projected subgradient ascent on the Lagrangian dual."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fleetlearn.allocation.problem import CAPACITANCE, Problem, Resources, positive_root
from fleetlearn.arrays import Array

_MOST_STEPS, _PRECISION = 300, 1e-5
_LEAST_SHARE = 1e-3  # at 0 a vehicle's cost would not count, and its resources would be undefined


class Step(NamedTuple):
    multipliers: Array
    """Rows for the deadline, the power, the frequency and the cost. Each constraint is scaled to a limit of 1."""
    best: Resources
    """Each vehicle's cheapest feasible iterate so far, since the method is no descent."""


def ascend(problem: Problem, iterations: float) -> Iterator[Step]:
    best = np.array([problem.max_cpu_hz, problem.max_power_w])
    least = problem.cost(iterations, *best)
    work, rounds = iterations * problem.cycles, -1 / np.expm1(-iterations)
    multipliers = np.zeros((4, len(problem)))
    multipliers[3] = 1 / len(problem)
    for step in range(1, _MOST_STEPS + 1):
        deadline, power, frequency, shares = multipliers
        worth = np.maximum(shares, _LEAST_SHARE) * rounds / least.max()
        # A weight of 0 leaves the Lagrangian without a minimum until another multiplier has grown.
        second = np.maximum(deadline / problem.deadline_s + worth * problem.time_weight, 1e-9 * worth)
        joule = worth * max(problem.energy_weight, 1e-9)
        # Eq. 22 and 23.
        cpu_hz = positive_root(2 * joule * CAPACITANCE * work, frequency / problem.max_cpu_hz, second * work)
        power_w = positive_root(2 * power / problem.max_power_w, joule * problem.load, second * problem.load) ** 2

        capped = _within_limits(problem, iterations, cpu_hz, power_w)
        costs = problem.cost(iterations, *capped)
        better = (costs < least) & (problem.time_s(iterations, *capped) <= problem.deadline_s)
        best, least = np.where(better, capped, best), np.where(better, costs, least)

        used = problem.time_s(iterations, cpu_hz, power_w), power_w, cpu_hz, costs
        limits = problem.deadline_s, problem.max_power_w, problem.max_cpu_hz, np.full(len(costs), costs.max())
        moved = np.maximum(0, multipliers + 0.1 / step * np.minimum(1, np.divide(used, limits) - 1))
        moved[3] /= moved[3].sum()
        yield Step(moved, Resources(iterations, *best))
        if np.linalg.norm(moved - multipliers, axis=1).max() < _PRECISION:
            return
        multipliers = moved


def _within_limits(problem: Problem, iterations: float, cpu_hz: Array, power_w: Array) -> Array:
    """An iterate, cut to the caps and hurried if it is late. Unless a cap is in the way, it is then feasible."""
    caps = np.array([problem.max_cpu_hz, problem.max_power_w])
    capped = np.minimum([cpu_hz, power_w], caps)
    haste = np.maximum(1, problem.time_s(iterations, *capped) / problem.deadline_s * (1 + 1e-12))
    return np.asarray(np.minimum(capped * [haste, haste**2], caps))
