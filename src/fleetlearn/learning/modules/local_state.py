"""What one node's module holds outside the fleet's tensors, as named values that a checkpoint can store.

A name is the path from the module to the value: through attributes, containers, hooks and closure variables.
"""

import copy
import logging
import random
from collections import deque
from collections.abc import Container, Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fleetlearn.learning.modules import object_graph
from fleetlearn.learning.modules.module_state import are_tensors_equal, get_locations, get_named_tensors

_SKIPPED_ATTRIBUTES = frozenset({"_parameters", "_buffers", "_modules", "_flat_weights", "_flat_weight_refs"})
_SCALAR_TYPES = (type(None), int, float, str, np.generic)
_GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_BUFFER_NAMES = "_buffers"
_MAX_DEPTH = 8

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    owner: Any
    key: Any
    value: Any


class StateIndex:
    """The storable values that `module` reaches. An object with several paths is listed under its shortest."""

    def __init__(self, module: nn.Module) -> None:
        tensors = get_named_tensors(module)
        self._tensor_ids = set(map(id, tensors.values()))
        self._owners: dict[str, Any] = {**dict(module.named_modules()), **tensors}
        self._entries = {name: _Entry(table, key, table[key]) for name, (table, key) in get_locations(module).items()}
        for path, layer in module.named_modules():
            self._entries[_join_name(path, _BUFFER_NAMES)] = _Entry(layer, _BUFFER_NAMES, list(layer._buffers))
        visited_ids = set(map(id, self._owners.values()))
        pending = deque((name, owner, 0) for name, owner in self._owners.items())
        while pending:
            path, owner, depth = pending.popleft()
            for label, key, value in _list_children(owner):
                if id(value) in visited_ids or isinstance(value, object_graph.SHARED_TYPES):
                    continue
                name = _join_name(path, label)
                if not isinstance(value, (*_SCALAR_TYPES, tuple)):
                    visited_ids.add(id(value))
                if isinstance(value, _GENERATOR_TYPES) or self._is_storable(value):
                    self._entries[name] = _Entry(owner, key, value)
                elif depth < _MAX_DEPTH:
                    self._owners[name] = value
                    pending.append((name, value, depth + 1))

    def get_changes(self, initial: StateIndex, excluded: Container[str]) -> dict[str, Any]:
        """Return copies, on the CPU, of the values that differ from `initial`'s and are not named in `excluded`."""
        return {
            name: _copy_value(_get_contents(entry.value))
            for name, entry in self._entries.items()
            if name not in excluded
            and not (name in initial._entries and _are_equal(entry.value, initial._entries[name].value))
        }

    def apply_changes(self, changes: Mapping[str, Any]) -> None:
        """Apply the result of `get_changes` to a module in its initial state."""
        for name in sorted(changes, key=lambda name: not name.endswith(_BUFFER_NAMES)):
            value, (path, _, key) = changes[name], name.rpartition(".")
            if key == _BUFFER_NAMES:
                buffers = self._owners[path]._buffers
                buffers.update({buffer_name: buffers.get(buffer_name) for buffer_name in value})
            elif entry := self._entries.get(name):
                if not _set_contents(entry.value, value):
                    _set_child(entry.owner, entry.key, value)
            elif path in self._owners and not isinstance(self._owners[path], list | tuple | deque):
                _set_child(self._owners[path], key, value)
            else:
                log.warning("The model's %s is not restored: the initial model has no object at %s.", name, path)

    def _is_storable(self, value: Any, depth: int = 0) -> bool:
        if isinstance(value, list | tuple | dict | set | deque):
            items = [*value, *value.values()] if isinstance(value, dict) else value
            return depth < _MAX_DEPTH and all(self._is_storable(item, depth + 1) for item in items)
        if isinstance(value, Tensor):
            return value.layout == torch.strided and id(value) not in self._tensor_ids
        return value.dtype.kind in "biufc" if isinstance(value, np.ndarray) else isinstance(value, _SCALAR_TYPES)


def _join_name(path: str, label: object) -> str:
    return f"{path}.{label}" if path else str(label)


def _list_children(value: Any) -> list[tuple[object, Any, Any]]:
    """Return each child's label, key and value. Hooks' keys differ between processes, so their labels are indices."""
    if isinstance(value, dict):
        return [(key if isinstance(key, str) else n, key, child) for n, (key, child) in enumerate(value.items())]
    if isinstance(value, list | tuple | deque):
        return [(index, index, child) for index, child in enumerate(value)]
    children = dict(getattr(value, "__dict__", {}))
    match value:
        case nn.Module():
            children = {
                key: child
                for key, child in children.items()
                if key not in _SKIPPED_ATTRIBUTES and not ("_hooks" in key and key.startswith("_") and _is_flags(child))
            }
        case Tensor():
            children |= {"requires_grad": value.requires_grad} if isinstance(value, nn.Parameter) else {}
            hooks = [*object_graph.get_gradient_hooks(value), *object_graph.get_accumulation_hooks(value)]
            children |= {"hooks": hooks} if hooks else {}
        case FunctionType():
            children |= dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            children |= {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        case CellType():
            children = dict(zip(["cell_contents"], object_graph.get_cell_contents(value), strict=False))
        case MethodType():
            children = {"__self__": value.__self__, "__func__": value.__func__}
        case partial():
            children |= {"func": value.func, "args": value.args, "keywords": value.keywords}
    return [(key, key, child) for key, child in children.items()]


def _is_flags(table: Any) -> bool:
    """Return True for a module's hook table that holds no hooks."""
    return isinstance(table, dict) and not any(map(callable, table.values()))


def _get_contents(value: Any) -> Any:
    match value:
        case torch.Generator():
            return value.get_state()
        case random.Random():
            return value.getstate()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return value.get_state(legacy=False)
    return value


def _set_contents(target: Any, value: Any) -> bool:
    """Update `target` in place, since other objects may refer to it. Return False if its type does not allow that."""
    match target, value:
        case torch.Generator(), Tensor():
            target.set_state(value.cpu())
        case random.Random(), tuple():
            target.setstate(value)
        case np.random.Generator(), dict():
            target.bit_generator.state = value
        case np.random.RandomState(), dict():
            target.set_state(value)
        case Tensor(), Tensor() if target.layout == value.layout == torch.strided:
            target.data = value
        case list() | deque(), list():
            target.clear()
            target.extend(value)
        case (dict(), dict()) | (set(), set()):
            target.clear()
            target.update(value)
        case tuple(), tuple() if len(target) == len(value):
            return all([_are_equal(*pair) or _set_contents(*pair) for pair in zip(target, value, strict=True)])  # noqa: C419
        case _:
            return False
    return True


def _set_child(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, dict | list | deque):
        owner[key] = value
    elif isinstance(owner, nn.Module):
        setattr(owner, key, value)
    elif not isinstance(owner, tuple):
        object.__setattr__(owner, key, value)


def _copy_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_value(item) for key, item in value.items()}
    if isinstance(value, list | deque | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_copy_value, value))
    if isinstance(value, Tensor):
        return value.detach().cpu().clone()
    return copy.copy(value)


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    first, second = _get_contents(first), _get_contents(second)
    if isinstance(first, Tensor):
        return (first.layout == torch.strided and first.is_set_to(second)) or are_tensors_equal(first, second)
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    if isinstance(first, dict):
        first, second = list(first.items()), list(second.items())
    if isinstance(first, list | tuple | deque):
        return len(first) == len(second) and all(map(_are_equal, first, second, strict=True))
    return bool(first == second or (first != first and second != second))
