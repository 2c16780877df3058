"""One node of a rehearsal, in its own process."""

import asyncio
import math
import socket
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torch import Tensor

from fleetlearn.live.credentials import Credentials
from fleetlearn.live.network import Network
from fleetlearn.live.node import LiveNode
from fleetlearn.live.worker import ModelThread
from fleetlearn.node import LinkError
from fleetlearn.protocol.encoding import named_tuples
from fleetlearn.protocol.frames import Hello
from fleetlearn.protocol.letters import Letters
from fleetlearn.rehearsal.cues import Cues, RelayedLedger, RelayedMeasurements, encode_state
from fleetlearn.rehearsal.pace import PacedLoop
from fleetlearn.rehearsal.stage import LEAD_S, ScenarioShelf, Stage
from fleetlearn.roles import find_protocol_class
from fleetlearn.runtime.host import Host
from fleetlearn.runtime.presence import stay
from fleetlearn.sim.fleet import Services
from fleetlearn.sim.simulation import Setup

_NO_PATIENCE_S, _NO_LIMIT_BYTES = 1e8, 2**40  # the conductor alone decides what a link carries


@dataclass(frozen=True)
class Part:
    """What a node's process takes over from the conductor's."""

    number: int
    setup: Setup
    services: Services
    credentials: Path
    listeners: list[socket.socket]
    pipe: Connection
    shown_weights: Tensor
    """In shared memory, where the conductor scores them."""


class Player:
    def __init__(self, part: Part, loop: PacedLoop) -> None:
        self._part, self._loop, self._spec = part, loop, part.setup.nodes[part.number]
        self._addresses = [listener.getsockname() for listener in part.listeners]
        self._orders: asyncio.Queue[str] = asyncio.Queue()
        self._cues, self._thread = Cues(part.pipe, self._orders.put_nowait), ModelThread()
        self._host = Host(
            loop,
            part.services.trainer,
            self._thread,
            part.setup.radio,
            part.services.tariff,
            part.services.cloud,
            RelayedMeasurements(self._cues),
            RelayedLedger(self._cues),
            part.setup.seed,
        )
        kind = type(self._spec.method)
        protocol = find_protocol_class(kind)
        hello = Hello(model="", method=f"{protocol.__module__}.{protocol.__qualname__}"[-500:], projection="")
        self._network = Network(Credentials(part.credentials), hello, _NO_LIMIT_BYTES, _NO_PATIENCE_S)
        self._stage = Stage(part.setup, part.number, self._host, self._cues)
        self._node = LiveNode(
            self._spec.method,
            self._host,
            part.services.hardware[part.number],
            self._network,
            Letters(ScenarioShelf(), named_tuples(kind), _NO_LIMIT_BYTES),
            self._stage,
            self._spec.bandwidth_bps,
            shares_samples=True,
            row=part.number,
        )
        self._last_report: list[Any] = []
        loop.when_idle = self._report_idle

    async def play(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._network.serve(self._part.listeners[self._part.number]))
            group.create_task(self._keep_links())
            work: list[asyncio.Task[None]] = []
            while order := await self._orders.get():
                if order == "begin":
                    work = [group.create_task(self._live()), group.create_task(self._gather())]
                elif order == "end":
                    for task in work:
                        task.cancel()
                elif order == "show":
                    self._loop.raise_stray_error(ignoring=LinkError)
                    self._cues.say("shown", await self._node.on_model(self._show))

    async def _live(self) -> None:
        movement, number = self._part.setup.movement, self._part.number
        for first_s, last_s in movement.spans(number):
            await self._loop.sleep_until(first_s)
            leaves_s = last_s if last_s < movement.duration_s else None
            await stay(self._loop, self._node, self._spec.method, number < movement.learners, leaves_s)

    async def _gather(self) -> None:
        holding = self._host.trainer.learners[self._part.number].holding
        for time_s, samples in self._spec.arriving:
            await self._loop.sleep_until(time_s)
            await self._node.on_model(partial(holding.add, samples))

    async def _keep_links(self) -> None:
        for second in range(math.ceil(self._part.setup.movement.duration_s)):
            await self._loop.sleep_until(second - LEAD_S)
            linked = self._stage.linked(second)
            for peer in self._network.peers.keys() - linked:
                self._network.peers[peer].close()
            self._node.beacons.send(second)
            for peer in linked - self._network.peers.keys():
                if peer > self._part.number:
                    self._network.dial(self._addresses[peer], at_once=True)

    def _show(self) -> dict[str, Any]:
        trainer, number, measurements = self._host.trainer, self._part.number, self._host.measurements
        self._part.shown_weights.copy_(trainer.weights[number])
        learner = trainer.learners[number]
        return {
            "local_state": encode_state(trainer.get_local_states([number])[0]),
            "steps_taken": learner.steps_taken,
            "loss_total": learner.loss_total,
            "held": learner.holding.samples.ids,
            "chats": measurements.chats,
            "updates_refused": measurements.updates_refused,
            "messages_dropped": measurements.messages_dropped,
        }

    def _report_idle(self, wake_s: float | None) -> None:
        """With how many frames it has sent to each peer and read from each, so the conductor sees any under way."""
        peers = self._network.peers
        if (
            self._thread.unfinished
            or self._network.dialling
            or not all(each.writable.is_set() for each in peers.values())
        ):
            return
        frames = {peer: [each.frames_sent, each.decoder.frames] for peer, each in peers.items()}
        if (report := [self._cues.heard, wake_s, frames]) != self._last_report:
            self._last_report = report
            self._cues.say("idle", *report)
