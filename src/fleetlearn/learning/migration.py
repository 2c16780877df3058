"""Reading the tensors of checkpoints and device states that release 0.1.0 wrote.

Its vector held every floating-point buffer and no complex parameter, in one of two memory
orders, and Adam had one step count for each node.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fleetlearn.learning.fleet_models import FleetModels
from fleetlearn.learning.modules.module_copy import copy_module
from fleetlearn.learning.modules.module_state import are_tensors_equal, get_named_tensors
from fleetlearn.learning.problem import Problem
from fleetlearn.learning.pytree import map_tensors
from fleetlearn.learning.schema import Schema


def list_released_schemas(problem: Problem) -> list[Schema]:
    model = copy_module(problem.model, Tensor.detach)
    for parameter in model.parameters():
        parameter.requires_grad &= not parameter.is_complex()
    statistics = [
        name
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and value.is_floating_point()
    ]
    return [Schema(model, problem.private, statistics, (), is_permuted) for is_permuted in (True, False)]


def find_released_schema(problem: Problem, weights: Tensor) -> Schema:
    """Trained weights stay correlated with the initial ones, but only when read in the right memory order."""
    mean = weights.nan_to_num(0, 0, 0).double().mean(0)
    schemas = list_released_schemas(problem)
    return min(schemas, key=lambda schema: float((mean - schema.initial_vector().nan_to_num(0, 0, 0)).norm()))


class Migration:
    def __init__(self, source: Schema, models: FleetModels) -> None:
        self._source, self._target = source, models.schema
        self._initial = get_named_tensors(models.problem.model)
        # For each entry of the new vector, its index in the old one, or -1.
        self._indices = torch.full((self._target.size,), -1)
        old_slots, old_indices = {slot.names[0]: slot for slot in source.slots}, torch.arange(source.size)
        for slot in self._target.slots:
            if old_slot := old_slots.get(slot.names[0]):
                slot.view(self._indices).copy_(old_slot.view(old_indices))

    def convert_rows(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert `weights` and the optimiser's tensors, which have one row for each node."""
        converted = {}
        for name, tensor in rows.items():
            if name == "steps":
                converted[name] = tensor[:, None].expand(-1, len(self._target.trainable_slots))
            elif name == "weights":
                converted[name] = _gather_entries(tensor, self._indices, self._target.initial_vector())
            else:
                converted[name] = _gather_entries(tensor, self._indices[self._target.trainable], torch.zeros(()))
        return converted

    def create_local_state(self, vector: Tensor, counters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return one node's tensors that are outside the new vector, and that it had changed."""
        tensors = {slot.names[0]: slot.view(vector).clone() for slot in self._source.slots} | dict(counters)
        names = tensors.keys() - {slot.names[0] for slot in self._target.slots}
        return {name: tensors[name] for name in names if not are_tensors_equal(tensors[name], self._initial[name])}

    def convert_method_state(self, state: Any) -> Any:
        """Convert the copies of `Node.weights()` and of its trainable part that a method remembers."""
        source, target = self._source, self._target
        parts = {
            source.shared_trainable.stop - source.shared.start: target.shared_trainable,
            source.shared_size: target.shared,
        }

        def convert(tensor: Tensor) -> Tensor:
            if not tensor.ndim or (part := parts.get(tensor.shape[-1])) is None:
                return tensor
            return _gather_entries(tensor, self._indices[part] - source.shared.start, tensor.new_zeros(()))

        return map_tensors(convert, state)


def _gather_entries(tensor: Tensor, indices: Tensor, default: Tensor) -> Tensor:
    return torch.where(indices >= 0, tensor[..., indices.clamp_min(0)], default)
