"""A transfer integrated over slices of time, never packet by packet.

A packet is sent until it arrives or runs out of retries, and the transfer fails with the first packet
that does. So each packet adds a hazard, and a transfer gets through with the chance `exp(-total hazard)`.
"""

import math

import numpy as np
from numba import njit

from fleetlearn.arrays import Array

SLICE_S = 0.1
_TIME, _PACKETS, _ATTEMPTS, _HAZARD = range(4)


class Course:
    """Running totals of a transfer that never fails, at the edges of its slices."""

    def __init__(self, totals: Array) -> None:
        self._totals = totals

    @property
    def packets(self) -> float:
        """Those delivered by its end."""
        return float(self._totals[_PACKETS, -1])

    def at(self, time_s: float) -> tuple[float, float, float]:
        """The packets delivered, attempts made and hazard met by `time_s`."""
        return _at(self._totals, float(time_s))

    def time_of_packets(self, packets: float) -> float:
        """When so many have been delivered; infinite if not within the course."""
        return _time_of(self._totals, _PACKETS, float(packets))

    def time_of_hazard(self, hazard: float) -> float:
        return _time_of(self._totals, _HAZARD, float(hazard))


@njit(cache=True)
def slice_middles(start_s: float, length_s: float) -> Array:
    count = max(1, math.ceil(length_s / SLICE_S))
    middles = np.empty(count)
    for n in range(count):
        middles[n] = start_s + n * (length_s / count) + length_s / count / 2
    return middles


@njit(cache=True)
def integrate(
    start_s: float, length_s: float, rate_bps: Array, loss: Array, packet_bytes: float, retries: int
) -> Array:
    """The totals of a `Course` that has the given bit rate and packet loss in each of its equal slices."""
    totals = np.zeros((4, len(loss) + 1))
    totals[_TIME, 0] = start_s
    for n in range(len(loss)):
        totals[_TIME, n + 1] = start_s + (n + 1) * (length_s / len(loss))
        reached, chances, tries = 1.0, 0.0, 0.0
        for attempt in range(1, retries + 2):
            chances, tries, reached = chances + reached, tries + reached * attempt, reached * loss[n]
        attempts = (totals[_TIME, n + 1] - totals[_TIME, n]) * rate_bps[n] / (8 * packet_bytes)
        packets = attempts / (tries / chances)
        totals[_ATTEMPTS, n + 1] = totals[_ATTEMPTS, n] + attempts
        totals[_PACKETS, n + 1] = totals[_PACKETS, n] + packets
        totals[_HAZARD, n + 1] = totals[_HAZARD, n] - packets * math.log1p(-min(reached, 1 - 1e-15))
    return totals


@njit(cache=True)
def between(x: float, xs: Array, ys: Array) -> float:
    """As `np.interp` for one value, which takes far longer to call."""
    n = int(np.searchsorted(xs, x, side="right")) - 1
    if n < 0 or n == len(xs) - 1:
        return float(ys[max(n, 0)])
    return float((ys[n + 1] - ys[n]) / (xs[n + 1] - xs[n]) * (x - xs[n]) + ys[n])


@njit(cache=True)
def _at(totals: Array, time_s: float) -> tuple[float, float, float]:
    times_s = totals[_TIME]
    return (
        between(time_s, times_s, totals[_PACKETS]),
        between(time_s, times_s, totals[_ATTEMPTS]),
        between(time_s, times_s, totals[_HAZARD]),
    )


@njit(cache=True)
def _time_of(totals: Array, row: int, total: float) -> float:
    return math.inf if total > totals[row, -1] else between(total, totals[row], totals[_TIME])
