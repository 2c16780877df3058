"""What a message may hold, and what it costs to send."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fleetlearn.learning.compression import Sparse
from fleetlearn.learning.quantisation import Quantised
from fleetlearn.learning.samples import Samples

HEADER_BYTES = 32
MAX_PLAIN_BYTES = 65_536
_MAX_DEPTH = 32
_PLAIN = json.JSONEncoder(separators=(",", ":"), default=lambda _part: 0)


@dataclass(frozen=True)
class Tariff:
    """The sizes that a scenario charges."""

    model_entries: int
    model_bytes: float
    """For the whole float32 model. Every tensor is scaled by the same factor."""
    sample_bytes: float

    def samples_bytes(self, count: int) -> float:
        return count * (self.sample_bytes + 4)  # each goes with its weight


@dataclass(frozen=True)
class Parcel:
    """A snapshot of a message, taken as sending begins."""

    message: Any
    size_bytes: int
    models: int = 0
    samples: tuple[Samples, ...] = ()
    is_divisible: bool = False
    """Whether the receiver gets the prefix that arrived if a unicast transfer fails."""

    @property
    def sample_count(self) -> int:
        return sum(map(len, self.samples))

    @property
    def content(self) -> str:
        return "model" if self.models else "samples" if self.samples else "values"


def plain(value: Any) -> Any:
    """For `json.dumps`, which knows no arrays."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"Only tensors, arrays and plain values can be logged, not {type(value).__name__}.")


def pack(message: Any, tariff: Tariff) -> Parcel:
    """Copy and size a message of tensors, samples and plain values, nested in lists, tuples and dicts."""
    tensors: list[Tensor | Sparse] = []
    samples: list[Samples] = []
    quantised: list[Quantised] = []

    def snapshot(part: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"A message nests at most {_MAX_DEPTH} deep.")
        match part:
            case None | bool() | int() | float() | str():
                return part
            case np.generic():
                return part.item()
            case Tensor():
                tensors.append(part.detach().clone())
                return tensors[-1]
            case Sparse():
                tensors.append(Sparse.of(part.values.detach(), part.kept.clone()))
                return tensors[-1]
            case Samples():
                samples.append(part.copy())
                return samples[-1]
            case Quantised():
                quantised.append(Quantised(*(snapshot(item, depth + 1) for item in part)))
                return quantised[-1]
            case dict():
                return {key: snapshot(value, depth + 1) for key, value in part.items()}
            case list():
                return [snapshot(item, depth + 1) for item in part]
            case tuple():
                items = [snapshot(item, depth + 1) for item in part]
                return part._make(items) if hasattr(part, "_make") else tuple(items)
        raise TypeError(f"A message holds tensors, samples and plain values, not {type(part).__name__}.")

    copy = snapshot(message, 0)
    plain_bytes = len(_PLAIN.encode(copy))
    if plain_bytes > MAX_PLAIN_BYTES:
        raise ValueError(f"A message holds at most {MAX_PLAIN_BYTES} bytes of plain values. Send a tensor.")
    scale = tariff.model_bytes / (4 * tariff.model_entries)
    size_bytes = (
        HEADER_BYTES
        + plain_bytes
        + scale * sum(tensor.nbytes for tensor in tensors)
        + tariff.samples_bytes(sum(map(len, samples)))
    )
    whole = [tensor.values if isinstance(tensor, Sparse) else tensor for tensor in tensors]
    parts = {id(part) for each in quantised for part in each}
    sizes = [tensor.numel() for tensor in whole if id(tensor) not in parts] + [each.entries for each in quantised]
    models = sizes.count(tariff.model_entries)
    for found in (tensors, quantised):
        found.clear()  # `snapshot` refers to itself, and would keep them until the next collection of cycles
    return Parcel(copy, round(size_bytes), models, tuple(samples))
