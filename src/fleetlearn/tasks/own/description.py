"""What a user's task function gets, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from fleetlearn.arrays import Array
from fleetlearn.learning.metrics import Metric
from fleetlearn.world.movement import Movement


@dataclass(frozen=True)
class Task:
    model: nn.Module
    """Holds the weights that every node starts from."""
    train: Any
    """A `torch.utils.data.Dataset`, or a list, of `(inputs..., target)` or of dicts."""
    test: Any
    loss: Callable[[Any, Any], Any] | Literal["model"] | None = None
    """Takes the outputs and the targets. With "model", the model is given the targets and returns its loss.

    By default it is cross-entropy for whole-number targets, and otherwise the mean squared error.
    """
    metrics: Mapping[str, Callable[[Any, Any], Any] | Metric] = field(default_factory=dict)
    """A function gives values for each sample, or one number for the whole test set, as a TorchMetrics object does."""
    collate: Callable[[list[Any]], Any] | None = None
    """Makes a list of samples into `(inputs..., targets)`, as a `DataLoader`'s `collate_fn` does."""
    augment: Callable[..., Any] | None = None
    """Takes and returns a training batch's `inputs..., targets`."""
    owners: ArrayLike | None = None
    """Each training sample's node. Without, `task.split` deals them."""
    test_owners: ArrayLike | None = None
    """Each test sample's node, or -1. Without, every node is scored on all."""
    arrival_s: ArrayLike | None = None
    """When each training sample reaches its node."""


class Fleet:
    """The nodes that a task is made for."""

    def __init__(self, movement: Movement, seed: int, data: str | None, options: Mapping[str, Any]) -> None:
        self._movement = movement
        self.nodes, self.names = movement.learners, list(movement.names or movement.unit_names)
        self.seed, self.duration_s = seed, movement.duration_s
        self.data = None if data is None else Path(data)
        self.options = dict(options)

    def track(self, node: int) -> Array:
        """Its x and y in metres at each second of the run, from 0. They are NaN while it is absent."""
        return self._movement.path(node, np.arange(int(self.duration_s) + 1.0))
