"""Pickling a user's objects for another interpreter on this host, with the state that plain pickle drops."""

import marshal
import mmap
import pickle
import sys
import warnings
from pathlib import Path
from types import CodeType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fleetlearn.arrays import Array
from fleetlearn.neighbour_modules import Loader


def dump_by_value(value: object, file: IO[bytes]) -> None:
    """Code from the user's local modules is pickled by value, since they may have changed after their import."""
    registered_names = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in registered_names and _is_local_module(name, module)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that it drops hooks, which are restored here
            _Pickler(file).dump(value)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_local_module(name: str, module: object) -> bool:
    """Return False for installed modules, and for those that `plugins.load` imports again in the other interpreter."""
    attributes = vars(module) if type(module) is ModuleType else {}
    file = str(attributes.get("__file__"))
    return (
        file.endswith(".py")
        and attributes.get("__name__") == name
        and name.partition(".")[0] not in {"fleetlearn", "torch", "numpy", "cloudpickle", *sys.stdlib_module_names}
        and not {"site-packages", "dist-packages"} & set(Path(file).parts)
        and not isinstance(attributes.get("__loader__"), Loader)
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file name that tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            return _reduce_tensor(value)
        # Plain pickle would copy a whole storage for each of its views.
        if isinstance(value, torch.TypedStorage):
            return _wrap_storage, (value._untyped_storage, value.dtype)
        if isinstance(value, torch.UntypedStorage):
            return _create_storage, (torch.empty(0, dtype=torch.uint8).set_(value).clone().numpy(),)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            cls: Any = parametrize.type_before_parametrizations(value)
            tensor_names = list(value.get_submodule("parametrizations")._modules)
            return _create_parametrized_module, (cls, tensor_names), cls.__getstate__(value)
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode == "r" and value.filename:
            order = "C" if value.flags.c_contiguous else "F"
            return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        return super().reducer_override(value)


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.device.type not in ("cpu", "meta"):  # unpickling would initialise the device, which prevents forks
        raise pickle.PicklingError(f"a tensor is on {tensor.device}, and must be moved with .cpu()")
    reduction = tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if tensor.is_leaf else (_create_non_leaf, (tensor.data,))
    if not isinstance(reduction, tuple) or len(reduction) != 2:
        raise pickle.PicklingError(f"{type(tensor).__name__} has an unsupported __reduce_ex__")
    hooks = [list((hooks or {}).values()) for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)]
    # As state, a hook may refer to its own tensor.
    return *reduction, (type(tensor), vars(tensor), tensor.requires_grad, *hooks), None, None, _restore_tensor


def _restore_tensor(tensor: Tensor, state: tuple[Any, ...]) -> None:
    cls, attributes, requires_grad, gradient_hooks, post_accumulate_hooks = state
    if type(tensor) is not cls:  # subclasses of nn.Parameter are rebuilt as nn.Parameter
        tensor.__class__ = cls
    vars(tensor).update(attributes)
    if gradient_hooks or post_accumulate_hooks:
        tensor.requires_grad_()  # it may have been frozen after the hooks were registered
        for hook in gradient_hooks:
            tensor.register_hook(hook)
        for hook in post_accumulate_hooks:
            tensor.register_post_accumulate_grad_hook(hook)
        tensor.requires_grad_(requires_grad)


def _create_non_leaf(data: Tensor) -> Tensor:
    """The original graph is not kept. Modules such as `nn.utils.weight_norm`'s rebuild it in each forward pass."""
    return data.requires_grad_().clone()


def _wrap_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _create_storage(content: Array) -> torch.UntypedStorage:
    return torch.tensor(content).untyped_storage()  # a copy, which has PyTorch's alignment


def _create_parametrized_module(cls: type[nn.Module], tensor_names: list[str]) -> nn.Module:
    module = cls.__new__(cls)
    parametrize._inject_new_class(module)
    for name in tensor_names:
        parametrize._inject_property(module, name)
    return module
