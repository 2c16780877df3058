"""Per-sample losses, as a method's own loss sees them."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fleetlearn.learning.modules.module_state import is_plain_data


@dataclass(frozen=True)
class Batch:
    """One model's losses on some samples.

    In training, every tensor has a leading dimension over the nodes that step together. Code that reduces
    over `dim=-1` serves one node and a stack alike.
    """

    losses: Tensor
    groups: Tensor
    """Each sample's class or driving command."""
    shares: Tensor
    """Each sample's weight; they sum to 1."""
    weights: Tensor
    """The model's shared, trainable weights: the first entries of `Node.weights()`."""
    state: Mapping[str, Tensor]
    """The tensors that the node remembers."""
    group_count: int | None = None
    """An upper bound on the number of groups, which spares a GPU from reading the largest."""

    def mean(self) -> Tensor:
        return (self.losses * self.shares).sum(-1)

    def imbalance(self) -> Tensor:
        """How unevenly the mean loss falls on the groups present: `log(groups) - entropy`, 0 when even."""
        zeros = self.losses.new_zeros(*self.losses.shape[:-1], self.group_count or int(self.groups.max()) + 1)
        mass = zeros.scatter_add(-1, self.groups, self.shares)
        present = mass > 0
        means = zeros.scatter_add(-1, self.groups, self.losses * self.shares) / mass.clamp_min(1e-30)
        floored = means.clamp_min(0) + 1e-8
        spread = floored / (floored * present).sum(-1, keepdim=True)
        return torch.log(present.sum(-1)) + (present * spread * spread.log()).sum(-1)


class Objective:
    """How a method changes training."""

    def loss(self, batch: Batch) -> Tensor:
        """What training minimises."""
        return batch.mean()

    def correct(self, gradient: Tensor, batch: Batch) -> Tensor:
        """What the optimiser gets in place of the gradient of `batch.weights`."""
        return gradient

    def shift(self, batch: Batch) -> Tensor | None:
        """What is added to `batch.weights`, times the learning rate, after the optimiser's step."""
        return None


def list_overrides(objective: Objective | None) -> list[str]:
    """Return the names of the methods of `Objective` that `objective` replaces."""
    names = ("loss", "correct", "shift") if objective is not None else ()
    return [name for name in names if getattr(type(objective), name) is not getattr(Objective, name)]


def get_attributes(objective: Objective | None) -> list[dict[str, Any]]:
    """Return the plain data in the objective's fields and in its private attributes."""
    return [{name: value for name, value in table.items() if is_plain_data(value)} for table in _get_tables(objective)]


def has_plain_attributes(objective: Objective | None) -> bool:
    """Return False if `objective` changes training, and has an attribute that `get_attributes` leaves out."""
    values = [value for table in _get_tables(objective) for value in table.values()]
    return not list_overrides(objective) or all(is_plain_data(value) or inspect.isroutine(value) for value in values)


def set_attributes(objective: Objective, attributes: list[dict[str, Any]] | None) -> None:
    for table, values in zip(_get_tables(objective), attributes or (), strict=False):
        table.update(values)


def _get_tables(objective: Objective | None) -> list[dict[str, Any]]:
    return [getattr(objective, name, None) or {} for name in ("__dict__", "__pydantic_private__")]


class StackedState(Mapping[str, Tensor]):
    """Several nodes' remembered tensors, under the same names, stacked only when one is asked for."""

    def __init__(self, states: Sequence[dict[str, Any]], like: Tensor) -> None:
        """The results are on the device of `like`."""
        self._states, self._device = states, like.device
        self.stacked: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.stacked:
            self.stacked[name] = torch.stack([torch.as_tensor(state[name]) for state in self._states]).to(self._device)
        return self.stacked[name]

    def __contains__(self, name: object) -> bool:
        return name in self._states[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._states[0])

    def __len__(self) -> int:
        return len(self._states[0])
