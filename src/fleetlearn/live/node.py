"""`Node`, on a device: a learner whose messages cross real connections."""

import asyncio
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fleetlearn.errors import InputError
from fleetlearn.live.beacons import Beacons
from fleetlearn.live.connection import Connection
from fleetlearn.live.credentials import CLOUD, ROADSIDE
from fleetlearn.live.network import Network
from fleetlearn.live.phone import LivePhone
from fleetlearn.live.reception import Mailbox, Reception
from fleetlearn.live.surroundings import Surroundings
from fleetlearn.node import Hardware, LinkError, Method
from fleetlearn.protocol.blocks import first_part, heard_blocks
from fleetlearn.protocol.calls import ANSWER_TIMEOUT_S
from fleetlearn.protocol.frames import Signal
from fleetlearn.protocol.letters import Letters, Written
from fleetlearn.protocol.messages import Parcel
from fleetlearn.radio.beacon import Beacon
from fleetlearn.runtime.host import Host
from fleetlearn.runtime.ledger import Outcome
from fleetlearn.runtime.node import Power, TalkingNode

NO_IDEAL_LINK = (
    "The method uses the ideal link or pooled data, which only a simulation has. Use `run`, or another method."
)
NO_SAMPLES = (
    "The method sends raw samples, and share_samples is false. Set share_samples = true, or choose another method."
)
_STEPS_AT_ONCE_S = 0.02


class LiveNode(TalkingNode):
    _phone: LivePhone
    _accepts_other_methods = True
    """Whether tensors from a peer that runs another method are delivered, as they are in simulation."""

    def __init__(
        self,
        method: Method,
        host: Host,
        hardware: Hardware,
        network: Network,
        letters: Letters,
        surroundings: Surroundings,
        bandwidth_bps: float,
        shares_samples: bool,
        row: int = 0,
    ) -> None:
        super().__init__(network.credentials.own.number, row, host, hardware)
        self.beacons = Beacons(network, surroundings, bandwidth_bps)
        self._network, self._letters, self._surroundings = network, letters, surroundings
        self._shares_samples = shares_samples
        mailbox = self._mailbox = Mailbox(network.max_letter_bytes, host.measurements)
        self._phone = LivePhone(self, method, host, network, self.beacons, surroundings, self._transmit)
        network.attend = Reception(
            network,
            self.beacons,
            self._phone,
            letters,
            host.compute,
            self._learn_of,
            mailbox,
            self._accepts_other_methods,
        ).attend

    async def on_model[Found](self, job: Callable[[], Found]) -> Found:
        time_s = self.time_s

        def after_steps() -> Found:
            if self._surroundings.time_waits or self._learner.steps_allowed < math.inf:
                self._trainer.advance(time_s)
            return job()

        return await self._host.compute.submit(after_steps)

    async def keep_training(self) -> None:
        """A device that is too slow for its step rate skips steps, unless its method has asked for so many."""
        learner = self._learner

        def step(time_s: float) -> None:
            if learner.steps_allowed == math.inf:
                learner.steps_allowed = math.ceil(_STEPS_AT_ONCE_S / self.step_s)
                try:
                    self._trainer.advance(time_s)
                finally:
                    learner.steps_allowed = math.inf

        while True:
            await self._host.loop.sleep_until((learner.ticks_by(self.time_s) + 1) * self.step_s)
            await self.on_model(partial(step, self.time_s))

    @property
    def speed_mps(self) -> float:
        return self._surroundings.position.speed_mps(self.time_s)

    def beacon(self) -> Beacon:
        return self.beacons.own

    def neighbours(self) -> Sequence[Beacon]:
        return self.beacons.neighbours()

    @property
    def wired(self) -> Sequence[int]:
        peers = self._network.peers
        return self._surroundings.wired(sorted(peer for peer in peers if self._link_to(peers[peer]) == "wire"))

    async def average(self, weight: float, *, lossy: bool = False) -> bool:
        raise InputError(NO_IDEAL_LINK)

    async def send_ideally(self, peer: int, message: Any) -> None:
        raise InputError(NO_IDEAL_LINK)

    async def silence(self) -> None:
        await self._surroundings.silence()

    async def broadcast(self, message: Any, *, block: int | None = None) -> None:
        parcel, blocks = self._pack_blocks(message, block)
        audience = await self._surroundings.audience(parcel, blocks, self.beacons.in_reach())
        written: dict[bytes, Written] = {}
        for heard in audience.values():
            if heard.tobytes() not in written:
                arriving = parcel.message if block is None else heard_blocks(parcel.message, block, heard)
                written[heard.tobytes()] = await self._write(parcel, arriving)
        peers = self._network.peers
        letters = [(peers[peer], written[heard.tobytes()]) for peer, heard in audience.items() if peer in peers]
        await asyncio.gather(*(self._post_to(*letter, parcel, "broadcast") for letter in letters))

    async def _send(self, peer: int, message: Any, partial: bool, power: Power | None) -> None:
        if peer == self.number:
            raise ValueError(f"Node {self.number} cannot send to {peer}: that is not another node's number.")
        if connection := self._network.peers.get(peer):
            await self._transmit(connection, message, partial, None, power)
            return
        parcel = self._pack(message, partial)
        if await self._surroundings.admit(peer, parcel, power=power):
            await asyncio.sleep(ANSWER_TIMEOUT_S)  # or a loop that retries would spin
        raise LinkError(f"node {peer} is not connected")

    async def _transmit(
        self, connection: Connection, message: Any, partial: bool, chat: int | None, power: Power | None = None
    ) -> None:
        parcel, is_posted = self._pack(message, partial), False
        try:
            share = await self._surroundings.admit(connection.peer.number, parcel, power=power)
            if share == 1 or (partial and (part := first_part(parcel.message, share))):
                written = await self._write(parcel, parcel.message if share == 1 else part)
                is_posted, link = True, self._link_to(connection)
                if await self._post_to(connection, written, parcel, link, chat, partial) and share == 1:
                    return
        finally:
            if chat is not None and not is_posted:
                connection.tell(Signal(kind="lost", chat=chat))
        await asyncio.sleep(0)
        raise LinkError(f"the message to node {connection.peer.number} did not arrive whole")

    def _pack(self, message: Any, divisible: bool) -> Parcel:
        parcel = super()._pack(message, divisible)
        if parcel.sample_count and not self._shares_samples:
            raise InputError(NO_SAMPLES)
        return parcel

    async def _write(self, parcel: Parcel, arriving: Any) -> Written:
        is_quick = isinstance(arriving, Tensor) or parcel.content == "values"
        write = partial(self._letters.write, arriving)
        return write() if is_quick else await self._host.compute.submit(write)

    async def _post_to(
        self,
        connection: Connection,
        written: Written,
        parcel: Parcel,
        link: str,
        chat: int | None = None,
        partial: bool = False,
    ) -> bool:
        start_s, before = self.time_s, connection.sent_bytes
        outcome: Outcome = "cut"
        try:
            is_taken = await connection.post(written, chat, partial)
            outcome = "delivered" if is_taken else "lost" if connection.is_open else "left"
            return is_taken
        finally:
            sent_bytes = min(connection.sent_bytes - before, sum(map(len, written.buffers)))
            ends = self.number, connection.peer.number
            self._host.ledger.enter((start_s, self.time_s), *ends, link, parcel, sent_bytes, outcome)

    def _link_to(self, connection: Connection) -> str:
        roles = {self._network.credentials.own.role, connection.peer.role}
        return "cellular" if CLOUD in roles else "wire" if roles == {ROADSIDE} else "radio"
