"""Where models compute."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch.nn.attention import SDPBackend, sdpa_kernel

from fleetlearn.errors import InputError


def chosen_device(setting: str) -> str:
    if setting == "cpu":
        return setting
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # which, unlike CUDA's own, lets a process fork after
    if torch.cuda.is_available():
        return "cuda"
    if setting == "cuda":
        raise InputError('training.device is "cuda", but PyTorch finds no GPU. Install its CUDA build, or use "auto".')
    return "cpu"


@contextmanager
def use_deterministic_kernels() -> Iterator[None]:
    """Make a seed repeat on a GPU. PyTorch warns of any operator that has no deterministic kernel."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn: Any = torch.backends.cudnn
    filling: Any = torch.utils.deterministic
    saved = torch.get_deterministic_debug_mode(), cudnn.benchmark, filling.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(saved[0] or "warn")
    cudnn.benchmark = filling.fill_uninitialized_memory = False
    try:
        # The fused attention kernels have deterministic gradients only where other operators would raise.
        with warnings.catch_warnings(), sdpa_kernel(SDPBackend.MATH):
            # A node's recurrent weights are parts of its row, and cuDNN packs them at each call.
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            yield
    finally:
        torch.set_deterministic_debug_mode(saved[0])
        cudnn.benchmark, filling.fill_uninitialized_memory = saved[1:]
