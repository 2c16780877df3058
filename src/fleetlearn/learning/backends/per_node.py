"""Plain PyTorch: a module for each node, `loss.backward()`, and one node at a time."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fleetlearn.errors import InputError
from fleetlearn.learning.backends.base import Backend, BackendContext, Measure, UnsupportedError
from fleetlearn.learning.backends.job import StepBatch, TrainingJob
from fleetlearn.learning.fleet_state import FleetState
from fleetlearn.learning.global_generators import preserve_generators, seed_generators
from fleetlearn.learning.memory_order import ViewAsReshape, make_contiguous
from fleetlearn.learning.modules.local_state import StateIndex
from fleetlearn.learning.modules.module_state import get_locations
from fleetlearn.learning.optimizer import Gradients
from fleetlearn.learning.pytree import call_model, move_tensors
from fleetlearn.learning.schema import view_as_real


class PerNodeBackend(Backend):
    """The modules of all nodes share one set of contiguous tensors, into which each step copies its node's row.

    With `is_in_place`, they instead compute directly on the row, in its memory order and on channels-last images.
    """

    has_node_modules = True

    def __init__(self, context: BackendContext, is_in_place: bool) -> None:
        super().__init__(context)
        self.is_in_place = self.takes_channels_last = is_in_place
        self.is_seeded = True
        """False inside a CUDA graph, whose replay takes the seed."""
        self._models: dict[int, NodeModel] = {}
        self._workspace: dict[str, Tensor] = {}
        self._evaluation_model: NodeModel | None = None

    @contextmanager
    def bind_block(self, state: FleetState, first_node: int) -> Iterator[NodeModel]:
        if self.is_in_place and self.context.traits.may_branch:
            raise UnsupportedError("later steps may take a branch that depends on the memory order of its tensors")
        model = self._get_model(first_node)
        model.bind_tensors(state.weights[0], state.get_counters(0))
        with preserve_generators():
            yield model
        self.context.modules.restore_constants(model.module)

    def load_batch(self, job: TrainingJob, step: int) -> StepBatch:
        return self.context.loader.load_node(job, step)

    @contextmanager
    def open_model(self, node: int, vector: Tensor, counters: Mapping[str, Tensor]) -> Iterator[nn.Module]:
        modules = self.context.modules
        is_disposable = self.context.traits.has_python_state or bool(self.get_local_state(node))
        if is_disposable:
            model = NodeModel(self, modules.copy_module(self._get_model(node).module))
        else:
            model = self._evaluation_model or NodeModel(self, modules.create_module(self.is_in_place))
            self._evaluation_model = None
        model.bind_tensors(vector.clone(), {name: tensor.clone() for name, tensor in counters.items()})
        model.load_tensors()
        if model.module.training:
            model.module.eval()
        with self.adapt_views():
            yield model.module
        if not modules.restore_constants(model.module) and not is_disposable:
            self._evaluation_model = model

    def get_local_state(self, node: int) -> dict[str, Any]:
        if node not in self._models:
            return {}
        return StateIndex(self._models[node].module).get_changes(
            self._initial_state, self.context.modules.variable_names
        )

    def set_local_state(self, node: int, values: dict[str, Any]) -> None:
        self._models.pop(node, None)
        if values:
            StateIndex(self._get_model(node).module).apply_changes(move_tensors(values, self.context.device))

    def adapt_views(self) -> AbstractContextManager[Any]:
        return ViewAsReshape() if self.is_in_place and self.context.traits.calls_view else nullcontext()

    def get_workspace(self, name: str, like: Tensor) -> Tensor:
        if name not in self._workspace:
            self._workspace[name] = torch.empty_like(like)
        return self._workspace[name]

    @cached_property
    def _initial_state(self) -> StateIndex:
        return StateIndex(self.context.modules.create_module(self.is_in_place))

    def _get_model(self, node: int) -> NodeModel:
        if node not in self._models:
            self._models[node] = NodeModel(self, self.context.modules.create_module(self.is_in_place))
        return self._models[node]


class NodeModel:
    """One node's module, and the link between its tensors and a row of the fleet."""

    def __init__(self, backend: PerNodeBackend, module: nn.Module) -> None:
        self.module, self._backend, self._context = module, backend, backend.context
        schema, locations = self._context.schema, get_locations(module)
        names = [*(slot.names for slot in schema.slots), *schema.counters.values()]
        self._names = [tied[0] for tied in names]
        self._locations = [[locations[name] for name in tied] for tied in names]
        self._tensors: list[Tensor] = [table[key] for (table, key), *_ in self._locations]
        self._parameters = self._tensors[: len(schema.trainable_slots)]
        self._workspace = [
            self._create_workspace(tied[0], tensor) for tied, tensor in zip(names, self._tensors, strict=True)
        ]

    def bind_tensors(self, vector: Tensor, counters: Mapping[str, Tensor]) -> None:
        schema = self._context.schema
        self._rows = [*(slot.view(vector) for slot in schema.slots), *map(counters.__getitem__, schema.counters)]
        self._data = [row if data is None else data for row, data in zip(self._rows, self._workspace, strict=True)]
        for tensor, data in zip(self._tensors, self._data, strict=True):
            tensor.data = data

    def load_tensors(self) -> None:
        for data, row in zip(self._data, self._rows, strict=True):
            if data is not row:
                (data if row.is_complex() else view_as_real(data)).copy_(row)

    def run_forward(self, batch: StepBatch, measure: Measure) -> tuple[Tensor, ...]:
        ((inputs, targets),) = batch.parts
        self.load_tensors()
        if self._backend.is_seeded:
            seed_generators(batch.seeds[0], self._context.device)
        with self._context.apply_precision(), self._backend.adapt_views():
            outputs = call_model(self.module, inputs if self._backend.is_in_place else make_contiguous(inputs))
            return tuple(result[None] for result in measure(outputs, targets))

    def get_shared_weights(self) -> Tensor:
        schema = self._context.schema
        entries = [
            view_as_real(parameter).permute(slot.order).flatten().float()
            for slot, parameter in zip(schema.trainable_slots, self._parameters, strict=True)
            if slot.start >= schema.shared.start
        ]
        return torch.cat(entries)[None] if entries else self._rows[0].new_empty(1, 0)

    def run_backward(self, loss: Tensor) -> Gradients:
        loss.backward()
        gradients = []
        for parameter in self._parameters:
            gradient, parameter.grad = parameter.grad, None
            gradients.append(None if gradient is None else view_as_real(gradient.to_dense()).float()[None])
        self._store_tensors()
        return gradients

    def _has_own_memory(self, tensor: Tensor) -> bool:
        """Return True for a buffer of which an attribute may keep a view, such as `self.previous = buffer.detach()`."""
        return self._context.traits.has_python_state and not isinstance(tensor, nn.Parameter)

    def _create_workspace(self, name: str, tensor: Tensor) -> Tensor | None:
        """Return the memory that `tensor` computes in, or None for the node's row."""
        if self._has_own_memory(tensor):
            return torch.empty_like(tensor)
        if self._backend.is_in_place and _is_stored_type(tensor):
            return None
        return self._backend.get_workspace(name, tensor)

    def _store_tensors(self) -> None:
        """Keep what the step wrote, whether in place, through `.data`, or by assigning a new buffer."""
        replaced = [
            (index, self._detach_replacement(index))
            for index, (((table, key), *_), tensor) in enumerate(zip(self._locations, self._tensors, strict=True))
            if table.get(key) is not tensor or not tensor.is_set_to(self._data[index])
        ]
        for index, value in replaced:
            if self._has_own_memory(self._tensors[index]):
                self._data[index] = self._workspace[index] = torch.empty_like(self._data[index])
            self._tensors[index].data = self._data[index].copy_(value)
        for data, row in zip(self._data, self._rows, strict=True):
            if data is not row:
                row.copy_(data if row.is_complex() else view_as_real(data))

    def _detach_replacement(self, index: int) -> Tensor:
        """Return a copy of the value that the step assigned to a tensor, and register a tensor to bind in its place."""
        (table, key), tensor, data = self._locations[index][0], self._tensors[index], self._data[index]
        current = table.get(key)
        if current is None or current.shape != data.shape or not torch.can_cast(current.dtype, data.dtype):
            description = "None" if current is None else f"{current.dtype} of shape {tuple(current.shape)}"
            raise InputError(
                f"The model changes {self._names[index]} from {data.dtype} of shape {tuple(data.shape)} to "
                f"{description}, but the first steps left its shape and type unchanged, so the fleet stores it in a "
                "fixed layout. Keep its shape and type, or store it in a plain attribute."
            )
        value: Tensor = current.detach().clone()
        if current is not tensor and not isinstance(tensor, nn.Parameter):
            tensor.data = data.clone()  # The module may still refer to the previous buffer.
            tensor = self._tensors[index] = data.detach()
        for table, key in self._locations[index]:
            table[key] = tensor
        return value


def _is_stored_type(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 or not (tensor.is_floating_point() or tensor.is_complex())
