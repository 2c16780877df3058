"""From a peer's bytes to frames and whole letters, without I/O.

The decoder lends the buffer that the next bytes belong in, so a tensor is read straight into its place. No buffer is
made before its size has been checked.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from pydantic import ValidationError

from fleetlearn.arrays import Array
from fleetlearn.protocol import frames
from fleetlearn.protocol.frames import PIECE_BYTES, PREFIX, Frame, Letter, Refused, Signal


@dataclass
class Arrival:
    """A letter with the bytes of its tensors, which are zeros until they come."""

    letter: Letter
    buffers: list[Array]
    missing_bytes: int


class Decoder:
    """It is of no more use once it has raised `Refused`."""

    def __init__(self, max_letter_bytes: int) -> None:
        self.arriving: Arrival | None = None
        self.frames = self.pieces = 0
        """How many it has read whole. Pieces are frames too."""
        self._max_letter_bytes = max_letter_bytes
        self._pieces: deque[memoryview] = deque()
        self._prefix = self._target = memoryview(bytearray(PREFIX.size))
        self._filled, self._is_piece = 0, False

    @property
    def is_midway(self) -> bool:
        return bool(self._filled or self.arriving or self._target is not self._prefix)

    def buffer(self) -> memoryview:
        """Never empty."""
        return self._target[self._filled :]

    def advance(self, count: int) -> Frame | Arrival | None:
        """So many bytes were written to `buffer()`. The answer is what they complete."""
        self._filled += count
        if self._filled < len(self._target):
            return None
        whole, self._target, self._filled = self._target, self._prefix, 0
        if whole is self._prefix:
            self._target = self._place_for(*PREFIX.unpack(whole))
            return None
        self.frames += 1
        if self._is_piece:
            self.pieces += 1
            return self._progress(len(whole))
        try:
            frame = frames.FRAME.validate_json(bytes(whole))
        except ValidationError as error:
            raise Refused("malformed", f"a frame is not valid: {error.errors()[0]['type']}") from None
        if isinstance(frame, Letter):
            return self._begin(frame)
        if isinstance(frame, Signal) and frame.kind == "abandoned":
            self.arriving = None
            self._pieces.clear()
        return frame

    def _place_for(self, magic: bytes, version: int, is_piece: bool, length: int) -> memoryview:
        if magic != frames.MAGIC:
            raise Refused("malformed", "these are not fleetlearn's frames")
        if version != frames.VERSION:
            raise Refused(
                "protocol", f"protocols {version} and {frames.VERSION} differ; install one fleetlearn on both"
            )
        self._is_piece = is_piece
        if is_piece:
            if not self._pieces or length != len(self._pieces[0]):
                raise Refused("malformed", f"no letter lacks a piece of {length} bytes")
            return self._pieces.popleft()
        if not 0 < length <= frames.MAX_JSON_BYTES:
            raise Refused("oversized" if length else "malformed", f"a frame cannot have {length} bytes")
        return memoryview(bytearray(length))

    def _begin(self, letter: Letter) -> Arrival | None:
        if self.arriving:
            raise Refused("truncated", "a letter began before the last had ended")
        sizes = [layout.size_bytes for layout in letter.tensors]
        if sum(sizes) > self._max_letter_bytes:
            raise Refused("oversized", f"a message exceeds network.max_message_mb, {self._max_letter_bytes / 1e6:g}")
        self.arriving = Arrival(letter, [np.zeros(size, np.uint8) for size in sizes], sum(sizes))
        self._pieces.extend(piece for buffer in self.arriving.buffers for piece in pieces(buffer))
        return self._progress(0)

    def _progress(self, count: int) -> Arrival | None:
        arrival = self.arriving
        assert arrival
        arrival.missing_bytes -= count
        if arrival.missing_bytes:
            return None
        self.arriving = None
        return arrival


def pieces(buffer: Array) -> list[memoryview]:
    return [buffer.data[start : start + PIECE_BYTES] for start in range(0, len(buffer), PIECE_BYTES)]
