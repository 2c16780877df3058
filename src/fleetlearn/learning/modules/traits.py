"""What forward passes on a disposable copy show of a module. They use training samples only, and no backward pass."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.learning import global_generators
from fleetlearn.learning.memory_order import make_contiguous
from fleetlearn.learning.modules.external_state import compute_external_fingerprints, find_original_parameter
from fleetlearn.learning.modules.module_copy import ModuleCopier
from fleetlearn.learning.modules.module_state import are_tensors_equal, compute_fingerprint, get_named_tensors
from fleetlearn.learning.problem import Problem
from fleetlearn.learning.pytree import call_model, count_bytes, list_tensors, map_tensors, move_tensors

_PASS_COUNT = 2
_VALUE_READS = (Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.item, Tensor.tolist)


@dataclass(frozen=True)
class ModuleTraits:
    statistics: frozenset[str]
    """Finite floating-point buffers in the `state_dict` that training changes. They are merged."""
    counters: frozenset[str]
    """Other buffers and frozen parameters that change and keep their shape. Each node has its own."""
    has_python_state: bool
    """Whether a forward pass changes an attribute, a closure variable or the shape of a buffer."""
    uses_torch_generator: bool
    uses_python_generator: bool
    is_random_in_evaluation: bool
    calls_view: bool
    reads_values: bool
    """Whether a training pass converts a tensor to a Python value, on which it may branch."""
    activation_bytes: int
    """The size of one sample's inputs and layer outputs."""
    dropout_bytes: int
    """The size of the activations of one sample that pass through dropout."""

    @property
    def may_branch(self) -> bool:
        """Whether later steps may run code that the first steps do not."""
        return self.has_python_state or self.uses_python_generator or self.reads_values


def get_probe_indices(problem: Problem, batch_count: int, batch_size: int) -> Array:
    """Return `batch_count x batch_size` training samples, with each batch spread over the whole store."""
    indices = np.linspace(0, len(problem.train.groups) - 1, batch_count * batch_size).astype(np.int64)
    return indices.reshape(batch_size, batch_count).T


