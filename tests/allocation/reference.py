"""The paper's problem as cvxpy solves it, sharing no code with fleetlearn."""

import warnings

import cvxpy as cp
import numpy as np
from scipy.optimize import minimize_scalar


class Convex:
    """The least worst cost of a set of one size. It is compiled once, and is convex once theta is given."""

    def __init__(self, size, time_weight=0.5, energy_weight=0.5):
        self.work, self.load, self.stay_s, self.top_ghz, self.top_amplitude = (
            cp.Parameter(size, nonneg=True) for _ in range(5)
        )
        ghz, amplitude = cp.Variable(size), cp.Variable(size)
        time_s = cp.multiply(self.work, cp.inv_pos(ghz)) + cp.multiply(self.load, cp.inv_pos(amplitude))
        energy_j = cp.multiply(self.work, cp.square(ghz)) + cp.multiply(self.load, amplitude)
        limits = [time_s <= self.stay_s, ghz <= self.top_ghz, amplitude <= self.top_amplitude]
        self.program = cp.Problem(cp.Minimize(cp.max(time_weight * time_s + energy_weight * energy_j)), limits)

    def least_cost(self, fleet, chosen, coverage_m, max_transmit_energy_j=5, precision=1e-7):
        """Over theta too, by Brent's method; infinite if the set cannot finish."""
        column = {name: np.asarray(values)[list(chosen)] for name, values in fleet.items() if name != "id"}
        giga_cycles, load = (
            column["data_bits"] * column["cycles_per_bit"] / 1e9,
            column["model_bits"] / column["link_state"],
        )
        stay_s, top_ghz = (coverage_m - column["position_m"]) / column["speed_mps"], column["max_cpu_hz"] / 1e9
        most = min(20, ((stay_s - load**2 / max_transmit_energy_j) * top_ghz / giga_cycles).min())
        if most <= 0:
            return np.inf
        self.load.value, self.stay_s.value, self.top_ghz.value = load, stay_s, top_ghz
        self.top_amplitude.value = max_transmit_energy_j / load

        def cost(share):
            self.work.value = share * most * giga_cycles
            with warnings.catch_warnings(action="ignore"):
                return self.program.solve(cp.CLARABEL) / (1 - np.exp(-share * most))

        return minimize_scalar(cost, bounds=(0, 1), options={"xatol": precision}).fun
