"""A rehearsed node's line to the conductor, and what it passes along that line in place of keeping it."""

import asyncio
import base64
import io
import itertools
import json
import os
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from safetensors.torch import load, save
from torch import Tensor

from fleetlearn.protocol.encoding import flatten, rebuild
from fleetlearn.protocol.messages import Parcel, plain
from fleetlearn.runtime.ledger import Ledger
from fleetlearn.runtime.loop import resolve
from fleetlearn.runtime.measurements import Measurements


def encode_state(values: dict[str, Any]) -> list[Any]:
    """Return a node's local state as JSON values."""
    tensors: dict[str, Tensor] = {}
    return [flatten(values, tensors), base64.b64encode(save(tensors)).decode()]


def decode_state(flat: Any, tensors: str) -> dict[str, Any]:
    return dict(rebuild(flat, load(base64.b64decode(tensors)), {}))


def say(pipe: Connection, *words: Any) -> None:
    pipe.send_bytes(json.dumps(words, default=plain).encode())


class Cues:
    def __init__(self, pipe: Connection, obey: Callable[[str], None]) -> None:
        self.heard = 0
        self._pipe, self._obey = pipe, obey
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        asyncio.get_running_loop().add_reader(pipe, self._hear)

    def say(self, *words: Any) -> None:
        say(self._pipe, *words)

    async def ask(self, kind: str, parcel: Parcel, *words: Any) -> Any:
        """The answer comes at the time when the transfer ends."""
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        sizes = [parcel.size_bytes, parcel.models, list(map(len, parcel.samples)), parcel.is_divisible]
        self.say("ask", number, kind, sizes, *words)
        try:
            return await answer
        except asyncio.CancelledError:
            self.say("cancel", number)
            raise
        finally:
            del self._answers[number]

    def _hear(self) -> None:
        try:
            words = json.loads(self._pipe.recv_bytes())
        except EOFError, ConnectionError:
            os._exit(1)  # the conductor has gone, and the clock with it
        self.heard += 1
        match words:
            case ["answer", number, answer] if number in self._answers:
                resolve(self._answers[number], answer)
            case [order]:
                self._obey(order)


class RelayedMeasurements(Measurements):
    def __init__(self, cues: Cues) -> None:
        super().__init__(io.StringIO())
        self._cues = cues

    def record(self, name: str, value: float) -> None:
        self._cues.say("record", name, value)

    def log(self, time_s: float, node: int, values: Mapping[str, Any]) -> None:
        self._cues.say("log", values)


class RelayedLedger(Ledger):
    """The conductor enters transfers itself, as it judges them, so only metered training is passed on."""

    def __init__(self, cues: Cues) -> None:
        super().__init__(io.StringIO())
        self._cues = cues

    def enter(
        self,
        span_s: tuple[float, float],
        sender: int | None,
        receiver: int | None,
        link: str,
        parcel: Parcel,
        sent_bytes: float,
        outcome: str,
        **others: Any,
    ) -> None:
        if link == "cpu":
            self._cues.say("trained", span_s, outcome, others)
