"""A method's message as a letter's value and tensors, and back from those of a peer that may send anything."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.learning.compression import Sparse
from fleetlearn.learning.quantisation import Quantised
from fleetlearn.learning.samples import Samples
from fleetlearn.protocol.decoder import Arrival
from fleetlearn.protocol.encoding import Forms, flatten, rebuild
from fleetlearn.protocol.frames import DTYPES, Layout, Refused


class Shelf(Protocol):
    """Each node numbers its samples for itself, so what travels is their content."""

    def contents(self, ids: Array) -> tuple[Tensor, ...]: ...

    def take_in(self, *contents: Tensor) -> Array:
        """The samples' numbers here. It raises `ValueError` unless they suit the task."""


class Written(NamedTuple):
    value: Any
    layouts: list[Layout]
    buffers: list[Array]


class Letters:
    def __init__(self, shelf: Shelf, named: Mapping[str, type], max_bytes: int) -> None:
        self._shelf, self._named, self._max_bytes = shelf, {**named, "Quantised": Quantised}, max_bytes

    def write(self, message: Any) -> Written:
        """The buffers share the message's memory."""
        tensors: dict[str, Tensor] = {}
        value = flatten(message, tensors, forms=self._forms([]), copy=False)
        layouts = [Layout(dtype=str(t.dtype).removeprefix("torch."), shape=list(t.shape)) for t in tensors.values()]
        return Written(value, layouts, list(map(_bytes_of, tensors.values())))

    def read(self, arrival: Arrival) -> tuple[Any, tuple[Samples, ...]]:
        """The message, and the samples in it, which are now on the shelf."""
        samples: list[Samples] = []
        try:
            parts = zip(arrival.letter.tensors, arrival.buffers, strict=True)
            tensors = _EachOnce({str(place): _tensor(*part) for place, part in enumerate(parts)})
            _check_kinds(arrival.letter.value)
            return rebuild(arrival.letter.value, tensors, self._named, self._forms(samples)), tuple(samples)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise Refused("malformed", f"a message cannot be read: {str(error)[:200]}") from None

    def _forms(self, found: list[Samples]) -> Forms:
        room_bytes = self._max_bytes

        def sparse(size: int, values: Tensor, places: Tensor) -> Sparse:
            nonlocal room_bytes
            room_bytes -= size * values.element_size()
            if size < 0 or room_bytes < 0:
                raise Refused("oversized", "a message's sparse vectors exceed network.max_message_mb")
            return _joined(size, values, places)

        def samples(weights: Tensor, *contents: Tensor) -> Samples:
            if weights.shape != (len(contents[0]),) or not (weights.isfinite() & (weights >= 0)).all():
                raise ValueError("each sample needs a finite weight")
            found.append(Samples(self._shelf.take_in(*contents), weights.double().numpy()))
            return found[-1]

        return {
            Sparse: (_parted, sparse),
            Samples: (lambda some: (torch.tensor(some.weights), *self._shelf.contents(some.ids)), samples),
        }


class _EachOnce(dict[str, Tensor]):
    """Or a small letter could stand for a vast message."""

    def __getitem__(self, name: str) -> Tensor:
        return self.pop(name)


def _check_kinds(flat: Any) -> None:
    """The forms that `rebuild` takes on trust are for a node's own files."""
    if isinstance(flat, dict) or (isinstance(flat, list) and flat[0] in ("sparse", "samples")):
        raise ValueError("it holds a kind of value that is never sent")
    for part in flat if isinstance(flat, list) else ():
        _check_kinds(part)


def _bytes_of(tensor: Tensor) -> Array:
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def _tensor(layout: Layout, buffer: Array) -> Tensor:
    dtype = DTYPES[layout.dtype]
    if not len(buffer):
        return torch.empty(layout.shape, dtype=dtype)
    raw = torch.from_numpy(buffer)
    return (raw != 0 if dtype == torch.bool else raw.view(dtype)).reshape(layout.shape)


def _parted(sparse: Sparse) -> tuple[int, Tensor, Tensor]:
    kept = sparse.kept.numpy()
    is_few = 32 * np.count_nonzero(kept) < len(kept)
    places = np.flatnonzero(kept).astype(np.int32) if is_few else np.packbits(kept)
    return len(kept), sparse.values[sparse.kept], torch.from_numpy(places)


def _joined(size: int, values: Tensor, places: Tensor) -> Sparse:
    if places.dtype == torch.uint8:
        kept = np.unpackbits(places.numpy(), count=size).view(bool)
    else:
        kept = np.zeros(size, bool)
        kept[places.numpy()] = True
    if values.shape != (int(np.count_nonzero(kept)),):
        raise ValueError("a sparse vector needs a value for each place")
    return Sparse(values.new_zeros(size).masked_scatter_(torch.from_numpy(kept), values), torch.from_numpy(kept))


def usual_limit_bytes(model_entries: int) -> int:
    """Room for a model beside a change to it, and for a coreset of large images."""
    return 64_000_000 + 2 * 4 * model_entries
