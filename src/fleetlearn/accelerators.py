"""Queries about accelerators and their runtimes. None of them initialises a device."""

import ctypes
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL and ROCm
_CUDA_SUCCESS = 0
_POLL_INTERVAL_S, _MAX_POLL_COUNT = 0.01, 20

_known_thread_ids: set[int] = set()


def has_accelerator() -> bool:
    """Return True if a backward pass, even on CPU tensors, may start autograd's device threads on this Linux host."""
    if hasattr(torch, torch._C._get_privateuse1_backend_name()):
        return True
    if (accelerator := torch.accelerator.current_accelerator()) is None:  # the one that PyTorch was compiled for
        return False
    # torch.cuda.device_count() initialises the driver where NVML cannot count, as with MIG.
    return accelerator.type != "cuda" or any(Path(file).exists() for file in _GPU_DEVICE_FILES)


def is_cuda_initialised() -> bool:
    """Return True also if only the driver is initialised, as by `torch.cuda.is_available()` without the NVML check."""
    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    # Before cuInit, this returns CUDA_ERROR_NOT_INITIALIZED.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS)


def has_autograd_threads() -> bool:
    """Return True if autograd's device threads run in this process. PyTorch names them `pt_autograd_<device>`."""
    if has_accelerator():
        _wait_for_new_threads()
    return any(name.startswith(b"pt_autograd") for name, _ in _read_threads().values())


def _wait_for_new_threads() -> None:
    """A device thread must acquire the GIL before it sets its name, which can be after `backward` has returned."""
    new_thread_ids = _read_threads().keys() - _known_thread_ids - {thread.native_id for thread in threading.enumerate()}
    for _ in range(_MAX_POLL_COUNT if new_thread_ids else 0):
        time.sleep(_POLL_INTERVAL_S)
        if not any(state == b"R" for thread_id, (_, state) in _read_threads().items() if thread_id in new_thread_ids):
            break
    _known_thread_ids.update(new_thread_ids)


def _read_threads() -> dict[int, tuple[bytes, bytes]]:
    """Return each thread's name and scheduler state, by thread id."""
    threads = {}
    for directory in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # the thread has exited
            name, _, fields = (directory / "stat").read_bytes().partition(b"(")[2].rpartition(b") ")
            threads[int(directory.name)] = name, fields[:1]
    return threads
