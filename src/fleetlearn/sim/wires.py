"""The backhaul among roadside units. Each hop takes time and is charged, and only an outage loses anything."""

import asyncio
import math
from bisect import bisect_right
from collections import defaultdict

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from fleetlearn.arrays import Array
from fleetlearn.protocol.calls import ANSWER_TIMEOUT_S
from fleetlearn.protocol.messages import Parcel
from fleetlearn.radio.backhaul import wiring
from fleetlearn.radio.settings import RadioSettings
from fleetlearn.runtime.ledger import Ledger, Outcome
from fleetlearn.runtime.loop import Loop
from fleetlearn.world.movement import Movement


class _Network:
    """The wires that work between two changes, with units numbered from 0."""

    def __init__(self, wired: Array) -> None:
        self.wired, self._graph = wired, csr_array(wired)
        self.part = connected_components(self._graph, directed=False)[1]
        self._toward: dict[int, Array] = {}

    def next_hop(self, unit: int, goal: int) -> int | None:
        if self.wired[unit, goal]:
            return goal
        if goal not in self._toward:
            self._toward[goal] = breadth_first_order(self._graph, goal)[1]
        return int(self._toward[goal][unit]) if self.part[unit] == self.part[goal] else None


class Wires:
    def __init__(self, loop: Loop, movement: Movement, settings: RadioSettings, ledger: Ledger) -> None:
        self._loop, self._ledger, self._outages = loop, ledger, movement.outages
        self._first, self._byte_rate = movement.vehicles, settings.backhaul_mbps * 1e6 / 8
        self._units = movement.units
        self._intact = _Network(wiring(settings.backhaul, len(movement.roadside)))
        self._changes_s = sorted({time_s for outage in self._outages for time_s in (outage.start_s, outage.until_s)})
        self._latest = 0, self._intact
        self._wires: defaultdict[tuple[int, int], asyncio.Lock] = defaultdict(asyncio.Lock)

    def connect(self, sender: int, receiver: int) -> bool:
        """Whether wires join the two when nothing is down."""
        part, first = self._intact.part, self._first
        return (
            sender in self._units and receiver in self._units and bool(part[sender - first] == part[receiver - first])
        )

    def peers(self, node: int) -> list[int]:
        """Those that it reaches now, as a routing protocol would tell it."""
        if node not in self._units:
            return []
        part = self._at(self._loop.time()).part
        return [peer for peer in self._nodes(part == part[node - self._first]) if peer != node]

    def adjacent(self, node: int) -> list[int]:
        """Those at the other ends of its working wires."""
        return self._nodes(self._at(self._loop.time()).wired[node - self._first]) if node in self._units else []

    def working_ends(self, time_s: float) -> int:
        return int(np.count_nonzero(self._at(time_s).wired))

    async def transfer(self, sender: int, receiver: int, parcel: Parcel, content: str | None = None) -> bool:
        """Relay by the shortest way that works as each hop begins. The answer is whether it arrived."""
        unit, goal = sender - self._first, receiver - self._first
        while unit != goal:
            onward = self._at(self._loop.time()).next_hop(unit, goal)
            if onward is None:
                now_s = self._loop.time()
                self._ledger.enter((now_s, now_s), self._first + unit, receiver, "wire", parcel, 0, "left")
                await asyncio.sleep(ANSWER_TIMEOUT_S)
                return False
            async with self._wires[unit, onward]:
                if not await self._hop(unit, onward, parcel, content, is_last=onward == goal):
                    return False
            unit = onward
        return True

    async def _hop(self, unit: int, onward: int, parcel: Parcel, content: str | None, is_last: bool) -> bool:
        start_s, fails_s = self._loop.time(), self._fails_s(unit, onward)
        end_s = start_s + parcel.size_bytes / self._byte_rate
        outcome: Outcome = "cut"
        try:
            await self._loop.sleep_until(min(end_s, fails_s))
            outcome = "delivered" if end_s < fails_s else "left"
        finally:
            span_s, arrived = (start_s, self._loop.time()), outcome == "delivered"
            sent_bytes = parcel.size_bytes if arrived else (span_s[1] - start_s) * self._byte_rate
            ends, counted = (self._first + unit, self._first + onward), is_last or not arrived
            self._ledger.enter(span_s, *ends, "wire", parcel, sent_bytes, outcome, content=content, counted=counted)
        return arrived

    def _fails_s(self, *ends: int) -> float:
        now_s = self._loop.time()
        starts_s = [
            outage.start_s
            for outage in self._outages
            if now_s < outage.until_s and (set(ends) & set(outage.units) or set(ends) in map(set, outage.links))
        ]
        return max(now_s, min(starts_s, default=math.inf))

    def _at(self, time_s: float) -> _Network:
        if (changes := bisect_right(self._changes_s, time_s)) != self._latest[0]:
            working = self._intact.wired.copy()
            for outage in (outage for outage in self._outages if outage.start_s <= time_s < outage.until_s):
                working[outage.units] = False
                working[*np.array(outage.links, int).reshape(-1, 2).T] = False
            self._latest = changes, _Network(working & working.T)
        return self._latest[1]

    def _nodes(self, chosen: Array) -> list[int]:
        return [self._first + unit for unit in np.flatnonzero(chosen).tolist()]
