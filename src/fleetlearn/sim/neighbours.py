"""Who is within range of whom, and the beacons that they hear."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.spatial import cKDTree

from fleetlearn.arrays import Array
from fleetlearn.protocol.messages import Parcel
from fleetlearn.radio.beacon import BEACON_BYTES, PLAN_OFFSETS_S, Beacon
from fleetlearn.radio.model import Radio
from fleetlearn.runtime.ledger import Ledger
from fleetlearn.sim.wires import Wires
from fleetlearn.streams import stream
from fleetlearn.world.movement import Movement


class _Period:
    """The fleet as it is when a beacon period begins. Made only for periods in which somebody asks."""

    def __init__(self, movement: Movement, second: int, busy: list[bool]) -> None:
        self.second, self.busy = second, busy
        self.nodes, self.xy = movement.present(second)
        self._movement = movement
        self.tree = cKDTree(self.xy, balanced_tree=False)
        self.place = dict(zip(self.nodes.tolist(), range(len(self.nodes)), strict=True))
        self.beacons: dict[int, Beacon] = {}
        self.heard: dict[int, list[int]] = {}

    @cached_property
    def plans(self) -> Array:
        plans = self._movement.plans(self.second, PLAN_OFFSETS_S)
        plans.flags.writeable = False
        return plans

    def places_near(self, node: int, range_m: float) -> list[int]:
        if (own := self.place.get(node)) is None:
            return []
        places: list[int] = self.tree.query_ball_point(self.xy[own], range_m, return_sorted=True)
        places.remove(own)
        return places


class Neighbourhood:
    def __init__(
        self,
        movement: Movement,
        radio: Radio,
        wires: Wires,
        bandwidths_bps: list[float],
        seed: int,
        clock: Callable[[], float],
    ) -> None:
        self._movement, self._radio, self._bandwidths_bps, self._clock = movement, radio, bandwidths_bps, clock
        self._wires, self._units = wires, movement.units
        self._random = [stream(seed, "beacons", node) for node in range(len(bandwidths_bps))]
        self._busy = [True] * len(bandwidths_bps)
        self._second, self._busy_then = 0, self._busy.copy()
        """The latest period in which anything happened, and who took no call as it began."""
        self._period: _Period | None = None
        self._anyone_listens = False
        self.charged_until_s = 0.0

    def in_range(self, node: int) -> Array:
        period = self._now()
        return period.nodes[period.places_near(node, self._radio.settings.range_m)]

    def set_busy(self, node: int, busy: bool) -> None:
        self._turn_period()
        self._busy[node] = busy

    def beacon(self, node: int) -> Beacon:
        return self._beacon(self._now(), node)

    def _beacon(self, period: _Period, node: int) -> Beacon:
        if (beacon := period.beacons.get(node)) is None:
            if (place := period.place.get(node)) is None:  # it came or left within the second, or is the cloud
                plan = self._movement.path(node, np.array([self._clock()])).repeat(len(PLAN_OFFSETS_S), 0)
            else:
                plan = period.plans[place]
            busy, is_roadside = period.busy[node], node in self._units
            beacon = period.beacons[node] = Beacon(
                node, period.second, self._bandwidths_bps[node], is_roadside, busy, plan
            )
        return beacon

    def heard_by(self, node: int, busy_too: bool = True) -> list[Beacon]:
        self._anyone_listens = True
        period = self._now()
        if node not in period.heard:
            heard = []
            if len(near := np.array(period.places_near(node, self._radio.settings.range_m))):
                own = period.xy[period.place[node], None].repeat(len(near), 0)
                _, loss = self._radio.quality(period.xy[near], own, np.full(len(near), float(period.second)), 1.0)
                heard = period.nodes[near[self._random[node].random(len(near)) >= loss]].tolist()
            if not self._movement.vehicles:  # units that learn are neighbours by their wires, where they have any
                heard = [other for other in heard if not self._wires.connect(node, other)] + self._wires.adjacent(node)
            period.heard[node] = heard
        return [self._beacon(period, other) for other in period.heard[node] if busy_too or not period.busy[other]]

    def charge(self, ledger: Ledger) -> None:
        """Enter the beacons sent since the last charge as one row. A fleet in which nobody listens sends none."""
        if self._anyone_listens:
            span_s = self.charged_until_s, self._clock()
            start, stop = map(math.ceil, span_s)
            spans = np.ceil([span for unit in self._movement.units for span in self._movement.spans(unit)]).reshape(
                -1, 2
            )
            first, last = np.concatenate([self._movement.stays[:, 1:], spans]).T
            count = np.maximum(0, np.minimum(last, stop) - np.maximum(first, start)).sum()
            if not self._movement.vehicles:
                count += sum(map(self._wires.working_ends, range(start, stop)))
            size = int(count) * BEACON_BYTES
            ledger.enter(span_s, None, None, "beacon", Parcel(None, size), size, "delivered", content="beacons")
            self.charged_until_s = span_s[1]

    def _turn_period(self) -> None:
        if (second := math.floor(self._clock())) != self._second:
            self._second, self._busy_then, self._period = second, self._busy.copy(), None

    def _now(self) -> _Period:
        self._turn_period()
        if self._period is None:
            self._period = _Period(self._movement, self._second, self._busy_then)
        return self._period
