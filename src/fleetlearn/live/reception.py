"""What a live node does with each frame that a peer sends."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fleetlearn.live.beacons import Beacons
from fleetlearn.live.connection import Connection
from fleetlearn.live.network import Network
from fleetlearn.live.phone import LivePhone
from fleetlearn.node import Envelope
from fleetlearn.protocol.blocks import first_part
from fleetlearn.protocol.decoder import Arrival
from fleetlearn.protocol.frames import Answer, Call, Hello, Receipt, Refusal, Refused, Signal, Whereabouts
from fleetlearn.protocol.letters import Letters
from fleetlearn.protocol.messages import Parcel
from fleetlearn.runtime.host import Computer
from fleetlearn.runtime.measurements import Measurements
from fleetlearn.runtime.node import MAILBOX_SIZE

_MAILBOX_LETTERS = 16

log = logging.getLogger(__name__)


class Mailbox(asyncio.Queue[Envelope]):
    """Unread mail takes at most the room of a few of the largest letters. The oldest makes way."""

    def __init__(self, max_letter_bytes: int, measurements: Measurements) -> None:
        super().__init__()
        self._measurements = measurements
        self._room_bytes = _MAILBOX_LETTERS * max_letter_bytes
        self._sizes: deque[int] = deque()

    def post(self, envelope: Envelope, size_bytes: int) -> None:
        while self.qsize() >= MAILBOX_SIZE or sum(self._sizes) + size_bytes > self._room_bytes:
            self.get_nowait()
            self._measurements.messages_dropped += 1
        self._sizes.append(size_bytes)
        self.put_nowait(envelope)

    def get_nowait(self) -> Envelope:
        envelope = super().get_nowait()
        self._sizes.popleft()
        return envelope


@dataclass(frozen=True)
class Reception:
    _network: Network
    _beacons: Beacons
    _phone: LivePhone
    _letters: Letters
    _compute: Computer
    _learn_of: Callable[[Parcel], None]
    _mailbox: Mailbox
    _accepts_other_methods: bool

    async def attend(self, connection: Connection, hello: Hello) -> None:
        peer = connection.peer
        if is_stranger := hello.method != self._network.hello.method:
            log.warning("%s runs another method, %r, so the two will not chat.", peer.name, hello.method)
        self._phone.meet(peer.number, is_stranger)
        accepts_tensors = self._accepts_other_methods or not is_stranger
        connection.tell(self._beacons.told)
        try:
            while frame := await connection.next():
                match frame:
                    case Whereabouts():
                        self._beacons.hear(connection, frame)
                    case Arrival():
                        is_taken = await self._take(connection, frame, accepts_tensors)
                        connection.tell(Receipt(number=frame.letter.number, accepted=is_taken))
                    case Call():
                        self._phone.hear_call(connection, frame)
                    case Answer():
                        self._phone.hear_answer(connection, frame)
                    case Signal() if link := self._phone.link(connection, frame.chat):
                        link.hear(frame.kind)
                    case Refusal():
                        self._network.heed(connection, frame)
                del frame  # or a model would stay in memory until the next came
            if (cut := connection.decoder.arriving) and cut.letter.partial:
                await self._take(connection, cut, accepts_tensors)
        finally:
            self._phone.part(connection)
            if self._network.peers.get(peer.number) is connection:
                self._beacons.forget(peer.number)

    async def _take(self, connection: Connection, arrival: Arrival, accepts_tensors: bool) -> bool:
        def read() -> Any:
            message, samples = self._letters.read(arrival)
            self._learn_of(Parcel(None, 0, samples=samples))
            return message

        chat, size_bytes = arrival.letter.chat, sum(map(len, arrival.buffers))
        try:
            if arrival.buffers and not accepts_tensors:
                raise Refused("method", "it sent tensors, but runs another method; give both nodes the same method")
            # Samples and sparse vectors take several tensors, and work; a whole model is ready as it came.
            message = read() if len(arrival.buffers) < 2 else await self._compute.submit(read)
        except Refused as fault:
            self._network.count(fault, connection.peer.name)
            if link := self._phone.link(connection, chat):
                link.hear("lost")
            return False
        if arrival.missing_bytes:
            is_vector = isinstance(message, Tensor) and message.ndim == 1
            if not is_vector or not (message := first_part(message, 1 - arrival.missing_bytes / size_bytes)):
                return False
        if chat is not None:
            return bool((link := self._phone.link(connection, chat)) and link.deliver(message))
        self._mailbox.post(Envelope(connection.peer.number, message), size_bytes)
        return True
