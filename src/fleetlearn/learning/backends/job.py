"""What a backend is given: sample indices for a block of nodes, and the batches that they become."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.learning.problem import Columns, ModelBatch, Store
from fleetlearn.learning.pytree import get_signature, map_tensors, move_tensors, stack_trees

type Distortion = Callable[[Tensor, float, int], Tensor]
"""Takes one node's images, the step's time in seconds and a seed."""

_MAX_DEVICE_MEMORY_FRACTION = 0.25


@dataclass(frozen=True)
class TrainingJob:
    """Consecutive steps of consecutive nodes that have the same objective and learning rates."""

    nodes: slice
    sample_indices: Array
    """`steps x nodes x batch size`."""
    seeds: Array
    """`steps x nodes`."""
    rates: Sequence[float]
    times_s: Sequence[float]
    method_states: Sequence[dict[str, Any]]
    """What each node's method remembers."""


class StepBatch(NamedTuple):
    parts: list[ModelBatch]
    """One node's batch. For a stack, one batch with a leading node dimension, or one for each node if shapes differ."""
    groups: Tensor
    """`nodes x batch size`."""
    seeds: list[int]


class DeviceStore:
    """Serves a store's batches on `device`, from a copy of all its samples there if they fit."""

    def __init__(self, store: Store, device: str, is_constant: bool = True) -> None:
        """Unless `is_constant`, the samples may change, so each batch is fetched from the host."""
        self.store, self._device = store, device
        self._columns: Columns | None = None
        if device != "cpu" and is_constant and (columns := store.get_columns()):
            size_bytes = sum(tensor.nbytes for tensor in columns.tensors)
            if device != "cuda" or size_bytes < _MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info()[0]:
                self._columns = columns._replace(tensors=move_tensors(columns.tensors, device))

    def fetch_batch(self, indices: Array, seed: int | None = None) -> ModelBatch:
        if self._columns is None:
            batch: ModelBatch = self.store.batch(indices, seed)
            return batch if self._device == "cpu" else move_tensors(batch, self._device)
        rows = self.move_array(indices)
        return self._columns.decode(*(tensor.index_select(0, rows) for tensor in self._columns.tensors))

    def move_array(self, array: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._device, non_blocking=True)


class BatchLoader:
    def __init__(self, store: DeviceStore, is_plain: bool, distortions: Sequence[Distortion | None] = ()) -> None:
        """`is_plain` is `Problem.is_plain`, and `distortions` has an entry for each node, or none."""
        self._store, self._is_plain, self._distortions = store, is_plain, distortions

    def load_node(self, job: TrainingJob, step: int) -> StepBatch:
        """Return the batch of a job that has one node."""
        return self._create_batch(job, step, [self._fetch_node(job, step, 0)])

    def load_stack(self, job: TrainingJob, step: int) -> StepBatch:
        indices = job.sample_indices[step]
        if self._is_plain:
            batch = map_tensors(
                lambda tensor: tensor.view(*indices.shape, *tensor.shape[1:]), self._store.fetch_batch(indices.ravel())
            )
            if any(self._distortions[job.nodes]):
                for offset, images in enumerate(batch[0][0]):
                    self._distort_images(images, job, step, offset)
            return self._create_batch(job, step, [batch])
        batches = [self._fetch_node(job, step, offset) for offset in range(len(indices))]
        groups = [batches] if len(set(map(get_signature, batches))) == 1 else [[batch] for batch in batches]
        return self._create_batch(job, step, list(map(stack_trees, groups)))

    def _fetch_node(self, job: TrainingJob, step: int, offset: int) -> ModelBatch:
        # The model's generators start from the step's seed, so the data's must start from another.
        batch = self._store.fetch_batch(job.sample_indices[step, offset], int(job.seeds[step, offset]) ^ 1)
        self._distort_images(batch[0][0], job, step, offset)
        return batch

    def _distort_images(self, images: Any, job: TrainingJob, step: int, offset: int) -> None:
        distort = self._distortions[min(job.nodes.start + offset, job.nodes.stop - 1)] if self._distortions else None
        if distort and isinstance(images, Tensor) and images.ndim == 4:
            images.copy_(distort(images, job.times_s[step], int(job.seeds[step, offset]) ^ 2))

    def _create_batch(self, job: TrainingJob, step: int, parts: list[ModelBatch]) -> StepBatch:
        groups = self._store.move_array(self._store.store.groups[job.sample_indices[step]])
        return StepBatch(parts, groups, job.seeds[step].tolist())
