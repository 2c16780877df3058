"""Vectors at a few bits an entry, rounded at random so that their mean is exact."""

from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.learning.compression import Sparse

GROUP = 256


class Quantised(NamedTuple):
    codes: Tensor
    """Packed into bytes."""
    scales: Tensor
    """The size of a step, for each `GROUP` entries."""
    exact: Tensor
    """The last entries, which are not rounded: a small variance must not become 0."""
    entries: int
    bits: int
    kept: Tensor | None = None
    """After a broadcast in blocks: the entries that arrived."""

    @classmethod
    def of(cls, vector: Tensor, bits: int, random: np.random.Generator, exact: int = 0) -> Quantised:
        if not 2 <= bits <= 8:
            raise ValueError(f"An entry takes from 2 to 8 bits, not {bits}.")
        rounded = len(vector) - exact
        codes, scales = _encode(
            vector[:rounded].contiguous().numpy(force=True), bits, random.random(rounded, np.float32)
        )
        return cls(torch.from_numpy(codes), torch.from_numpy(scales), vector[rounded:].clone(), len(vector), bits)

    def vector(self) -> Tensor | Sparse | None:
        """None if its parts don't fit each other, as a faulty peer's may not."""
        parts = (self.codes, torch.uint8), (self.scales, torch.float32), (self.exact, torch.float32)
        is_typed = all(isinstance(part, Tensor) and part.dtype == kind and part.ndim == 1 for part, kind in parts)
        if not (is_typed and isinstance(self.entries, int) and isinstance(self.bits, int) and 2 <= self.bits <= 8):
            return None
        rounded = self.entries - len(self.exact)
        if rounded < 0 or (len(self.codes), len(self.scales)) != (-(-rounded * self.bits // 8), -(-rounded // GROUP)):
            return None
        values = torch.from_numpy(_decode(self.codes.numpy(), self.scales.numpy(), self.bits, rounded))
        values = values.to(self.exact.device)  # The codec runs on the host, and returns to the vector's device.
        values = torch.cat([values, self.exact]) if len(self.exact) else values
        if self.kept is None:
            return values
        fits = isinstance(self.kept, Tensor) and (self.kept.shape, self.kept.dtype) == (values.shape, torch.bool)
        return Sparse.of(values, self.kept) if fits else None


@njit(cache=True, nogil=True)
def _encode(values: Array, bits: int, chances: Array) -> tuple[Array, Array]:
    half = 2 ** (bits - 1) - 1
    codes, scales = np.zeros(-(-len(values) * bits // 8), np.uint8), np.empty(-(-len(values) // GROUP), np.float32)
    for group in range(len(scales)):
        own = values[group * GROUP : (group + 1) * GROUP]
        step = scales[group] = np.abs(own).max() / half
        for place in range(group * GROUP, group * GROUP + len(own)):
            steps = values[place] / step if 0 < step < np.inf else 0.0
            code = min(2 * half, max(0, int(steps + half + chances[place]))) << (place * bits & 7)
            codes[place * bits >> 3] |= code & 255
            if code > 255:
                codes[(place * bits >> 3) + 1] |= code >> 8
    return codes, scales


@njit(cache=True, nogil=True)
def _decode(codes: Array, scales: Array, bits: int, entries: int) -> Array:
    values, half = np.empty(entries, np.float32), 2 ** (bits - 1) - 1
    for place in range(entries):
        byte = place * bits >> 3
        pair = int(codes[byte]) | int(codes[min(byte + 1, len(codes) - 1)]) << 8
        values[place] = ((pair >> (place * bits & 7) & (2**bits - 1)) - half) * scales[place // GROUP]
    return values