def inspect_module(problem: Problem, batch_size: int, device: str) -> ModuleTraits:
    copier, loss = ModuleCopier(problem.model), problem.criterion.to_device(device)
    with global_generators.preserve_generators():
        batches = [
            move_tensors(problem.train.batch(indices, 0), device)
            for indices in get_probe_indices(problem, _PASS_COUNT, batch_size)
        ]
        global_generators.seed_generators(0, device)
        torch_state, python_state = global_generators.get_torch_state(device), global_generators.get_python_state()
        training = _Probe(copier, device, is_training=True)
        external = compute_external_fingerprints(training.module)
        for inputs, targets in batches:
            try:
                total = loss.compute_total(training.run_forward(inputs), targets, batch_size)
            except Exception as error:
                raise InputError(
                    f"The model or its loss fails in training mode at training.batch_size={batch_size}: "
                    f"{type(error).__name__}: {str(error).rstrip('.')}."
                ) from error
            if name := find_original_parameter(total, training.module, problem.model):
                raise InputError(
                    f"The model or its loss uses the original of the parameter {name} instead of each node's copy, so "
                    "that use would not train. Reach it through self in forward, and return any penalty as an output. "
                    "If it belongs to a separate module, call requires_grad_(False) on that module."
                )
        uses_torch_generator = torch_state != global_generators.get_torch_state(device)
        uses_python_generator = python_state != global_generators.get_python_state()
        if names := [k for k, v in compute_external_fingerprints(training.module).items() if v != external.get(k)]:
            _check_independent(copier, device, batches[0][0], names)
        generator_states = global_generators.get_torch_state(device), global_generators.get_python_state()
        evaluation = _Probe(copier, device, is_training=False)
        with suppress(Exception):  # Scoring reports this error.
            evaluation.run_forward(batches[0][0])
        is_random = generator_states != (
            global_generators.get_torch_state(device),
            global_generators.get_python_state(),
        )

    initial = get_named_tensors(problem.model)
    changed = (training.changed | _list_normalisation_buffers(training.module)) & initial.keys()
    reshaped = training.reshaped | evaluation.reshaped
    saved_ids = set(map(id, problem.model.state_dict(keep_vars=True).values()))
    statistics = {
        name for name in changed - reshaped if id(initial[name]) in saved_ids and _is_mergeable(initial[name])
    }
    return ModuleTraits(
        frozenset(statistics),
        frozenset((changed | evaluation.changed) - statistics - reshaped),
        training.has_python_state or evaluation.has_python_state or bool(reshaped or evaluation.changed),
        uses_torch_generator,
        uses_python_generator,
        is_random or problem.criterion.needs_training_mode,
        training.calls.calls_view or evaluation.calls.calls_view,
        training.calls.reads_values,
        max(1, training.activation_bytes // batch_size),
        training.calls.dropout_bytes // (_PASS_COUNT * batch_size),
    )


def _check_independent(copier: ModuleCopier, device: str, inputs: tuple[Any, ...], changed_names: list[str]) -> None:
    """Raise `InputError` if one copy's forward pass changes the next copy's outputs."""
    results = []
    for _ in range(2):
        global_generators.seed_generators(0, device)
        results.append(list_tensors(_Probe(copier, device, is_training=True).run_forward(inputs)))
    if not all(map(are_tensors_equal, *results, strict=False)):
        raise InputError(
            f"The model's forward pass changes {', '.join(changed_names)}, which is outside the module and so would be "
            "shared by all nodes, and its outputs depend on that. Store it in an attribute of the module."
        )


class _CallRecorder(TorchFunctionMode):
    calls_view = reads_values = False
    dropout_bytes = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.reads_values |= func in _VALUE_READS
        self.calls_view |= func is Tensor.view
        if func is nn.functional.dropout and kwargs["p"] and kwargs["training"]:
            self.dropout_bytes += count_bytes(args[0])
        return func(*args, **(kwargs or {}))


class _Probe:
    """A copy of the module that records which of its buffers, frozen parameters and attributes change."""

    def __init__(self, copier: ModuleCopier, device: str, is_training: bool) -> None:
        self.module = copier.create_copy(lambda tensor: tensor.detach().to(device, copy=True))
        self.module.train()
        self.changed, self.reshaped = set[str](), set[str]()
        self.has_python_state, self.activation_bytes = False, 0
        self.calls = _CallRecorder()
        self._is_training, self._initial = is_training, get_named_tensors(copier.module)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.module.parameters():
            if parameter.requires_grad:  # A moving average of the weights changes only once they have moved.
                offset = 0.01 * torch.randn(parameter.shape[-1:], generator=generator)
                parameter.data += offset.to(parameter.device)
        self.module.train(is_training)
        self._fingerprint = compute_fingerprint(self.module)

    def run_forward(self, inputs: tuple[Any, ...]) -> Any:
        sizes, buffers = [count_bytes(inputs)], dict(self.module.named_buffers(remove_duplicate=False))

        def record_size(layer: nn.Module, _inputs: Any, output: Any) -> None:
            sizes.append(0 if layer._modules else count_bytes(output))

        inputs = make_contiguous(map_tensors(Tensor.clone, inputs))  # The module may write to them.
        hook = nn.modules.module.register_module_forward_hook(record_size)
        with hook, _disable_compilation(), torch.set_grad_enabled(self._is_training), self.calls:
            outputs = call_model(self.module, inputs)
        self.activation_bytes = sum(sizes) + count_bytes(outputs)
        self.has_python_state |= self._fingerprint != compute_fingerprint(self.module)
        tensors = get_named_tensors(self.module)
        self.reshaped |= self._initial.keys() - tensors.keys()
        for name, tensor in tensors.items():
            initial = self._initial.get(name)
            if initial is None or (initial.shape, initial.dtype) != (tensor.shape, tensor.dtype):
                self.reshaped.add(name)
            elif isinstance(initial, nn.Parameter) and initial.requires_grad:
                self.has_python_state |= not tensor.requires_grad
            elif buffers.get(name, tensor) is not tensor or not are_tensors_equal(tensor, initial):
                (self.changed if tensor.layout == torch.strided else self.reshaped).add(name)
        return outputs


def _disable_compilation() -> AbstractContextManager[Any]:
    """TorchDynamo would trace the probe's hooks. It is slow to import, and any compiled module has imported it."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _list_normalisation_buffers(module: nn.Module) -> set[str]:
    """These change whenever their layer runs, which a branch may not have done in the probe."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.modules.batchnorm._NormBase) and layer.training and layer.track_running_stats
        for name, _ in layer.named_buffers(recurse=False)
    }


def _is_mergeable(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and bool(tensor.isfinite().all())
