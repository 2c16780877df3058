"""Calls and chats over a live node's connections."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from fleetlearn.live.beacons import Beacons, beacon_of
from fleetlearn.live.connection import Connection
from fleetlearn.live.network import Network
from fleetlearn.live.surroundings import Surroundings
from fleetlearn.node import Method, Node
from fleetlearn.protocol.calls import SILENCE_TIMEOUT_S
from fleetlearn.protocol.frames import Answer, Call, Signal
from fleetlearn.radio.beacon import Beacon
from fleetlearn.runtime.host import Host
from fleetlearn.runtime.link import NOTHING, ChatLink
from fleetlearn.runtime.loop import resolve
from fleetlearn.runtime.phone import BUSY, CALL, Phone

MOST_UNREAD = 64

type Transmit = Callable[[Connection, Any, bool, int], Awaitable[None]]
"""Sends a message, whole or perhaps in part, to the chat of this number."""


class LiveLink(ChatLink):
    def __init__(self, peer: Beacon, is_caller: bool, connection: Connection, chat: int, phone: LivePhone) -> None:
        super().__init__(peer, is_caller)
        self.connection, self.chat, self._phone = connection, chat, phone
        self._expected_since_s: float | None = None
        self._is_hung_up = False

    def hear(self, signal: str) -> None:
        self._expected_since_s = asyncio.get_running_loop().time() if signal == "sending" else None
        if signal != "sending" and not self._is_hung_up and self.inbox.qsize() < MOST_UNREAD:
            self.inbox.put_nowait(NOTHING)
        self._is_hung_up |= signal == "hangup"

    def deliver(self, message: Any) -> bool:
        self._expected_since_s = None
        if has_room := self.inbox.qsize() < MOST_UNREAD and not self.closed:
            self.inbox.put_nowait(message)
        return has_room

    async def _carry(self, message: Any, partial: bool) -> None:
        self.connection.tell(Signal(kind="sending", chat=self.chat))
        await self._phone.transmit(self.connection, message, partial, self.chat)

    def _peer_is_sending(self) -> bool:
        if self._expected_since_s is None:
            return False
        idle_s = asyncio.get_running_loop().time() - max(self._expected_since_s, self.connection.progress_s)
        return idle_s < self._phone.patience_s

    def _peer_has_closed(self) -> bool:
        return self._is_hung_up

    def close(self) -> None:
        self.closed = True
        self.connection.tell(Signal(kind="hangup", chat=self.chat))


class LivePhone(Phone):
    def __init__(
        self,
        node: Node,
        method: Method,
        host: Host,
        network: Network,
        beacons: Beacons,
        surroundings: Surroundings,
        transmit: Transmit,
    ) -> None:
        super().__init__(node, method, host)
        self.transmit, self.patience_s = transmit, network.patience_s
        self._network, self._beacons, self._surroundings = network, beacons, surroundings
        # The two ends of a connection number their calls apart.
        self._calls = itertools.count(0, 2)
        self._ringing: tuple[Connection, int, asyncio.Future[None]] | None = None
        self._link: LiveLink | None = None
        self._replying: dict[Connection, asyncio.Task[None]] = {}

    def meet(self, peer: int, is_stranger: bool) -> None:
        (self._strangers.add if is_stranger else self._strangers.discard)(peer)

    def link(self, connection: Connection, chat: int | None) -> LiveLink | None:
        link = self._link
        return link if link and link.connection is connection and link.chat == chat else None

    def part(self, connection: Connection) -> None:
        if self._link and self._link.connection is connection:
            self._link.hear("hangup")
        if self._ringing and self._ringing[0] is connection:
            resolve(self._ringing[2], None)

    def _set_busy(self, busy: bool) -> None:
        self._beacons.busy = busy

    async def _call(self, them: int, connected: asyncio.Future[ChatLink | None]) -> None:
        connection, chat = self._network.peers.get(them), next(self._calls) + (self._node.number > them)
        try:
            if connection and await self._surroundings.admit(them, CALL, "call") == 1 and connection.is_open:
                self._ringing = connection, chat, self._host.loop.create_future()
                connection.tell(Call(chat=chat, beacon=self._beacons.told))
                await asyncio.wait([self._ringing[2]], timeout=SILENCE_TIMEOUT_S)
        finally:
            self._ringing = None
            self._line.answered(False)

    def hear_answer(self, connection: Connection, answer: Answer) -> None:
        """The chat begins here and now, since its first letter may be the very next frame."""
        if self._ringing and self._ringing[:2] == (connection, answer.chat):
            resolve(self._ringing[2], None)
            connected = self._connected
            if self._line.answered(bool(answer.beacon)) and answer.beacon and connected and not connected.done():
                self._host.measurements.chats += 1
                self._link = LiveLink(beacon_of(connection.peer, answer.beacon), True, connection, answer.chat, self)
                connected.set_result(self._link)
                return
        if answer.beacon:
            connection.tell(Signal(kind="hangup", chat=answer.chat))

    def hear_call(self, connection: Connection, call: Call) -> None:
        """A reply may wait for its turn on the air, and the connection's other frames must not wait with it."""
        if connection not in self._replying:
            self._replying[connection] = asyncio.create_task(self._reply(connection, call))
            self._replying[connection].add_done_callback(lambda _: self._replying.pop(connection))

    async def _reply(self, connection: Connection, call: Call) -> None:
        caller, connected, link = connection.peer.number, self._connected, None
        if not connected or connected.done() or caller in self._strangers or not self._line.ring(caller):
            await self._surroundings.admit(caller, BUSY, "busy")
        else:
            try:
                is_heard = await self._surroundings.admit(caller, CALL, "answer") == 1
                if is_heard and self._connected is connected and connection.is_open:
                    link = self._link = LiveLink(
                        beacon_of(connection.peer, call.beacon), False, connection, call.chat, self
                    )
            finally:
                resolve(connected, link)
        connection.tell(Answer(chat=call.chat, beacon=self._beacons.told if link else None))
