"""Dropout masks for a stack of nodes."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

_LEVEL_COUNT = 2**16


class MaskSource(Protocol):
    is_order_free: bool
    """Whether a mask may be drawn in the memory order of its input, instead of in logical order."""

    def draw_mask(self, shape: Sequence[int], keep_probability: float, scale: float) -> Tensor:
        """Return `nodes x shape` with entries that are `scale` with `keep_probability`, and otherwise 0."""


class SeededMasks:
    """Each node's masks follow from its seed. An entry takes 16 bits, which is several times as fast as PyTorch."""

    def __init__(self, seeds: Sequence[int], is_order_free: bool = True) -> None:
        self._seeds, self.is_order_free = seeds, is_order_free

    @cached_property
    def _generators(self) -> list[np.random.SFC64]:
        return list(map(np.random.SFC64, self._seeds))

    def draw_mask(self, shape: Sequence[int], keep_probability: float, scale: float) -> Tensor:
        entry_count, threshold = math.prod(shape), round(keep_probability * _LEVEL_COUNT)
        is_kept = np.empty((len(self._seeds), entry_count), bool)
        for row, generator in zip(is_kept, self._generators, strict=True):
            np.less(generator.random_raw(math.ceil(entry_count / 4)).view(np.uint16)[:entry_count], threshold, out=row)
        mask = np.multiply(is_kept.view(np.uint8), np.float32(scale), dtype=np.float32)
        return torch.from_numpy(mask).view(len(mask), *shape)


class DeviceMasks:
    """Masks from the device's generator, which a CUDA graph can capture."""

    is_order_free = True

    def __init__(self, node_count: int, device: str) -> None:
        self._node_count, self._device = node_count, device

    def draw_mask(self, shape: Sequence[int], keep_probability: float, scale: float) -> Tensor:
        return torch.empty(self._node_count, *shape, device=self._device).bernoulli_(keep_probability).mul_(scale)
