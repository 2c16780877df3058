"""The mutable Python state that a method's code can reach, as variables that can be read and written in place."""

import dis
import random
import sys
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fleetlearn.learning.modules import object_graph
from fleetlearn.neighbour_modules import Loader
from fleetlearn.node import Method

# Other libraries' objects may own a file, a thread or a figure, whose state must not be reverted.
_DATA_CLASSES = (Method, nn.Module, torch.optim.Optimizer, SimpleNamespace, UserDict, UserList)
_DATA_PACKAGES = ("sklearn", "scipy", "torchmetrics")
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}
_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")


@dataclass(frozen=True)
class Variable:
    read: Callable[[], Any]
    """Return a shallow copy of a container as a list, dict or set, or a full copy of any other state."""
    write: Callable[[Any], object]
    is_callers: bool
    """True if it is reached through the caller's own modules, and so may be read after the run."""


class VariableFinder:
    """`variables` has the attributes of `methods`, and the globals, class attributes and closures of their code."""

    def __init__(self, methods: Iterable[Method]) -> None:
        self._pending: list[tuple[Any, bool]] = [(method, False) for method in methods]
        classes = (cls for method, _ in self._pending for cls in type(method).__mro__ if issubclass(cls, Method))
        self._method_packages = {cls.__module__.partition(".")[0] for cls in classes}
        self.variables: dict[object, Variable] = {}
        visited: dict[int, tuple[Any, bool]] = {}
        while self._pending:
            value, is_callers = self._pending.pop()
            if id(value) not in visited or is_callers > visited[id(value)][1]:
                visited[id(value)] = value, is_callers
                self._visit(value, is_callers)
        for key in [key for key in self.variables if isinstance(key, tuple) and key[0] in self.variables]:
            if isinstance(key[1], str):  # a global of a module whose whole namespace is a variable
                del self.variables[key]

    def _is_user_code(self, namespace: Mapping[str, Any]) -> bool:
        package = str(namespace.get("__name__")).partition(".")[0]
        if package == "__main__" or isinstance(namespace.get("__loader__"), Loader):
            return True
        if package in ("fleetlearn", "torch", "numpy") or package in sys.stdlib_module_names or not namespace:
            return False
        return package in self._method_packages or not _is_installed(namespace)

    def _follow(self, values: Iterable[Any], is_callers: bool) -> None:
        self._pending += [(value, is_callers) for value in values if type(value) not in object_graph.PRIMITIVE_TYPES]

    def _add(self, key: object, read: Callable[[], Any], write: Callable[[Any], object], is_callers: bool) -> None:
        self.variables[key] = Variable(read, write, is_callers)

    def _visit(self, value: Any, is_callers: bool) -> None:
        if isinstance(value, FunctionType):
            self._visit_function(value, is_callers)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, ModuleType):
            if self._is_user_code(vars(value)):
                self._follow([vars(value)], _is_callers(vars(value)))
        elif isinstance(value, MethodType):
            self._follow([value.__func__, value.__self__], is_callers)
        elif isinstance(value, staticmethod | classmethod):
            self._follow([value.__func__], is_callers)
        elif isinstance(value, property):
            self._follow([value.fget, value.fset], is_callers)
        elif isinstance(value, partial):
            self._follow([value.func, value.args, value.keywords], is_callers)
        elif isinstance(value, CellType):
            read = partial(object_graph.get_cell_contents, value)
            self._add(id(value), lambda: dict(enumerate(read())), partial(_write_cell, value), is_callers)
            self._follow(read(), is_callers)
        elif hasattr(type(value), "cache_clear") and hasattr(value, "__wrapped__"):
            if self._is_user_code(getattr(value.__wrapped__, "__globals__", {})):
                self._add(id(value), lambda: value.cache_info().misses, lambda _: value.cache_clear(), False)
                self._follow([value.__wrapped__], is_callers)
        else:
            self._visit_contents(value, is_callers)
            self._visit_attributes(value, is_callers)

    def _visit_function(self, function: FunctionType, is_callers: bool) -> None:
        namespace = function.__globals__
        self._follow([getattr(function, "__wrapped__", None)], is_callers)
        if not self._is_user_code(namespace):
            return
        is_callers = _is_callers(namespace)
        defaults = object_graph.get_default_values(function)
        self._follow([vars(function), *defaults, *(function.__closure__ or ())], is_callers)
        for name in _iterate_operands(function.__code__, _GLOBAL_OPERATIONS):
            read = partial(_read_global, namespace, name)
            self._add((id(namespace), name), read, partial(_write_global, namespace, name), is_callers)
            self._follow([namespace.get(name)], is_callers)
        self._follow(map(sys.modules.get, _iterate_operands(function.__code__, ("IMPORT_NAME",))), is_callers)

    def _visit_class(self, cls: type) -> None:
        namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {"__name__": cls.__module__})
        if self._is_user_code(namespace):
            is_callers = _is_callers(namespace)
            self._add(id(cls), partial(_read_class, cls), partial(_write_class, cls), is_callers)
            self._follow([*cls.__bases__, *_read_class(cls).values()], is_callers)

    def _visit_contents(self, value: Any, is_callers: bool) -> None:
        add = partial(self._add, id(value), is_callers=is_callers)
        if isinstance(value, dict):
            add(lambda: dict(value.items()), partial(_write_dict, value))
            self._follow((item for key, item in value.items() if not _is_special(key)), is_callers)
        elif isinstance(value, list | deque | bytearray):
            add(partial(list, value), lambda items: (value.clear(), value.extend(items)))
            self._follow(value, is_callers)
        elif isinstance(value, set):
            add(partial(set, value), partial(_write_set, value))
        elif isinstance(value, tuple):
            self._follow(value, is_callers)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                add(value.copy, partial(np.copyto, value))
        elif isinstance(value, Tensor):
            if not (nn.parameter.is_lazy(value) or value.is_meta or value.is_inference()):
                add(partial(_read_tensor, value), partial(_write_tensor, value))
        elif isinstance(value, np.random.Generator):
            self._follow([value.bit_generator], is_callers)
        elif isinstance(value, np.random.BitGenerator):
            add(lambda: (value.state,), lambda state: setattr(value, "state", state[0]))
        elif isinstance(value, np.random.RandomState | torch.Generator):
            add(lambda: (value.get_state(),), lambda state: value.set_state(state[0]))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            add(value.getstate, value.setstate)

    def _visit_attributes(self, value: Any, is_callers: bool) -> None:
        cls = type(value)
        is_data = isinstance(value, _DATA_CLASSES) or cls.__module__.partition(".")[0] in _DATA_PACKAGES
        namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        if isinstance(value, object_graph.SHARED_TYPES) or not (is_data or self._is_user_code(namespace)):
            return
        self._follow([cls, getattr(value, "__dict__", None)], is_callers)
        slots = [slot for base in cls.__mro__ if "__slots__" in vars(base) for slot in vars(base).values()]
        slots = [slot for slot in slots if isinstance(slot, MemberDescriptorType) and hasattr(value, slot.__name__)]
        for slot in slots:
            read = partial(lambda slot: {0: slot.__get__(value)}, slot)
            write = partial(lambda slot, state: slot.__set__(value, state[0]), slot)
            self._add((id(value), slot), read, write, is_callers)
            self._follow(read().values(), is_callers)


