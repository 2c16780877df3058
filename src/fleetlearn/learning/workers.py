"""The cores that a run may use.

PyTorch's results change in their last bits with its thread count, so each process holds it at one, and what a task
computes never depends on which worker takes it or on how many there are.
"""

import ctypes
import os
import platform
from contextlib import ExitStack

import torch

from fleetlearn.forking import can_fork
from fleetlearn.learning.worker_pool import WorkerPool

# A run that reads and writes less than this takes under a second, and gains nothing from more processes.
_MIN_PARALLEL_WORK_BYTES = 100_000_000


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """As a context, it configures PyTorch for this process, and on exit stops the processes that it started."""

    def __init__(self, max_count: int, min_work_bytes: float = _MIN_PARALLEL_WORK_BYTES) -> None:
        self.max_count, self._min_work_bytes = max_count, min_work_bytes
        self.cleanup = ExitStack()

    def __enter__(self) -> Workers:
        self.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        self.cleanup.callback(torch.set_flush_denormal, False)
        torch.set_num_threads(1)
        # Adam's moments for idle units decay into denormal numbers, which many CPUs handle very slowly.
        torch.set_flush_denormal(True)
        keep_freed_memory()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.cleanup.close()

    def create_pool(self, context: object, max_count: int, work_bytes: float) -> WorkerPool:
        """Return a pool that is yet to be started, of at most `max_count` workers."""
        count = min(self.max_count, max_count) if work_bytes >= self._min_work_bytes else 1
        pool = WorkerPool(context, count if count > 1 and can_fork() else 1)
        self.cleanup.callback(pool.close)
        return pool


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations. By default it unmaps them, and each step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
        mallopt(top_pad, 64 << 20)
