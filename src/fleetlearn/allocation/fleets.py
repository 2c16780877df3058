"""Random fleets, after the paper's Table II."""

import numpy as np
from scipy.special import ndtr, ndtri

from fleetlearn.arrays import Array

COVERAGE_M = 10.0
_SLOWEST_MPS, _FASTEST_MPS, _MEAN_MPS, _DEVIATION_MPS = 2, 24, 13, 5


def table_two_fleet(random: np.random.Generator, vehicles: int = 10) -> dict[str, Array]:
    """The columns of a fleet on `COVERAGE_M` of road."""
    return _equipped(_speeds_mps(vehicles, random), random.uniform(1, COVERAGE_M, vehicles), random)


def arriving_fleet(random: np.random.Generator, arrivals_per_s: float, coverage_m: float) -> dict[str, Array]:
    """The vehicles that are in coverage at one moment, if they enter as a Poisson process."""
    longest_stay_s = coverage_m / _SLOWEST_MPS
    count = random.poisson(arrivals_per_s * longest_stay_s)
    speed_mps = _speeds_mps(count, random)
    position_m = speed_mps * random.uniform(0, longest_stay_s, count)
    return _equipped(speed_mps[position_m < coverage_m], position_m[position_m < coverage_m], random)


def _speeds_mps(count: int, random: np.random.Generator) -> Array:
    """Eq. 1: a truncated Gaussian."""
    low, high = ndtr((np.array([_SLOWEST_MPS, _FASTEST_MPS]) - _MEAN_MPS) / _DEVIATION_MPS)
    return np.asarray(_MEAN_MPS + _DEVIATION_MPS * ndtri(random.uniform(low, high, count)))


def _equipped(speed_mps: Array, position_m: Array, random: np.random.Generator) -> dict[str, Array]:
    """The paper gives neither the model's size nor the top frequencies."""
    count = len(speed_mps)
    return {
        "speed_mps": speed_mps,
        "position_m": position_m,
        "data_bits": 8000 * random.uniform(60, 150, count),
        "cycles_per_bit": random.uniform(900, 1600, count),
        "model_bits": np.full(count, 1e6),
        "link_state": random.uniform(3e6, 5e6, count),
        "max_cpu_hz": random.uniform(1e9, 2.5e9, count),
    }
