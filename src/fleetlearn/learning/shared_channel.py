"""Messages between a process and its forked child. Large arrays pass through shared memory instead of the pipe."""

import io
import mmap
import multiprocessing
import pickle
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

_MIN_SHARED_BYTES, _BUFFER_BYTES = 16_384, 256 << 20


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """PyTorch's own reduction would send the whole storage of a view."""
        if type(value) is not Tensor or value.layout != torch.strided:
            return NotImplemented
        if value.dtype == torch.bfloat16:
            return Tensor.bfloat16, (value.float(),)
        return torch.from_numpy, (value.contiguous().numpy(force=True),)


class Channel:
    """One end of a channel. The two ends take turns to send, so they share one buffer."""

    def __init__(self, connection: Connection, memory: memoryview) -> None:
        self._connection, self._memory = connection, memory

    def send(self, message: Any) -> None:
        stream, offsets = io.BytesIO(), [0]

        def store_buffer(buffer: pickle.PickleBuffer) -> bool:
            """Return True to leave the buffer in the pickle."""
            content, start = buffer.raw(), offsets[-1]
            if not _MIN_SHARED_BYTES <= content.nbytes <= len(self._memory) - start:
                return True
            offsets.append(start + content.nbytes)
            self._memory[start : offsets[-1]] = content
            return False

        _Pickler(stream, 5, buffer_callback=store_buffer).dump(message)
        self._connection.send_bytes(pickle.dumps((offsets, stream.getvalue())))

    def receive(self) -> Any:
        """Raise `EOFError` or `ConnectionError` if the other process has exited."""
        offsets, content = pickle.loads(self._connection.recv_bytes())
        return pickle.loads(content, buffers=[bytearray(self._memory[start:stop]) for start, stop in pairwise(offsets)])

    def close(self) -> None:
        self._connection.close()


def create_channel() -> tuple[Channel, Channel]:
    first, second = multiprocessing.Pipe()
    memory = memoryview(mmap.mmap(-1, _BUFFER_BYTES))  # Only the pages that are written take memory.
    return Channel(first, memory), Channel(second, memory)
