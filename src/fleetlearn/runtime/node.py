"""The half of `Node` that sends and receives, apart from how a message travels."""

import asyncio
import json
import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from fleetlearn.learning.batch import Batch
from fleetlearn.learning.compression import Sparse
from fleetlearn.learning.fdbd import Features
from fleetlearn.learning.samples import Samples
from fleetlearn.node import Envelope, Hardware
from fleetlearn.protocol.blocks import block_count
from fleetlearn.protocol.messages import Parcel, pack
from fleetlearn.runtime.host import Host
from fleetlearn.runtime.learner import LearningNode
from fleetlearn.runtime.phone import Phone
from fleetlearn.runtime.stalls import StallDetector

MAILBOX_SIZE = 1024
"""When more messages than this wait unread, the oldest are dropped and counted."""


class Power(NamedTuple):
    watts: float
    rate_bps: float
    """The most that it allows."""


class TalkingNode(LearningNode):
    _phone: Phone

    def __init__(self, number: int, row: int, host: Host, hardware: Hardware) -> None:
        super().__init__(number, row, host, hardware)
        self.radio, self.cloud = host.radio, host.cloud
        self._mailbox: asyncio.Queue[Envelope] = asyncio.Queue(MAILBOX_SIZE)
        self._stall_detector = StallDetector(number, len(host.trainer.learners), host.loop.stalls)

    @property
    def time_s(self) -> float:
        self._count_call()
        return self._host.loop.time()

    def _count_call(self) -> None:
        self._stall_detector.count_call(self._host.loop.time())

    async def evaluate(self, samples: Samples, weights: Tensor | Sparse | None = None) -> Batch:
        self._record_input(samples, weights)
        return await super().evaluate(samples, weights)

    async def features(self, samples: Samples, weights: Tensor | Sparse | None = None) -> Features:
        self._record_input(samples, weights)
        return await super().features(samples, weights)

    def _record_input(self, samples: Samples, weights: Tensor | Sparse | None) -> None:
        """A search over samples or candidate models makes progress, so it is not a stall."""
        values = weights.values if isinstance(weights, Sparse) else weights
        checksum = values.detach().sum().item() if isinstance(values, Tensor) else None
        self._stall_detector.record_input(hash((samples.ids.tobytes(), checksum)))

    @abstractmethod
    async def _send(self, peer: int, message: Any, partial: bool, power: Power | None) -> None:
        """To the peer's mailbox."""

    def since_chat_s(self, peer: int) -> float:
        return self.time_s - self._phone.last_chat_s.get(peer, -math.inf)

    def size_of(self, message: Any) -> int:
        return pack(message, self._host.tariff).size_bytes

    async def chat_with_neighbours(self) -> None:
        await self._phone.run()

    async def send(self, peer: int, message: Any, *, partial: bool = False, power_w: float | None = None) -> None:
        if power_w is not None and not 0 < power_w < math.inf:
            raise ValueError(f"A transmit power must be finite and above 0, not {power_w}.")
        power = Power(power_w, self.hardware.link_state * math.sqrt(power_w)) if power_w else None  # Eq. 11
        await self._send(peer, message, partial, power)

    async def receive(self) -> Envelope:
        envelope = await self._mailbox.get()
        self._stall_detector.record_input()
        return envelope

    def _pack(self, message: Any, divisible: bool) -> Parcel:
        if divisible and not (isinstance(message, Tensor) and message.ndim == 1):
            raise TypeError("Only a vector can be delivered in part.")
        parcel = pack(message, self._host.tariff)
        for samples in parcel.samples:
            self._check_known(samples)
        return replace(parcel, is_divisible=True) if divisible else parcel

    def _pack_blocks(self, message: Any, block: int | None) -> tuple[Parcel, int]:
        """A label before the body goes with every block."""
        parcel, blocks = self._pack(message, divisible=False), block_count(message, block)
        label_bytes = len(json.dumps(message[0])) if block and type(message) in (tuple, list) else 0
        return replace(parcel, size_bytes=parcel.size_bytes + (blocks - 1) * label_bytes), blocks

    def _learn_of(self, parcel: Parcel) -> None:
        for samples in parcel.samples:
            self._learner.holding.former.add(samples[~self._learner.holding.holds(samples.ids)])

    def _post(self, sender: int, message: Any) -> None:
        if self._mailbox.full():
            self._mailbox.get_nowait()
            self._host.measurements.messages_dropped += 1
        self._mailbox.put_nowait(Envelope(sender, message))
