"""Placing and answering one node's calls, in simulation."""

import asyncio
from collections.abc import Callable

from fleetlearn.node import Method, Node
from fleetlearn.protocol.calls import ANSWER_TIMEOUT_S
from fleetlearn.radio.beacon import Beacon
from fleetlearn.roles import find_protocol_class
from fleetlearn.runtime.link import ChatLink
from fleetlearn.runtime.loop import resolve
from fleetlearn.runtime.phone import BUSY, CALL, Phone
from fleetlearn.sim.fleet import Services
from fleetlearn.sim.link import SimLink, Transmit


class SimPhone(Phone):
    def __init__(
        self, node: Node, method: Method, services: Services, directory: Callable[[int], SimPhone], transmit: Transmit
    ) -> None:
        super().__init__(node, method, services)
        self._services, self._directory, self._transmit = services, directory, transmit
        self._protocol_class = find_protocol_class(type(method))

    def _set_busy(self, busy: bool) -> None:
        self._services.neighbourhood.set_busy(self._node.number, busy)

    def _free_neighbours(self) -> list[Beacon]:
        return self._services.neighbourhood.heard_by(self._node.number, busy_too=False)

    async def _call(self, them: int, connected: asyncio.Future[ChatLink | None]) -> None:
        me, peer = self._node.number, self._directory(them)
        if not await self._services.signal(me, them, CALL, "call") or not (theirs := peer._connected):
            await self._wait(connected, self._node.time_s + ANSWER_TIMEOUT_S)
            self._line.answered(False)
            return
        is_stranger = peer._protocol_class is not self._protocol_class
        if is_stranger or theirs.done() or not peer._line.ring(me):
            if await self._services.signal(them, me, BUSY, "busy") and is_stranger:
                self._strangers.add(them)
            self._line.answered(False)
            return
        their_link = None
        try:
            heard = await self._services.signal(them, me, CALL, "answer")
            if self._line.answered(heard and peer._connected is theirs):
                link = SimLink(peer._node.beacon(), True, self._transmit)
                their_link = SimLink(self._node.beacon(), False, peer._transmit)
                link.other_end, their_link.other_end = their_link, link
                self._services.measurements.chats += 1
                resolve(connected, link)
        finally:
            resolve(theirs, their_link)
