"""The tensors that training changes, with one row for each node."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fleetlearn.learning.schema import Schema
from fleetlearn.learning.settings import TrainingSettings


@dataclass(frozen=True)
class FleetState:
    weights: Tensor
    counters: dict[str, Tensor]
    optimizer: dict[str, Tensor]

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, nodes: slice) -> FleetState:
        """Return a view of these rows."""
        return self.map_tensors(lambda tensor: tensor[nodes])

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> FleetState:
        counters, optimizer = ({k: function(v) for k, v in each.items()} for each in (self.counters, self.optimizer))
        return FleetState(function(self.weights), counters, optimizer)

    def list_tensors(self) -> list[Tensor]:
        return [self.weights, *self.counters.values(), *self.optimizer.values()]

    def get_counters(self, node: int) -> dict[str, Tensor]:
        """Return views of one node's counters."""
        return {name: tensor[node] for name, tensor in self.counters.items()}


def create_state(
    schema: Schema, settings: TrainingSettings, node_count: int, device: str, is_shared: bool = False
) -> FleetState:
    """With `is_shared`, processes that are forked later read and write the same memory."""
    zeros = torch.zeros(()).expand(schema.trainable.stop)
    optimizer = {"velocities": zeros} if settings.momentum else {}
    if settings.optimizer != "sgd":
        optimizer = {"means": zeros, "squares": zeros, "steps": torch.zeros(len(schema.trainable_slots))}

    def repeat_row(row: Tensor) -> Tensor:
        shape = (node_count, *row.shape)
        if is_shared and row.numel():
            rows = torch.frombuffer(mmap.mmap(-1, node_count * row.numel() * row.itemsize), dtype=row.dtype).view(shape)
        else:
            rows = torch.empty(shape, dtype=row.dtype, device=device)
        return rows.copy_(row.to(device))

    return FleetState(schema.initial_vector(), schema.initial_counters(), optimizer).map_tensors(repeat_row)
