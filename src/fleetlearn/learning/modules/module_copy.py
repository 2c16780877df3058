"""Copies of a module that behave like the original.

`copy.deepcopy` drops tensor hooks, rejects non-leaf tensors, and leaves functions bound to the original's layers
through their closures and globals. Here the module is pickled in memory, and its tensors and functions are replaced.
"""

import io
import pickle
import weakref
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from fleetlearn.learning.modules import object_graph
from fleetlearn.learning.modules.bound_code import BoundCode

type TensorFactory = Callable[[Tensor], Tensor]
"""Returns the data of a tensor's copy, which may share the original's memory."""

_PICKLED_TYPES = (dict, list, tuple, set, nn.Module, MethodType, weakref.ref)


def clone_data(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def copy_module(module: nn.Module, create_data: TensorFactory = clone_data) -> nn.Module:
    return ModuleCopier(module).create_copy(create_data)


class ModuleCopier:
    """Analyses `module` once, for any number of copies."""

    def __init__(self, module: nn.Module) -> None:
        self.module, graph = module, object_graph.ObjectGraph(module)
        code = BoundCode(graph)
        namespaces, methods = code.namespaces, code.methods
        functions = [value for value in graph.objects.values() if isinstance(value, FunctionType)]
        self._tensors = [value for value in graph.objects.values() if isinstance(value, Tensor)]
        self._namespace_ids = set(namespaces)
        self._functions = [
            function
            for function in functions
            if function.__closure__
            or object_graph.get_default_values(function)
            or id(function.__globals__) in namespaces
        ]
        pickler = _Pickler(stream := io.BytesIO(), graph)
        variables, hooks = list(map(_get_variables, self._functions)), list(map(_get_hooks, self._tensors))
        pickler.dump((module, variables, hooks, namespaces, methods))
        self._content, self._external = stream.getvalue(), pickler.external

    def create_copy(self, create_data: TensorFactory) -> nn.Module:
        replacements = dict(self._external)
        replacements.update({id(tensor): _copy_tensor(tensor, create_data) for tensor in self._tensors})
        namespaces, cells = dict[int, dict[str, Any]](), dict[int, CellType]()
        for function in self._functions:
            namespace = function.__globals__
            if id(namespace) in self._namespace_ids:
                namespace = namespaces.setdefault(id(namespace), dict(namespace))
            closure = tuple(cells.setdefault(id(cell), CellType()) for cell in function.__closure__ or ())
            replacements[id(function)] = FunctionType(function.__code__, namespace, function.__name__, None, closure)
            vars(replacements[id(function)]).update(vars(function))
        module, variables, hooks, global_values, methods = _Unpickler(self._content, replacements).load()
        for function, values in zip(self._functions, variables, strict=True):
            _set_variables(replacements[id(function)], *values)
        for tensor, values in zip(self._tensors, hooks, strict=True):
            _set_hooks(replacements[id(tensor)], *values)
        for key, namespace in namespaces.items():
            namespace.update(global_values[key])
        for value, overrides in methods:
            object.__setattr__(value, "__class__", type(type(value).__name__, (type(value),), overrides))
        assert isinstance(module, nn.Module)
        return module


class _Pickler(pickle.Pickler):
    """Refers by id to tensors, functions and the objects that copies share."""

    def __init__(self, stream: io.BytesIO, graph: object_graph.ObjectGraph) -> None:
        super().__init__(stream, 5)
        self.external: dict[int, Any] = {}
        self._graph = graph

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, object_graph.PRIMITIVE_TYPES):
            return None
        if self._graph.is_shared(value) or isinstance(value, Tensor | FunctionType) or not _can_pickle(value):
            self.external[id(value)] = value
            return id(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            return MethodType, (value.__func__, value.__self__)
        if isinstance(value, weakref.ref):
            return weakref.ref, (value(),)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            return _create_instance, (type(value),), vars(value)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, replacements: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._replacements = replacements

    def persistent_load(self, key: int) -> Any:
        return self._replacements[key]


def _create_instance(cls: type) -> object:
    return object.__new__(cls)


def _can_pickle(value: Any) -> bool:
    """Locks, open files and the like are shared between copies."""
    if isinstance(value, _PICKLED_TYPES):
        return True
    try:
        return not isinstance(value.__reduce_ex__(5), str)
    except TypeError, RuntimeError:
        return False


def _copy_tensor(tensor: Tensor, create_data: TensorFactory) -> Tensor:
    if nn.parameter.is_lazy(tensor):
        cls: Any = type(tensor)
        lazy_tensor: Tensor = cls(tensor.requires_grad, tensor.device, tensor.dtype)
        return lazy_tensor
    data, requires_grad = create_data(tensor), tensor.requires_grad and tensor.is_leaf
    if type(data) is Tensor:
        return Tensor._make_subclass(type(tensor), data, requires_grad)
    # A subclass with its own kernels, such as a quantised weight, keeps its type.
    return nn.Parameter(data, requires_grad) if isinstance(tensor, nn.Parameter) else data.detach()


def _get_hooks(tensor: Tensor) -> tuple[Any, ...]:
    return vars(tensor), object_graph.get_gradient_hooks(tensor), object_graph.get_accumulation_hooks(tensor)


def _set_hooks(tensor: Tensor, attributes: dict[str, Any], gradient_hooks: list[Any], late_hooks: list[Any]) -> None:
    vars(tensor).update(attributes)
    if tensor.requires_grad:
        for hook in gradient_hooks:
            tensor.register_hook(hook)
        for hook in late_hooks:
            tensor.register_post_accumulate_grad_hook(hook)


def _get_variables(function: FunctionType) -> tuple[Any, ...]:
    contents = list(map(object_graph.get_cell_contents, function.__closure__ or ()))
    return contents, function.__defaults__, function.__kwdefaults__


def _set_variables(function: FunctionType, contents: list[list[Any]], defaults: Any, keyword_defaults: Any) -> None:
    for cell, values in zip(function.__closure__ or (), contents, strict=True):
        for value in values:
            cell.cell_contents = value
    function.__defaults__, function.__kwdefaults__ = defaults, keyword_defaults
