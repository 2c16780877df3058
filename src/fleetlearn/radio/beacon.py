"""What a node tells everyone in range, once a period."""

from dataclasses import dataclass

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.radio.model import distance_m

BEACON_PERIOD_S = 1.0
PLAN_OFFSETS_S = np.arange(20) * 5.0
BEACON_BYTES = 24 + 8 * len(PLAN_OFFSETS_S)  # the header, and two float32 for each planned point


@dataclass(frozen=True)
class Beacon:
    node: int
    time_s: float
    bandwidth_bps: float
    is_roadside: bool
    busy: bool
    """Whether it is in a chat, or takes no calls at all."""
    plan: Array
    """Where the node expects to be at `time_s + PLAN_OFFSETS_S`, in metres. It may run late."""

    def planned(self, times_s: Array) -> Array:
        """The expected positions at `times_s`."""
        ahead_s = times_s - self.time_s
        return np.column_stack([np.interp(ahead_s, PLAN_OFFSETS_S, axis) for axis in self.plan.T])

    def contact_s(self, other: Beacon, now_s: float, range_m: float) -> float:
        """How long from now the two plans stay within range, up to the plans' horizon."""
        ahead_s = np.arange(0, self.time_s + PLAN_OFFSETS_S[-1] - now_s, 0.5)
        apart = distance_m(self.planned(now_s + ahead_s), other.planned(now_s + ahead_s)) > range_m
        return float(ahead_s[apart.argmax()] if apart.any() else ahead_s[-1])
