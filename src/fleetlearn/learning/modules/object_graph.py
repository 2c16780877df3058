"""The Python objects that make up a module: its attributes, its tensors' hooks, and what its functions close over."""

import gc
import logging
import math
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any
from weakref import ref

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str, bytes)
SHARED_TYPES = (type, Enum, ModuleType, BuiltinFunctionType, CodeType, ref, property, logging.Logger, Dataset)
# A closure's variable that reaches more objects than this is taken to be data, which all copies share.
_MAX_CLOSURE_OBJECTS = 2000


class ObjectGraph:
    """`objects` maps the id of each object that a copy of `root` needs its own version of to that object."""

    def __init__(self, root: object) -> None:
        self.objects = _collect_objects(root, (), math.inf)
        self.attribute_ids = set(self.objects)
        """The objects that are reachable without passing through a function."""
        self._data_ids: set[int] = set()
        self.add_variables(_list_variables(self.objects.values()))

    def is_shared(self, value: Any) -> bool:
        """Return True for classes, Python modules, data sets and the like, which copies of the root have in common."""
        if isinstance(value, ref):
            return id(value()) not in self.objects
        return isinstance(value, SHARED_TYPES) or id(value) in self._data_ids

    def add_variables(self, values: Iterable[Any]) -> None:
        """Add `values`, and what the functions among them close over or take as default arguments."""
        pending = list(values)
        while pending:
            value = pending.pop()
            reached = collect_variable(value, self.objects)
            if len(reached) <= _MAX_CLOSURE_OBJECTS:
                self.objects |= reached
                pending += _list_variables(reached.values())
            elif any(self._is_member(child) for each in reached.values() for child in get_children(each)):
                self.objects[id(value)] = value  # It holds both data and a part of the root.
                pending += get_children(value)
            else:
                self._data_ids.add(id(value))

    def _is_member(self, value: Any) -> bool:
        return id(value) in self.attribute_ids and isinstance(value, nn.Module | Tensor)


def collect_variable(value: Any, known: Container[int]) -> dict[int, Any]:
    """Return, by id, the nearest objects outside `known` that `value` reaches, up to `_MAX_CLOSURE_OBJECTS + 1`."""
    return _collect_objects(value, known, _MAX_CLOSURE_OBJECTS + 1)


def is_from_pytorch(definition: type | FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] in ("torch", "builtins")


@lru_cache(256)
def get_methods(cls: type) -> dict[str, FunctionType]:
    """Return the methods of `cls`, other than `__init__`, that PyTorch does not define."""
    attributes = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {
        name: value
        for name, value in attributes.items()
        if isinstance(value, FunctionType) and name != "__init__" and not is_from_pytorch(value)
    }


def get_children(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [*get_gradient_hooks(value), *get_accumulation_hooks(value), *vars(value).values()]
    if isinstance(value, FunctionType | np.ndarray):
        return []
    getattr(value, "__dict__", None)  # Materialising it makes the referents independent of earlier accesses.
    return gc.get_referents(value)


def get_gradient_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def get_accumulation_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def get_cell_contents(cell: CellType) -> list[Any]:
    """Return a list with the cell's value, which is empty for an unassigned variable."""
    with suppress(ValueError):
        return [cell.cell_contents]
    return []


def get_closure_values(function: FunctionType) -> list[Any]:
    return [value for cell in function.__closure__ or () for value in get_cell_contents(cell)]


def get_default_values(function: FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def get_global_values(function: FunctionType) -> dict[str, Any]:
    """Return the global variables that `function` names, directly or through functions of the same file."""
    values: dict[str, Any] = {}
    pending = [function.__code__]
    while pending:
        for name in _iterate_names(pending.pop()):
            if name in function.__globals__ and name not in values:
                value = values[name] = function.__globals__[name]
                if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
                    pending.append(value.__code__)
    return values


def _list_variables(objects: Iterable[Any]) -> list[Any]:
    functions = [value for value in objects if isinstance(value, FunctionType)]
    return [value for each in functions for value in (*get_closure_values(each), *get_default_values(each))]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _collect_objects(root: Any, known: Container[int], max_count: float) -> dict[int, Any]:
    objects, pending = dict[int, Any](), deque([root])
    while pending and len(objects) < max_count:
        value = pending.popleft()
        if not (id(value) in objects or id(value) in known or isinstance(value, PRIMITIVE_TYPES + SHARED_TYPES)):
            objects[id(value)] = value
            pending += get_children(value)
    return objects