def _iterate_operands(code: CodeType, operations: tuple[str, ...]) -> Iterator[str]:
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_operands(constant, operations)


def _is_installed(namespace: Mapping[str, Any]) -> bool:
    return bool(_INSTALL_DIRECTORIES & set(Path(str(namespace.get("__file__"))).parts))


def _is_callers(namespace: Mapping[str, Any]) -> bool:
    return not (isinstance(namespace.get("__loader__"), Loader) or _is_installed(namespace))


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _read_global(namespace: dict[str, Any], name: str) -> dict[str, Any]:
    return {name: namespace[name]} if name in namespace else {}


def _write_global(namespace: dict[str, Any], name: str, state: dict[str, Any]) -> None:
    namespace.update(state) if state else namespace.pop(name, None)


def _write_cell(cell: CellType, state: dict[int, Any]) -> None:
    if state:
        cell.cell_contents = state[0]
    else:
        del cell.cell_contents


def _write_set(target: set[Any], state: set[Any]) -> None:
    target.clear()
    target.update(state)


def _write_dict(target: dict[Any, Any], state: dict[Any, Any]) -> None:
    for key in target.keys() - state.keys():
        del target[key]
    if list(target) != list(state)[: len(target)]:  # only to restore the order, since it may be a module's namespace
        target.clear()
    for key, value in state.items():  # Counter.update would add
        target[key] = value


def _read_class(cls: type) -> dict[str, Any]:
    """Omit Python's own attributes. The function that evaluates annotations closes over the class's namespace."""
    return {
        name: value
        for name, value in vars(cls).items()
        if not _is_special(name) or (type(value) is FunctionType and not name.startswith("__annotate"))
    }


def _write_class(cls: type, state: dict[str, Any]) -> None:
    current = _read_class(cls)
    for name in current.keys() - state.keys():
        delattr(cls, name)
    for name, value in state.items():
        if name not in current or current[name] is not value:
            setattr(cls, name, value)


def _read_tensor(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    gradient = tensor.grad if tensor.is_leaf else None
    return tensor.detach().clone(), None if gradient is None else gradient.clone()


def _write_tensor(tensor: Tensor, state: tuple[Tensor, Tensor | None]) -> None:
    values, gradient = state
    is_same_layout = (tensor.shape, tensor.dtype, tensor.device) == (values.shape, values.dtype, values.device)
    if is_same_layout and not tensor.is_sparse and tensor.is_contiguous():
        tensor.data.copy_(values)  # in place, since it may have views
    else:
        tensor.data = values
    if tensor.is_leaf:
        tensor.grad = gradient
