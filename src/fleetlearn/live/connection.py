"""One TLS connection to one peer: frames in order, letters with receipts, and an end to any wait on a silent peer."""

import asyncio
import itertools
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from cryptography import x509

from fleetlearn.live.credentials import Identity
from fleetlearn.protocol.decoder import Arrival, Decoder, pieces
from fleetlearn.protocol.frames import Frame, Letter, Receipt, Refusal, Refused, Signal, encoded, piece_prefix
from fleetlearn.protocol.letters import Written
from fleetlearn.runtime.loop import resolve

_MOST_UNREAD_FRAMES = 4
_MOST_UNSENT_BYTES = 8_000_000


@dataclass
class Traffic:
    """Over all of a node's connections. Bytes are those given to TLS and taken from it."""

    sent_bytes: int = 0
    received_bytes: int = 0
    refused: Counter[str] = field(default_factory=Counter)


class Connection(asyncio.BufferedProtocol):
    peer: Identity

    def __init__(self, max_letter_bytes: int, patience_s: float, traffic: Traffic) -> None:
        self.decoder = Decoder(max_letter_bytes)
        self.frames_sent = self.sent_bytes = 0
        self.is_open = False
        self.fault: Refused | None = None
        self.writable = asyncio.Event()
        self._patience_s, self._traffic = patience_s, traffic
        self._loop = asyncio.get_running_loop()
        self._heard_s = self.progress_s = self._loop.time()
        """When the latest frame came, and when the latest letter last grew."""
        self._unread: deque[Frame | Arrival] = deque()
        self._news = asyncio.Event()
        self._turn = asyncio.Lock()
        self._numbers = itertools.count()
        self._receipts: dict[int, asyncio.Future[bool]] = {}

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        self.peer = Identity.of(x509.load_der_x509_certificate(certificate))
        self.is_open = True
        self.writable.set()

    def get_buffer(self, sizehint: int) -> Any:
        return self.decoder.buffer() if self.is_open else memoryview(bytearray(65_536))

    def buffer_updated(self, nbytes: int) -> None:
        if not self.is_open:
            return
        self._traffic.received_bytes += nbytes
        decoder = self.decoder
        frames, progress = decoder.frames, (decoder.pieces, decoder.arriving is None)
        try:
            found = decoder.advance(nbytes)
        except Refused as fault:
            self.refuse(fault)
            return
        if decoder.frames > frames:
            self._heard_s = self._loop.time()
        if (decoder.pieces, decoder.arriving is None) != progress:
            self.progress_s = self._loop.time()
        if isinstance(found, Receipt):
            if found.number in self._receipts:
                resolve(self._receipts[found.number], found.accepted)
        elif found:
            self._unread.append(found)
            self._news.set()
            if len(self._unread) >= _MOST_UNREAD_FRAMES:
                self._transport.pause_reading()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.is_open and self.decoder.is_midway:
            self.fault = Refused("truncated", "the connection ended in the middle of a message")
        self._end()

    async def next(self) -> Frame | Arrival | None:
        """None once the connection has ended."""
        while not self._unread and self.is_open:
            self._news.clear()
            self._transport.resume_reading()
            await self._news.wait()
        return self._unread.popleft() if self._unread else None

    def tell(self, frame: Frame) -> None:
        self._write(encoded(frame))

    async def post(self, written: Written, chat: int | None, partial: bool) -> bool:
        """Send a letter, after any before it. The answer is whether the peer took it."""
        number = next(self._numbers)
        letter = Letter(number=number, chat=chat, partial=partial, value=written.value, tensors=written.layouts)
        async with self._turn:
            if not self.is_open:
                return False
            self._receipts[number] = self._loop.create_future()
            try:
                await self._pour(letter, written)
                async with asyncio.timeout(self._patience_s):
                    return await self._receipts[number]
            except TimeoutError:
                self.refuse(Refused("stalled", f"it took nothing in for {self._patience_s:g} s"))
                return False
            finally:
                del self._receipts[number]

    def check_pulse(self) -> None:
        if self._unread:  # it is this node that is behind
            self._heard_s = self.progress_s = self._loop.time()
        since_s = self.progress_s if self.decoder.arriving else self._heard_s
        if self._loop.time() - since_s > self._patience_s:
            self.refuse(Refused("stalled", f"nothing came for {self._patience_s:g} s"))

    def refuse(self, fault: Refused) -> None:
        """Tell the peer why, and close."""
        if self.is_open:
            self.fault = fault
            self._unread.clear()
            self.tell(Refusal(detail=str(fault)))
            self.close()

    def close(self) -> None:
        if self.is_open:
            self._end()
            self._transport.resume_reading()  # to hear the peer's close
            self._transport.close()

    async def _pour(self, letter: Letter, written: Written) -> None:
        self.tell(letter)
        waiting = deque(piece for buffer in written.buffers for piece in pieces(buffer))
        try:
            while waiting and self.is_open:
                self._write(piece_prefix(len(waiting[0])), waiting.popleft())
                if not self.writable.is_set():
                    async with asyncio.timeout(self._patience_s):
                        await self.writable.wait()
                elif waiting:
                    await asyncio.sleep(0)
        finally:
            if waiting:
                self.tell(Signal(kind="abandoned", chat=letter.chat))

    def _write(self, *parts: bytes | memoryview) -> None:
        if self.is_open:
            self.frames_sent += 1
            self.sent_bytes += (count := sum(map(len, parts)))
            self._traffic.sent_bytes += count
            self._transport.writelines(parts)
            with suppress(AttributeError):  # a failed write may have taken the transport apart
                if self._transport.get_write_buffer_size() > _MOST_UNSENT_BYTES:
                    self.fault = Refused("stalled", "it does not read what it asks for")
                    self.close()

    def _end(self) -> None:
        self.is_open = False
        self._news.set()
        self.writable.set()
        for receipt in self._receipts.values():
            resolve(receipt, False)
