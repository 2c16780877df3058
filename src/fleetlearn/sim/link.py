"""`Link`, in simulation."""

from collections.abc import Awaitable, Callable
from typing import Any

from fleetlearn.radio.beacon import Beacon
from fleetlearn.runtime.link import NOTHING, ChatLink

type Transmit = Callable[[int, Any, bool, Callable[[Any], None]], Awaitable[None]]
"""Sends a message to a node, whole or perhaps in part, and hands what arrives to the function given."""


class SimLink(ChatLink):
    other_end: SimLink

    def __init__(self, peer: Beacon, is_caller: bool, transmit: Transmit) -> None:
        super().__init__(peer, is_caller)
        self._transmit = transmit

    async def _carry(self, message: Any, partial: bool) -> None:
        arrived: list[Any] = []
        sending = self._transmit(self.peer.node, message, partial, arrived.append)
        del message
        try:
            await sending
        finally:
            self.other_end.inbox.put_nowait(arrived[0] if arrived else NOTHING)

    def _peer_is_sending(self) -> bool:
        return bool(self.other_end.sending)

    def _peer_has_closed(self) -> bool:
        return self.other_end.closed

    def close(self) -> None:
        self.closed = True
        self.other_end.inbox.put_nowait(NOTHING)
