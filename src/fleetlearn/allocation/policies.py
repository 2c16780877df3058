"""Ways to select and allocate: the optimal one, and the paper's baselines."""

from typing import NamedTuple

import numpy as np

from fleetlearn.allocation import exact, paper
from fleetlearn.allocation.problem import Problem, Resources
from fleetlearn.arrays import Array
from fleetlearn.errors import InputError, suggestion

SOLVERS = {"exact": exact, "paper": paper}
SELECTIONS = ("optimal", "vbs", "pbs", "random")
"""The cheapest vehicles, the slowest, those nearest the entrance, or any."""
ALLOCATIONS = ("optimal", "aos", "ros", "nos")
"""What is optimised: everything, only theta, only frequencies and powers, or nothing."""


class Policy(NamedTuple):
    selection: str
    allocation: str

    @classmethod
    def named(cls, name: str) -> Policy:
        """A selection or an allocation, with the other one optimal; or both, as in "random+nos"."""
        known = {f"{one}+{other}": cls(one, other) for one in SELECTIONS for other in ALLOCATIONS}
        single = {one: cls(one, "optimal") for one in SELECTIONS} | {one: cls("optimal", one) for one in ALLOCATIONS}
        if policy := (known | single).get(name.lower().replace(" ", "")):
            return policy
        raise InputError(f"{name} is not a policy. {suggestion(name, [*single, 'random+nos'])}")

    def decide(
        self,
        problem: Problem,
        count: int,
        speed_mps: Array,
        position_m: Array,
        solver: str,
        random: np.random.Generator,
    ) -> tuple[Array, Resources]:
        """Choose among vehicles that can all finish something in time."""
        if self.selection == "optimal":
            chosen, found = SOLVERS[solver].select(problem, count, random)
            if self.allocation == "optimal":
                return chosen, found
        else:
            rank = {"vbs": speed_mps, "pbs": position_m, "random": random.random(len(problem))}[self.selection]
            chosen = np.argsort(rank, kind="stable")[:count]
        return chosen, self._allocate(problem[chosen], solver, random)

    def _allocate(self, problem: Problem, solver: str, random: np.random.Generator) -> Resources:
        """AOS, ROS and NOS start from the same random draw, and differ only in the variables that they optimise."""
        found: Resources
        if self.allocation == "optimal":
            found = SOLVERS[solver].joint(problem, random)
        elif self.allocation == "ros":
            found = SOLVERS[solver].resources(problem, paper.random_iterations(problem, random))
        else:
            found = _draw_resources(problem, random)
            if self.allocation == "aos":
                iterations = SOLVERS[solver].iterations(problem, found.cpu_hz, found.power_w, random)
                found = found._replace(iterations=iterations)
        return found


def _draw_resources(problem: Problem, rng: np.random.Generator) -> Resources:
    """Draw theta, then frequencies, then powers, each uniformly from the range that still meets the deadlines."""

    def draw_uniform(minimum: Array, maximum: Array) -> Array:
        return np.asarray(maximum - rng.random(len(problem)) * np.maximum(0, maximum - minimum))

    iterations = paper.random_iterations(problem, rng)
    cycles = iterations * problem.cycles
    cpu_hz = draw_uniform(cycles / (problem.deadline_s - problem.upload_s(problem.max_power_w)), problem.max_cpu_hz)
    power_w = draw_uniform((problem.load / (problem.deadline_s - cycles / cpu_hz)) ** 2, problem.max_power_w)
    return Resources(iterations, cpu_hz, power_w)
