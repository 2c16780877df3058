"""The optimum of the whole problem, selection included.

At a given number of iterations the vehicles are independent, each has a closed form, and the best are the
cheapest. What is left is one variable, over which the K-th least cost can have several minima and jumps.
Branch and bound finds the lowest: a round's least cost is convex in the iterations, so its tangents bound it.
"""

import numpy as np
from scipy.optimize import minimize_scalar

from fleetlearn.allocation.problem import CAPACITANCE, Problem, Resources, positive_root
from fleetlearn.arrays import Array

_TOLERANCE = 1e-10
_BRANCHES, _MOST_LEVELS = 16, 14
_HZ_AT_UNIT_PRICE = (2 * CAPACITANCE) ** (-1 / 3)


def select(problem: Problem, count: int, random: np.random.Generator) -> tuple[Array, Resources]:
    """The best `count` of vehicles that can all finish something in time, and their resources."""
    vehicles, limits = np.arange(len(problem)), problem.most_iterations()
    starts, width = np.zeros(1), np.sort(limits)[-count]
    best_cost, best_iterations, best_vehicles = np.inf, width, np.argsort(limits)[-count:]
    for _ in range(_MOST_LEVELS):
        width /= _BRANCHES
        starts = (starts[:, None] + width * np.arange(_BRANCHES)).ravel()
        costs, bounds = _costs_and_bounds(problem[vehicles], starts[:, None], width)
        worst = np.partition(costs, count - 1)[:, count - 1]
        if worst[at := worst.argmin()] < best_cost:
            best_cost, best_iterations = worst[at], starts[at]
            best_vehicles = vehicles[np.argsort(costs[at], kind="stable")[:count]]
        promising = bounds < best_cost * (1 - _TOLERANCE)
        open_cells = promising.sum(1) >= count
        if not open_cells.any():
            break
        starts, vehicles = starts[open_cells], vehicles[promising[open_cells].any(0)]
    return best_vehicles, resources(problem[best_vehicles], float(best_iterations))


def joint(problem: Problem, random: np.random.Generator) -> Resources:
    """For all these vehicles."""
    return resources(problem, select(problem, len(problem), random)[1].iterations)


def resources(problem: Problem, iterations: float) -> Resources:
    """Each vehicle's cheapest frequency and power, for iterations that it can finish."""
    return Resources(iterations, *_at_price(problem, _price(problem, iterations)))


def iterations(problem: Problem, cpu_hz: Array, power_w: Array, random: np.random.Generator) -> float:
    """The best number for these resources."""

    def worst(share: float) -> float:
        return float(problem.cost(share * most, cpu_hz, power_w).max())

    most = float(problem.most_iterations(cpu_hz, power_w).min())
    return most * min(1.0, float(minimize_scalar(worst, bounds=(0, 1), options={"xatol": 1e-12}).x), key=worst)


def _price(problem: Problem, iterations: Array | float) -> Array:
    """The joules that a second is worth to each vehicle: what the weights say, or more if its deadline needs it."""
    work, deadline_s = iterations * problem.cycles, problem.deadline_s
    # Time falls with the price along four curves, as neither, either or both of frequency and power are capped.
    computing_s = work / _HZ_AT_UNIT_PRICE
    with np.errstate(divide="ignore", invalid="ignore"):
        neither = positive_root(problem.load, computing_s, deadline_s) ** -6
        at_top_power = (computing_s / np.maximum(0, deadline_s - problem.upload_s(problem.max_power_w))) ** 3
        at_top_hz = (problem.load / np.maximum(0, deadline_s - work / problem.max_cpu_hz)) ** 2
        weighed = np.divide(problem.time_weight, problem.energy_weight)
    both = np.maximum(problem.max_power_w, (problem.max_cpu_hz / _HZ_AT_UNIT_PRICE) ** 3)
    return np.asarray(np.fmin(both, np.fmax(np.fmax(neither, weighed), np.fmax(at_top_power, at_top_hz))))


def _at_price(problem: Problem, price: Array) -> tuple[Array, Array]:
    return np.minimum(problem.max_cpu_hz, _HZ_AT_UNIT_PRICE * np.cbrt(price)), np.minimum(problem.max_power_w, price)


def _costs_and_bounds(problem: Problem, starts: Array, width: float) -> tuple[Array, Array]:
    """Each vehicle's cost at each start, and the least that it can be up to `width` further."""
    price = _price(problem, starts)
    cpu_hz, power_w = _at_price(problem, price)
    round_cost = np.where(starts <= problem.most_iterations(), problem.round_cost(starts, cpu_hz, power_w), np.inf)
    second = np.maximum(problem.time_weight, problem.energy_weight * price)
    slope = problem.cycles * (second / cpu_hz + problem.energy_weight * CAPACITANCE * cpu_hz**2)
    progress = -np.expm1(-starts)
    with np.errstate(divide="ignore"):
        costs = round_cost / np.abs(progress)
    # A ratio of two tangents is monotonic, so it is least at an end.
    return costs, np.minimum(costs, (round_cost + slope * width) / (progress + (1 - progress) * width))
