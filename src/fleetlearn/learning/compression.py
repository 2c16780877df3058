"""Top-k sparsification, and what its result takes to send."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fleetlearn.arrays import Array


@dataclass(frozen=True)
class Sparse:
    """Some entries of a vector. Their places travel as a bitmap or a list, whichever is smaller."""

    values: Tensor
    """The whole vector, with zeros where an entry is missing."""
    kept: Tensor

    @classmethod
    def of(cls, vector: Tensor, kept: Tensor) -> Sparse:
        return cls(vector * kept.to(vector.device), kept)

    @property
    def nbytes(self) -> int:
        count = np.count_nonzero(self.kept.numpy()) if self.kept.is_cpu else int(self.kept.count_nonzero())
        return int(sparse_bytes(np.asarray(count), self.kept.numel(), self.values.element_size()))


def sparse_bytes(count: Array, size: int, value_bytes: int = 4) -> Array:
    return np.asarray(value_bytes * count + np.minimum(-(-size // 8), 4 * count))


def top_k(vector: Tensor, keep_fraction: float, statistics: int = 0) -> Tensor | Sparse:
    """The largest entries by magnitude, or the whole vector where that is no larger.

    The last `statistics` entries are always kept: a small variance is not an unimportant one.
    """
    size = len(vector)
    count = int(_kept_count(np.asarray(keep_fraction), size, statistics))
    if sparse_bytes(np.asarray(count), size) >= 4 * size:
        return vector
    magnitudes: Any = vector.abs().nan_to_num_(nan=math.inf)
    magnitudes[size - statistics :] = math.inf
    # NumPy selects and compares several times as fast as PyTorch does on a CPU.
    library: Any = np if vector.is_cpu else torch
    magnitudes = library.asarray(magnitudes)
    ordered = np.partition(magnitudes, size - count) if vector.is_cpu else magnitudes.sort().values
    kept = magnitudes >= ordered[size - count]
    if surplus := int(library.count_nonzero(kept)) - count:
        kept[library.where(magnitudes == ordered[size - count])[0][:surplus]] = False
    return Sparse.of(vector, torch.as_tensor(kept))


def top_k_share(keep_fractions: Array, size: int, statistics: int = 0) -> Array:
    """The size of `top_k`'s result as a share of the whole vector's; 0 for a fraction of 0, which is not sent."""
    shares = np.minimum(1, sparse_bytes(_kept_count(keep_fractions, size, statistics), size) / (4 * size))
    return np.where(keep_fractions > 0, shares, 0)


def _kept_count(keep_fractions: Array, size: int, statistics: int) -> Array:
    return np.asarray(np.maximum(1, statistics + np.round(keep_fractions * (size - statistics))))
