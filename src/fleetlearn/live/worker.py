"""The one thread that touches a node's model and samples, so that the event loop never waits for PyTorch."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch


class ModelThread:
    def __init__(self, torch_threads: int = 1) -> None:
        self.unfinished = 0
        self._loop = asyncio.get_running_loop()
        self._pool = ThreadPoolExecutor(1, "fleetlearn-model", _prepare, (torch_threads,))
        self._moved_s = time.monotonic()

    @property
    def stuck_s(self) -> float:
        """For how long its present job has run."""
        return time.monotonic() - self._moved_s if self.unfinished else 0

    def submit[Result](self, job: Callable[[], Result]) -> asyncio.Future[Result]:
        if not self.unfinished:
            self._moved_s = time.monotonic()
        self.unfinished += 1
        running = self._pool.submit(job)
        result = asyncio.wrap_future(running, loop=self._loop)
        running.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._finish))
        return result

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _finish(self) -> None:
        self.unfinished -= 1
        self._moved_s = time.monotonic()


def _prepare(torch_threads: int) -> None:
    torch.set_num_threads(torch_threads)
    torch.set_flush_denormal(True)
