"""One end of a chat: its inbox, and when it gives up on the other end."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import nullcontext, suppress
from typing import Any

from fleetlearn.node import LinkError
from fleetlearn.protocol.calls import SILENCE_TIMEOUT_S
from fleetlearn.radio.beacon import Beacon

NOTHING = object()
"""Takes the place of a message that was lost, and follows the last."""


class ChatLink(ABC):
    def __init__(self, peer: Beacon, is_caller: bool) -> None:
        self.peer, self.is_caller = peer, is_caller
        self.inbox: asyncio.Queue[Any] = asyncio.Queue()
        self.sending = 0
        self.closed = False

    @abstractmethod
    async def _carry(self, message: Any, partial: bool) -> None:
        """Put what arrives of the message, or `NOTHING`, in the other end's inbox."""

    @abstractmethod
    def _peer_is_sending(self) -> bool: ...

    @abstractmethod
    def _peer_has_closed(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    async def send(self, message: Any, *, partial: bool = False) -> None:
        if self.closed or self._peer_has_closed():
            await asyncio.sleep(0)  # or a loop that retries could never be stopped
            raise LinkError("the chat is over")
        self.sending += 1
        try:
            carrying = self._carry(message, partial)
            del message  # here and below, so that only its snapshot stays in memory while it is on air
            await carrying
        finally:
            self.sending -= 1

    async def receive(self) -> Any:
        while not (self.inbox.empty() and self._peer_has_closed()):
            try:
                async with asyncio.timeout(SILENCE_TIMEOUT_S) if self.inbox.empty() else nullcontext():
                    message = await self.inbox.get()
            except TimeoutError:
                if self.sending or self._peer_is_sending():
                    continue
                break
            if message is NOTHING:
                break
            return message
        await asyncio.sleep(0)
        raise LinkError(f"nothing came from node {self.peer.node}")

    async def swap(self, message: Any) -> Any:
        sending = self.send(message)
        del message
        with suppress(LinkError):
            await sending
        return await self.receive()
