"""A model as one flat float32 vector.

The vector holds, in order: private weights, shared weights, shared statistics and private statistics, so that what is
trained and what is shared are each one slice. Statistics are floating-point buffers that training changes, such as
BatchNorm's. Counters are the other tensors that change, and each node has its own outside the vector. Frozen parameters
and the remaining buffers are constants, which the whole fleet shares.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fleetlearn.errors import InputError
from fleetlearn.learning.modules.module_state import get_named_tensors

# The order of dimensions in memory under which a layer's kernels run fastest and copy nothing.
_FAST_ORDER: dict[type, tuple[int, ...]] = {nn.Linear: (1, 0), nn.Conv2d: (0, 2, 3, 1)}


@dataclass(frozen=True)
class Slot:
    names: tuple[str, ...]
    """Several, where weights are tied."""
    start: int
    shape: tuple[int, ...]
    """That of the tensor, with a last dimension of 2 added if it is complex."""
    order: tuple[int, ...]
    trainable: bool

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def view(self, rows: Tensor, first_entry: int = 0) -> Tensor:
        """Return this tensor in `rows`, a matrix or one vector, whose columns start at `first_entry` of the model."""
        shape, strides = (*rows.shape[:-1], *self.shape), (*rows.stride()[:-1], *self._strides)
        return rows.as_strided(shape, strides, int(rows.storage_offset()) + self.start - first_entry)

    @cached_property
    def _strides(self) -> tuple[int, ...]:
        stored = [self.shape[axis] for axis in self.order]
        return tuple(math.prod(stored[self.order.index(axis) + 1 :]) for axis in range(len(self.shape)))


def view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Schema:
    def __init__(
        self,
        module: nn.Module,
        private: Sequence[str] = (),
        statistics: Collection[str] = (),
        counters: Collection[str] = (),
        is_permuted: bool = True,
    ) -> None:
        """`statistics` and `counters` name tensors. With `is_permuted`, weights are stored in `_FAST_ORDER`."""
        self._initial, self._saved = get_named_tensors(module), module.state_dict(keep_vars=True)
        for pattern in private:
            if not any(fnmatchcase(name, pattern) for name in self._initial):
                raise InputError(f"task.private: {pattern} matches none of {', '.join(self._initial)}.")
        aliases: dict[int, list[str]] = {}
        for name, tensor in self._initial.items():
            aliases.setdefault(id(tensor), []).append(name)
        sections: list[list[list[str]]] = [[], [], [], []]
        self.counters: dict[str, tuple[str, ...]] = {}
        """All the names of each counter, by its first."""
        self.constants: list[tuple[str, ...]] = []
        for names in aliases.values():
            tensor = self._initial[names[0]]
            is_private = any(fnmatchcase(name, pattern) for name in names for pattern in private)
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                sections[1 - is_private].append(names)
            elif any(name in statistics for name in names):
                sections[2 + is_private].append(names)
            elif any(name in counters for name in names):
                self.counters[names[0]] = tuple(names)
            else:
                self.constants.append(tuple(names))

        self.slots: list[Slot] = []
        self.size = 0
        ends = []
        for section_index, section in enumerate(sections):
            for names in section:
                shape = tuple(view_as_real(self._initial[names[0]]).shape)
                owner, _, attribute = names[0].rpartition(".")
                fast_order = _FAST_ORDER.get(type(module.get_submodule(owner)), ())
                is_reordered = is_permuted and attribute == "weight" and len(fast_order) == len(shape)
                order = fast_order if is_reordered else tuple(range(len(shape)))
                self.slots.append(Slot(tuple(names), self.size, shape, order, section_index < 2))
                self.size += math.prod(shape)
            ends.append(self.size)
        self.trainable_slots = [slot for slot in self.slots if slot.trainable]
        self.trainable = slice(0, ends[1])
        self.shared = slice(ends[0], ends[2])
        self.shared_trainable = slice(ends[0], ends[1])
        self.shared_size = ends[2] - ends[0]
        if not self.shared_size:
            raise InputError("task.private leaves nothing to share. Narrow its patterns.")
        self.shared_statistics = ends[2] - ends[1]
        self.has_derived_entries = len(self.get_tensor_names()) < len(self._saved)
        """Whether the `state_dict` has entries other than parameters and buffers, as from `get_extra_state`."""

    def get_tensor_names(self) -> set[str]:
        """Return the keys of the `state_dict` that are parameters or buffers."""
        ids = set(map(id, self._initial.values()))
        return {name for name, value in self._saved.items() if id(value) in ids}

    def initial_vector(self) -> Tensor:
        return self.create_vector(self._initial)

    def create_vector(self, tensors: Mapping[str, Tensor]) -> Tensor:
        vector = torch.empty(self.size)
        for slot in self.slots:
            slot.view(vector).copy_(view_as_real(tensors[slot.names[0]].detach()))
        return vector

    def initial_counters(self) -> dict[str, Tensor]:
        return {name: self._initial[name].detach().clone() for name in self.counters}

    def get_constants(self) -> dict[str, Tensor]:
        """Return the entries of the `state_dict` that are the same on every node. They are not copies."""
        constant_ids = {id(self._initial[names[0]]) for names in self.constants}
        return {name: value for name, value in self._saved.items() if id(value) in constant_ids}

    def state_dict(self, vector: Tensor, counters: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return what the module's `load_state_dict` takes to become this model, with its constants not copied."""
        vector = vector.cpu()
        tensors = {slot.names[0]: slot.view(vector) for slot in self.slots} | dict(counters)
        by_id = {id(self._initial[name]): tensor for name, tensor in tensors.items()}
        return {
            name: _convert_like(by_id[id(value)], value) if id(value) in by_id else value
            for name, value in self._saved.items()
        }


def _convert_like(tensor: Tensor, template: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    is_pair = template.is_complex() and not tensor.is_complex()
    return (torch.view_as_complex(tensor) if is_pair else tensor).to(template.dtype)
