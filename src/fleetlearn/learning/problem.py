"""A learning problem, as the trainer sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from fleetlearn.arrays import Array
from fleetlearn.learning.loss import Loss
from fleetlearn.learning.metrics import DatasetMetric, Metric, PerSample

type ModelBatch = tuple[tuple[Any, ...], Any]
"""The model's arguments and the targets."""


class Columns(NamedTuple):
    """A whole store as tensors with one row for each sample, which can be kept on a GPU."""

    tensors: tuple[Tensor, ...]
    decode: Callable[..., ModelBatch]
    """Takes the selected rows of each tensor."""


class Store(Protocol):
    """Samples by number. Nodes hold numbers, so a sample is in memory once however many have it."""

    @property
    def groups(self) -> Array:
        """Each sample's class or driving command, numbered from 0."""

    @property
    def sample_bytes(self) -> int:
        """The real size of one sample."""

    def batch(self, ids: Array, seed: int | None = None) -> ModelBatch:
        """Images may be channels-last in memory. With a `seed`, the batch is for training, and may be augmented."""

    def get_columns(self) -> Columns | None:
        """Return None if samples are computed when they are fetched."""


class LegacyProblem(NamedTuple):
    """A task as release 0.1.0 built it, with which that release's checkpoints resume."""

    problem: Problem
    class_names: Sequence[str]


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    """Holds the weights that every node starts from. It is only copied, and never called."""
    train: Store
    test: Store
    loss: PerSample | Loss
    metrics: dict[str, PerSample | Metric | DatasetMetric] = field(default_factory=dict)
    private: tuple[str, ...] = ()
    """Name patterns of tensors that are trained but never sent, merged or charged."""
    is_plain: bool = True
    """Whether a training sample is the same in any batch, so that several nodes' batches can be fetched as one."""
    legacy: LegacyProblem | None = None
    """Set where release 0.1.0 built a different model for the same scenario."""

    @cached_property
    def criterion(self) -> Loss:
        return self.loss if isinstance(self.loss, Loss) else Loss(self.loss)
