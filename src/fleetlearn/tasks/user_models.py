"""Preparing a user's module without changing it, and without a forward pass that could change its state."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from fleetlearn.errors import InputError
from fleetlearn.learning.global_generators import preserve_generators
from fleetlearn.learning.modules.model_functions import FUNCTIONS_ATTRIBUTE
from fleetlearn.learning.modules.module_copy import copy_module
from fleetlearn.learning.pytree import call_model


def copy_user_model(model: nn.Module, is_float32: bool = True, functions: dict[str, Any] | None = None) -> nn.Module:
    """Return a copy on the CPU in training mode. `is_float32` converts its parameters and buffers to that type.

    `functions` are copied with it and stored in it, for `ModelFunction`.
    """
    _check_no_aliases(model)
    registered_ids = set(map(id, [*model.parameters(), *model.buffers()]))

    def copy_data(tensor: Tensor) -> Tensor:
        is_converted = is_float32 and tensor.is_floating_point() and id(tensor) in registered_ids
        return tensor.detach().to("cpu", torch.float32 if is_converted else tensor.dtype, copy=True)

    holder = nn.Sequential(model)
    vars(holder)[FUNCTIONS_ATTRIBUTE] = functions
    (module,) = (copied := copy_module(holder, copy_data)).children()
    if functions:
        vars(module)[FUNCTIONS_ATTRIBUTE] = vars(copied)[FUNCTIONS_ATTRIBUTE]
    module.train()  # An override may unmerge an adapter or freeze layers, which must happen once for all nodes.
    return module


@torch.no_grad()
def initialise_lazy_layers(model: nn.Module, inputs: Sequence[Any]) -> None:
    """Initialise each lazy layer from the inputs that it receives in a disposable copy of `model`."""
    layers: dict[str, Any] = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, LazyModuleMixin) and hasattr(layer, "_initialize_hook")
    }
    if not layers:
        return
    probe, calls = copy_module(model), dict[str, tuple[Any, Any]]()
    for name in layers:

        def record_call(_layer: nn.Module, args: Any, kwargs: Any, name: str = name) -> None:
            calls.setdefault(name, (args, kwargs))

        probe.get_submodule(name).register_forward_pre_hook(record_call, with_kwargs=True)
    with preserve_generators():
        probe.eval()
        call_model(probe, inputs)
        with suppress(Exception):  # The trainer reports errors in training mode.
            probe.train()
            call_model(probe, inputs)
    for name, (args, kwargs) in calls.items():
        layers[name]._infer_parameters(layers[name], args, kwargs)
    for name, layer in layers.items():
        if name not in calls and layer.has_uninitialized_params():
            raise InputError(
                f"The model's first forward passes do not call the lazy layer {name}, so its shape is unknown. "
                "Give its input size, or call it once when you build the model."
            )


def copy_for_evaluation(model: nn.Module) -> nn.Module:
    module = copy_module(model)
    module.eval()  # An override may return None.
    return module


def _check_no_aliases(model: nn.Module) -> None:
    """Raise `InputError` for distinct tensors that train in the same memory, since a copy separates them."""
    tensors: dict[str, Tensor] = dict(model.named_parameters())
    for path, layer in model.named_modules():
        for key, value in vars(layer).items():
            if isinstance(value, Tensor) and isinstance(value._base, nn.Parameter):
                tensors[f"{path}.{key}".lstrip(".")] = value
    names_by_storage: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.requires_grad and type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            names_by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(name)
    for address, names in names_by_storage.items():
        for first, second in combinations(names, 2):
            if address and _do_overlap(tensors[first], tensors[second]):
                raise InputError(
                    f"The model's {first} and {second} are distinct tensors in the same memory, which copying the "
                    "model would separate. Use one Parameter for both, and take any view of it in forward."
                )


def _do_overlap(first: Tensor, second: Tensor) -> bool:
    """Both tensors must be in one storage."""
    is_used = torch.zeros(first.untyped_storage().nbytes() // min(first.itemsize, second.itemsize), dtype=torch.bool)
    is_used.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(is_used.as_strided(second.shape, second.stride(), second.storage_offset()).any())
