"""Forked child processes, which start with everything that their parent has loaded."""

import ctypes
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from fleetlearn.accelerators import has_autograd_threads, is_cuda_initialised
from fleetlearn.file_offsets import list_read_only_files, reopen_files

_PR_SET_PDEATHSIG = 1


def can_fork() -> bool:
    """Return True if a child that is forked now can train."""
    return find_fork_blocker() is None


def find_fork_blocker() -> str | None:
    """Return the reason why this process cannot fork a child that trains, or None if it can."""
    if sys.platform != "linux":
        return "the platform is not Linux"
    if multiprocessing.current_process().daemon:
        return "it is a daemonic process"
    if has_autograd_threads():
        return "a backward pass has started autograd's device threads"
    if is_cuda_initialised():
        return "CUDA is initialised"
    return None


def start_forked_process(work: Callable[[], None], daemon: bool | None = None) -> BaseProcess:
    """Run `work` in a child that ignores SIGINT, prints to standard error and is killed when the calling thread exits.

    The child has private offsets in the read-only regular files that it inherits.
    """
    parent_pid, read_only_files = os.getpid(), list_read_only_files()

    def run_child() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        exit_with_parent(parent_pid)
        reopen_files(read_only_files)
        # Another thread may have held the locks of the inherited streams.
        sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        work()

    process = multiprocessing.get_context("fork").Process(target=run_child, daemon=daemon)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking with threads
        process.start()
    return process


def exit_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent exits. An orphan would keep the output directory's lock."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)
