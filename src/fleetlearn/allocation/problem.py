"""What a round of federated learning costs each vehicle (Eq. 9 to 17)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fleetlearn.arrays import Array

CAPACITANCE = 1e-27
"""A processor at f hertz draws this times f cubed, in watts."""
MOST_ITERATIONS = 36.0
"""Past this, theta is lost in rounding, and more iterations only cost."""
_LONGEST_STAY_S = 86_400  # or a parked vehicle whose time is free would take for ever
_INSIDE = 1 - 1e-12  # so that rounding never carries a plan over a limit


class Resources(NamedTuple):
    iterations: float
    """Local iterations in a round: ln(1 / theta), where theta is the local accuracy."""
    cpu_hz: Array
    power_w: Array


@dataclass(frozen=True)
class Problem:
    """Each array has an entry for each vehicle. Arguments to the methods broadcast against them."""

    cycles: Array
    """For one local iteration."""
    load: Array
    """The model's bits over the link state: an upload's seconds at 1 W."""
    deadline_s: Array
    max_cpu_hz: Array
    max_power_w: Array
    time_weight: float
    energy_weight: float

    @classmethod
    def of(
        cls,
        cycles: Array,
        load: Array,
        residence_time_s: Array,
        max_cpu_hz: Array,
        max_transmit_energy_j: float,
        time_weight: float,
        energy_weight: float,
    ) -> Problem:
        deadline_s = _INSIDE * np.clip(residence_time_s, 0, _LONGEST_STAY_S)
        max_power_w = _INSIDE * (max_transmit_energy_j / load) ** 2
        return cls(cycles, load, deadline_s, max_cpu_hz, max_power_w, time_weight, energy_weight)

    def __len__(self) -> int:
        return len(self.cycles)

    def __getitem__(self, chosen: Array | list[int]) -> Problem:
        return replace(self, **{name: value[chosen] for name, value in vars(self).items() if np.ndim(value)})

    def up_to_power(self, most_w: Array) -> Problem:
        return replace(self, max_power_w=np.minimum(self.max_power_w, most_w))

    def upload_s(self, power_w: Array) -> Array:
        return np.asarray(self.load / np.sqrt(power_w))

    def time_s(self, iterations: Array | float, cpu_hz: Array, power_w: Array) -> Array:
        return np.asarray(iterations * self.cycles / cpu_hz + self.upload_s(power_w))

    def energy_j(self, iterations: Array | float, cpu_hz: Array, power_w: Array) -> Array:
        return np.asarray(iterations * CAPACITANCE * self.cycles * cpu_hz**2 + self.load * np.sqrt(power_w))

    def round_cost(self, iterations: Array | float, cpu_hz: Array, power_w: Array) -> Array:
        used = iterations, cpu_hz, power_w
        return self.time_weight * self.time_s(*used) + self.energy_weight * self.energy_j(*used)

    def cost(self, iterations: float, cpu_hz: Array, power_w: Array) -> Array:
        """Over all the rounds, of which there are 1 / (1 - theta)."""
        return np.asarray(self.round_cost(iterations, cpu_hz, power_w) / -np.expm1(-iterations))

    def most_iterations(self, cpu_hz: Array | None = None, power_w: Array | None = None) -> Array:
        """What meets each deadline with these resources, or with all there are. It is negative if nothing does."""
        spare_s = self.deadline_s - self.upload_s(self.max_power_w if power_w is None else power_w)
        spare_cycles = spare_s * (self.max_cpu_hz if cpu_hz is None else cpu_hz)
        return np.asarray(np.minimum(MOST_ITERATIONS, spare_cycles / self.cycles))


def positive_root(cubic: Array, square: Array, total: Array) -> Array:
    """The x for which `cubic * x**3 + square * x**2 = total`, by Newton's method from at most a third above it."""
    x = 1 / np.maximum(np.cbrt(cubic / total), np.sqrt(square / total))
    for _ in range(5):
        x -= ((cubic * x + square) * x - total / x) / (3 * cubic * x + 2 * square)
    return np.asarray(x)
