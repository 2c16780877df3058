"""One module call for a block of nodes, under `vmap`.

`vmap` gives each node the result of its own call, and raises where that is impossible, as for a branch on a tensor's
value. A module that passes once therefore computes the same function at every step. Gradients are autograd's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from fleetlearn.learning.backends.base import Backend, BackendContext, Measure, UnsupportedError
from fleetlearn.learning.backends.dropout_masks import DeviceMasks, MaskSource, SeededMasks
from fleetlearn.learning.backends.job import StepBatch, TrainingJob
from fleetlearn.learning.backends.node_stack import open_stack
from fleetlearn.learning.backends.per_node import PerNodeBackend
from fleetlearn.learning.backends.stacked_operators import StackedOperators
from fleetlearn.learning.fleet_state import FleetState
from fleetlearn.learning.modules import object_graph
from fleetlearn.learning.modules.module_state import get_locations
from fleetlearn.learning.optimizer import Gradients
from fleetlearn.learning.problem import ModelBatch
from fleetlearn.learning.pytree import call_model, map_tensors


class StackedBackend(Backend):
    def __init__(self, context: BackendContext, block_size: int) -> None:
        super().__init__(context)
        _check_stackable(context)
        self.block_size = block_size
        self.create_masks: Callable[[Sequence[int]], MaskSource] = (
            SeededMasks if context.device == "cpu" else lambda seeds: DeviceMasks(len(seeds), context.device)
        )
        self.is_seeded = context.device == "cuda" and context.traits.uses_torch_generator
        """Whether each step seeds the device's generator. A CUDA graph's replay does that itself."""
        self.module = context.modules.create_module(is_optimised=True)
        for layer in self.module.modules():
            if isinstance(layer, nn.RNNBase):
                vars(layer)["flatten_parameters"] = lambda: None  # cuDNN's packing needs one node's weights.
        locations, schema = get_locations(self.module), context.schema
        names = [*(slot.names for slot in schema.slots), *schema.counters.values()]
        self.locations = [[locations[name] for name in tied] for tied in names]
        self._evaluator = PerNodeBackend(context, is_in_place=True)

    @contextmanager
    def bind_block(self, state: FleetState, first_node: int) -> Iterator[_StackedModel]:
        yield _StackedModel(self, state)

    def load_batch(self, job: TrainingJob, step: int) -> StepBatch:
        return self.context.loader.load_stack(job, step)

    def open_model(
        self, node: int, vector: Tensor, counters: Mapping[str, Tensor]
    ) -> AbstractContextManager[nn.Module]:
        return self._evaluator.open_model(0, vector, counters)


class _StackedModel:
    def __init__(self, backend: StackedBackend, state: FleetState) -> None:
        self._backend, self._context, schema = backend, backend.context, backend.context.schema
        # `.data` gives each view its own version counter, or a write to one would invalidate the others' graphs.
        self._tensors = [slot.view(state.weights).data.requires_grad_(slot.trainable) for slot in schema.slots]
        self._tensors += [state.counters[name].data for name in schema.counters]
        self._parameter_count = len(schema.trainable_slots)
        self._weights, self._shared_weights = state.weights, list[Tensor]()
        self._assignments: list[tuple[Tensor, Tensor]] = []

    def run_forward(self, batch: StepBatch, measure: Measure) -> tuple[Tensor, ...]:
        if self._backend.is_seeded:
            torch.cuda.manual_seed(batch.seeds[0])
        if len(batch.parts) == 1:
            return self._run_stack(self._tensors, batch.parts[0], batch.seeds, measure)
        results = [
            self._run_stack([tensor[node : node + 1] for tensor in self._tensors], part, [seed], measure)
            for node, (part, seed) in enumerate(zip(batch.parts, batch.seeds, strict=True))
        ]
        return tuple(map(torch.cat, zip(*results, strict=True)))

    def get_shared_weights(self) -> Tensor:
        self._shared_weights = [self._weights[:, self._context.schema.shared_trainable].data.requires_grad_()]
        return self._shared_weights[0]

    def run_backward(self, loss: Tensor) -> Gradients:
        leaves = self._tensors[: self._parameter_count] + self._shared_weights
        gradients: list[Tensor | None] = list(torch.autograd.grad(loss, leaves, allow_unused=True))
        if self._shared_weights and (penalty := gradients.pop()) is not None:
            schema = self._context.schema
            for index, slot in enumerate(schema.trainable_slots):
                if slot.start >= schema.shared.start:
                    part, gradient = slot.view(penalty.contiguous(), schema.shared.start), gradients[index]
                    gradients[index] = part if gradient is None else gradient + part
        for target, value in self._assignments:
            target.copy_(value.detach())
        self._shared_weights, self._assignments = [], []
        return gradients

    def _run_stack(
        self, tensors: list[Tensor], batch: ModelBatch, seeds: list[int], measure: Measure
    ) -> tuple[Tensor, ...]:
        backend = self._backend
        with open_stack(len(seeds), backend.create_masks(seeds)) as stack:
            wrapped = list(map(stack.wrap, tensors))
            for locations, tensor in zip(backend.locations, wrapped, strict=True):
                for table, key in locations:
                    table[key] = tensor
            inputs, targets = map_tensors(stack.wrap, batch)
            with self._context.apply_precision(), StackedOperators(stack):
                results = measure(call_model(backend.module, inputs), targets)
            for ((table, key), *_), tensor, original in zip(backend.locations, tensors, wrapped, strict=True):
                if table[key] is not original:
                    self._assignments.append((tensor.data, stack.unwrap(table[key])))
            return tuple(map(stack.unwrap, results))


def check_repeatable(context: BackendContext) -> None:
    """Raise `UnsupportedError` unless one call of the module in Python can stand for every node and step."""
    if context.traits.has_python_state:
        raise UnsupportedError("the forward pass changes the module's attributes, or its tensors in evaluation mode")
    if context.traits.uses_python_generator:
        raise UnsupportedError("the forward pass draws from Python's or NumPy's generator")
    for name, parameter in context.problem.model.named_parameters():
        if object_graph.get_gradient_hooks(parameter) or object_graph.get_accumulation_hooks(parameter):
            raise UnsupportedError(f"{name} has a gradient hook")
    for name, layer in context.problem.model.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            raise UnsupportedError(f"layer {name} has a backward hook")


def _check_stackable(context: BackendContext) -> None:
    check_repeatable(context)
    for name, parameter in context.problem.model.named_parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            raise UnsupportedError(f"{name} is {parameter.dtype}")
    if any(tensor.layout != torch.strided for tensor in context.problem.model.buffers()):
        raise UnsupportedError("the module has a sparse buffer")
