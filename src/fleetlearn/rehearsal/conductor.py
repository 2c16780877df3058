"""A simulation whose nodes are other processes. It keeps the clock, the radio, the ledger and the scores.

Time moves on only when every node has said that it waits, has heard all that the conductor told it, and has read as
many frames from each peer as that peer has sent it. A slow machine therefore changes no time in the scenario.
"""

import asyncio
import json
import selectors
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TextIO

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.experiment.memory import available_bytes, needed_bytes
from fleetlearn.forking import find_fork_blocker
from fleetlearn.learning.samples import Holding, Samples
from fleetlearn.learning.workers import Workers
from fleetlearn.protocol.messages import Parcel
from fleetlearn.rehearsal.cast import assembled
from fleetlearn.rehearsal.cues import decode_state, say
from fleetlearn.runtime.node import Power
from fleetlearn.sim.simulation import Setup, Simulation

MAX_NODES = 128
_PROCESS_BYTES = 100_000_000


@dataclass
class _Seen:
    """What the conductor knows of one node."""

    told: int = 0
    heard: int = -1
    frames: dict[str, list[int]] = field(default_factory=dict)
    alarm: asyncio.TimerHandle | None = None
    asked: dict[int, list[Any]] = field(default_factory=dict)
    answered_s: float | None = None
    """When it last took a call."""
    transfers: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    shown: dict[str, Any] = field(default_factory=dict)


