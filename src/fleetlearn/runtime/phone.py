"""When a node calls whom, and the chat that follows, for the methods that chat."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress

from fleetlearn.node import LinkError, Method, Node
from fleetlearn.protocol.calls import CALLS_PER_PERIOD, Line
from fleetlearn.protocol.messages import HEADER_BYTES, Parcel
from fleetlearn.radio.beacon import BEACON_BYTES, BEACON_PERIOD_S, Beacon
from fleetlearn.runtime.host import Host
from fleetlearn.runtime.link import ChatLink
from fleetlearn.runtime.loop import resolve
from fleetlearn.streams import stream

CALL = Parcel(None, HEADER_BYTES + BEACON_BYTES)  # a call and its acceptance each carry a beacon
BUSY = Parcel(None, HEADER_BYTES)


class Phone(ABC):
    def __init__(self, node: Node, method: Method, host: Host) -> None:
        self.last_chat_s: dict[int, float] = {}
        self._node, self._method, self._host = node, method, host
        self._line = Line(node.number)
        # Each node calls at its own moment of the period, as clocks that nobody aligned would.
        self._phase_s = 0.8 * BEACON_PERIOD_S * stream(host.seed, "phase", node.number).random()
        self._period = -1
        self._strangers: set[int] = set()
        """Those who have replied that they run another method."""
        self._connected: asyncio.Future[ChatLink | None] | None = None
        """While the node takes calls: the link of its next chat, or None if one that it accepted fell through."""

    @abstractmethod
    async def _call(self, them: int, connected: asyncio.Future[ChatLink | None]) -> None:
        """Ring the peer that the line has dialled, tell the line the answer, and resolve `connected` if it begins."""

    @abstractmethod
    def _set_busy(self, busy: bool) -> None:
        """Have its beacons say so."""

    async def run(self) -> None:
        while True:
            connected = self._connected = self._host.loop.create_future()
            self._set_busy(False)
            try:
                link = await self._next_link(connected)
                if link:
                    self._set_busy(True)
                    self.last_chat_s[link.peer.node] = self._node.time_s
                    with suppress(LinkError):
                        await self._method.chat(self._node, link)
            finally:
                self._connected = None
                self._line = Line(self._node.number)
                self._set_busy(True)
                if connected.done() and (link := connected.result()):
                    link.close()

    async def _next_link(self, connected: asyncio.Future[ChatLink | None]) -> ChatLink | None:
        while not connected.done():
            period = max(self._period + 1, math.ceil((self._node.time_s - self._phase_s) / BEACON_PERIOD_S))
            await self._wait(connected, period * BEACON_PERIOD_S + self._phase_s)
            if not connected.done():
                self._period = period
                for peer in self._best_neighbours():
                    if self._line.dial(peer):
                        await self._call(peer, connected)
        return connected.result()

    async def _wait(self, connected: asyncio.Future[ChatLink | None], until_s: float) -> None:
        """Until then, or until a chat begins."""
        alarm = self._host.loop.alarm(until_s)
        connected.add_done_callback(wake := lambda _connected: resolve(alarm, None))
        await alarm
        connected.remove_done_callback(wake)

    def _free_neighbours(self) -> Iterable[Beacon]:
        return (beacon for beacon in self._node.neighbours() if not beacon.busy)

    def _best_neighbours(self) -> list[int]:
        free = [beacon for beacon in self._free_neighbours() if beacon.node not in self._strangers]
        ranked = sorted((-self._method.priority(self._node, beacon), beacon.node) for beacon in free)
        return [peer for negated, peer in ranked[:CALLS_PER_PERIOD] if negated < 0]
