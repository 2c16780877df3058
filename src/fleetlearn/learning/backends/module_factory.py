"""Copies of the model that share one set of constants."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fleetlearn.errors import InputError
from fleetlearn.learning.backends.early_pooling import enable_early_pooling
from fleetlearn.learning.modules.module_copy import ModuleCopier, copy_module
from fleetlearn.learning.modules.module_state import are_tensors_equal, get_named_tensors
from fleetlearn.learning.modules.traits import ModuleTraits
from fleetlearn.learning.schema import Schema

# Larger frozen parameters and tensor attributes are never duplicated.
_MAX_DUPLICATED_BYTES = 1_000_000
_SAMPLED_ENTRY_COUNT = 256


@dataclass(frozen=True)
class _Constant:
    name: str
    data: Tensor
    """What the modules use."""
    backup: Tensor
    """A copy of `data`, or of a sample of its entries if it is a large parameter."""
    is_sampled: bool
    version: int


class ModuleFactory:
    def __init__(self, template: nn.Module, schema: Schema, traits: ModuleTraits, device: str) -> None:
        self._copier, self._traits, self._device = ModuleCopier(template), traits, device
        tensors = get_named_tensors(template)
        self.variable_names = {name for slot in schema.slots for name in slot.names}.union(*schema.counters.values())
        """The tensors whose data a backend replaces with a node's."""
        self._constants = [self._create_constant(names[0], tensors[names[0]]) for names in schema.constants]
        self._shared = {id(tensors[each.name]): each.data for each in self._constants}
        self._shared |= {id(tensors[name]): tensors[name].detach().to(device) for name in self.variable_names}

    def create_module(self, is_optimised: bool) -> nn.Module:
        """Return a module in training mode. With `is_optimised`, it pools before a ReLU."""
        module = self._copier.create_copy(self._get_data)
        module.train()
        if is_optimised:
            enable_early_pooling(module)
        return module

    def copy_module(self, module: nn.Module) -> nn.Module:
        """Return a copy of one of this factory's modules, with its own attributes."""
        tensors = get_named_tensors(module)
        shared_ids = {id(tensors[name]) for name in self.variable_names}
        shared_ids |= {id(tensors[each.name]) for each in self._constants if _uses_data(tensors.get(each.name), each)}
        return copy_module(
            module, lambda tensor: tensor.detach() if id(tensor) in shared_ids else tensor.detach().clone()
        )

    def restore_constants(self, module: nn.Module) -> bool:
        """Give `module` its own copy of each constant that it has written to, and return True if there was one."""
        is_changed = False
        for constant, tensor in zip(self._constants, self._iterate_constants(module), strict=True):
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                raise InputError(
                    f"The model unfreezes {constant.name} during training, but frozen parameters are shared by all "
                    "nodes. Give it requires_grad=True at the start, and freeze it in forward until it should train."
                )
            local = tensor if _uses_data(tensor, constant) else None
            is_resized = local is not None and local.shape != constant.data.shape
            if constant.is_sampled:
                _check_unchanged(constant)
            elif is_resized or not are_tensors_equal(constant.data, constant.backup):
                if local is not None:
                    local.data = local.detach().clone()
                constant.data.copy_(constant.backup)
                is_changed = True
        return is_changed

    def _iterate_constants(self, module: nn.Module) -> Iterable[Tensor | None]:
        tensors = get_named_tensors(module) if self._constants else {}
        return (tensors.get(constant.name) for constant in self._constants)

    def _create_constant(self, name: str, tensor: Tensor) -> _Constant:
        original = tensor.detach().to(self._device)
        if isinstance(tensor, nn.Parameter) and _is_large(tensor):
            return _Constant(name, original, _sample_entries(original).clone(), True, original._version)
        return _Constant(name, original.clone(), original, False, 0)

    def _get_data(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._shared:
            if self._traits.may_branch or not _is_large(tensor):
                return tensor.detach().to(self._device, copy=True)
            self._shared[id(tensor)] = tensor.detach().to(self._device)
        return self._shared[id(tensor)]


def _is_large(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes > _MAX_DUPLICATED_BYTES


def _uses_data(tensor: Tensor | None, constant: _Constant) -> bool:
    if tensor is None or tensor.layout != torch.strided or constant.data.layout != torch.strided:
        return False
    return tensor.untyped_storage() is constant.data.untyped_storage()


def _sample_entries(tensor: Tensor) -> Tensor:
    entries = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).reshape(-1)
    return entries[:: len(entries) // _SAMPLED_ENTRY_COUNT + 1]


def _check_unchanged(constant: _Constant) -> None:
    data = constant.data
    if data._version != constant.version or not are_tensors_equal(_sample_entries(data), constant.backup):
        raise InputError(
            f"The model changes the frozen parameter {constant.name}, which all nodes share because the first steps "
            "left it unchanged. Register it as a buffer instead."
        )