class Rehearsal(Simulation):
    runtime = "rehearsed"

    def __init__(self, setup: Setup, ledger_file: TextIO, log_file: TextIO, workers: Workers) -> None:
        if setup.training.device != "cpu":
            raise InputError('rehearse needs training.device = "cpu". Set that, or use `run`.')
        if reason := find_fork_blocker():
            raise InputError(f"rehearse forks a process for each node, and cannot because {reason}. Use `run` here.")
        most = min(MAX_NODES, (available_bytes() - needed_bytes(setup)) // _PROCESS_BYTES)
        if len(setup.nodes) > most:
            raise InputError(
                f"rehearse starts a process for each of the {len(setup.nodes):,} nodes, and can start {most:.0f} here. "
                "Lower world.vehicles, or use `run`."
            )
        super().__init__(setup, ledger_file, log_file, Workers(1))  # Each node's process trains its own model.
        self._cores = workers.max_count
        self._seen = [_Seen() for _ in setup.nodes]

    def run(self, progress: Callable[[float], None], scored: Callable[[dict[str, float]], None]) -> None:
        with (
            assembled(self.setup, self._services, self._cores) as self._cast,
            selectors.DefaultSelector() as self._ears,
        ):
            for number, pipe in enumerate(self._cast.pipes):
                self._ears.register(pipe, selectors.EVENT_READ, number)
            self._loop.when_idle(self._listen)
            super().run(progress, scored)

    async def _live(self, number: int) -> None:
        await self._loop.settled()  # so that the first links are open
        self._tell(number, "begin")
        try:
            await self._loop.create_future()
        finally:
            for transfer in (transfers := list(self._seen[number].transfers.values())):
                transfer.cancel()
            await asyncio.gather(*transfers, return_exceptions=True)

    async def _gather(self, number: int) -> None:
        """Each node takes in its own samples."""

    def _add_point(self, time_s: float, most_samples: int | None) -> Array:
        for order in ("show",) if most_samples else ("end", "show"):
            for number in range(len(self._seen)):
                self._tell(number, order)
            while self._listen():
                pass
        self.trainer.weights.copy_(self._cast.shown_weights)
        for seen, learner in zip(self._seen, self.trainer.learners, strict=True):
            learner.steps_taken, learner.loss_total = seen.shown["steps_taken"], seen.shown["loss_total"]
            learner.holding = Holding(Samples.of(np.array(seen.shown["held"])))
        self.trainer.set_local_states([decode_state(*seen.shown["local_state"]) for seen in self._seen])
        self.measurements.chats = sum(seen.shown["chats"] for seen in self._seen)
        self.measurements.updates_refused = sum(seen.shown["updates_refused"] for seen in self._seen)
        self.measurements.messages_dropped = sum(seen.shown["messages_dropped"] for seen in self._seen)
        return super()._add_point(time_s, most_samples)

    def _tell(self, number: int, *words: Any) -> None:
        self._cast.clock.value = self._loop.time()
        self._seen[number].told += 1
        with suppress(ConnectionError):  # its last words, or its silence, will say why
            say(self._cast.pipes[number], *words)

    def _listen(self) -> bool:
        """Wait for some node's next words, unless all are at rest."""
        if all(seen.heard == seen.told for seen in self._seen) and all(
            self._seen[int(peer)].frames.get(str(number)) == counts[::-1]
            for number, seen in enumerate(self._seen)
            for peer, counts in seen.frames.items()
        ):
            return self._begin_transfers()
        for key, _ in self._ears.select():
            try:
                words = json.loads(self._cast.pipes[key.data].recv_bytes())
            except EOFError, ConnectionError:
                raise OSError(f"The process of node {key.data} has ended, perhaps for lack of memory.") from None
            self._hear(key.data, words)
        return True

    def _hear(self, number: int, words: list[Any]) -> None:
        seen = self._seen[number]
        match words:
            case ["idle", heard, wake_s, frames]:
                seen.heard, seen.frames = heard, frames
                if seen.alarm:
                    seen.alarm.cancel()
                seen.alarm = None if wake_s is None else self._loop.call_at(wake_s, self._tell, number, "wake")
            case ["ask", ticket, *request]:
                seen.asked[ticket] = request
            case ["cancel", ticket] if ticket in seen.asked:
                del seen.asked[ticket]
            case ["cancel", ticket] if ticket in seen.transfers:
                seen.transfers[ticket].cancel()
            case ["listens"]:
                self._services.neighbourhood.heard_by(number)  # from now on, beacons are charged
            case ["record", name, value]:
                self.measurements.record(name, value)
            case ["log", values]:
                self.measurements.log(self._loop.time(), number, values)
            case ["trained", span_s, outcome, others]:
                self.ledger.enter(span_s, number, None, "cpu", Parcel(None, 0), 0, outcome, **others)
            case ["shown", shown]:
                seen.shown = shown
            case ["failed", failure]:
                if failure["is_bad_input"]:
                    raise InputError(failure["message"])
                raise RuntimeError(f"Node {number} failed:\n{failure['trace']}")

    def _begin_transfers(self) -> bool:
        """In an order that no race between processes decides. As in a simulation, a caller speaks first."""
        askers = [(seen.answered_s == self.time_s, number) for number, seen in enumerate(self._seen) if seen.asked]
        for _, number in sorted(askers):
            seen = self._seen[number]
            for ticket, request in seen.asked.items():
                seen.transfers[ticket] = self._loop.create_task(self._judge(number, ticket, *request))
                seen.transfers[ticket].add_done_callback(partial(seen.transfers.pop, ticket))
            seen.asked.clear()
        return bool(askers)

    async def _judge(self, sender: int, ticket: int, kind: str, sizes: list[Any], *details: Any) -> None:
        size_bytes, models, counts, is_divisible = sizes
        parcel = Parcel(None, size_bytes, models, tuple(Samples.of(np.arange(count)) for count in counts), is_divisible)
        answer: object = None
        if kind == "silence":
            await self._services.air.silence(sender)
        elif kind == "broadcast":
            answer = await self._services.air.broadcast(sender, parcel, *details)
        else:
            receiver, content, power = details
            if content:
                answer = await self._services.signal(sender, receiver, parcel, content)
                if content == "answer":
                    self._seen[sender].answered_s = self.time_s
            else:
                answer = await self._services.carry(sender, receiver, parcel, power and Power(*power))
        self._tell(sender, "answer", ticket, answer)
