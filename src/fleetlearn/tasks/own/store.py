"""A user's data set as a store of numbered samples."""

import copy
import itertools
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.learning.global_generators import preserve_generators, seed_generators
from fleetlearn.learning.problem import Columns, ModelBatch
from fleetlearn.learning.pytree import count_bytes, map_tensors
from fleetlearn.tasks.own.batch_format import BatchFormat

MAX_STREAMED = 2_000_000


class DatasetStore:
    """Samples are fetched when a batch needs them, so a data set's own random transforms keep working."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any] | None,
        augment: Callable[..., Any] | None,
        batch_format: BatchFormat,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            with preserve_generators():
                seed_generators(0)
                dataset = list(itertools.islice(dataset, MAX_STREAMED + 1))
            if len(dataset) > MAX_STREAMED:
                raise InputError(f"task.name: an IterableDataset may yield at most {MAX_STREAMED:,} samples.")
        if not len(dataset):
            raise InputError("task.name: a data set is empty. Give the task some training and some test samples.")
        self._rows = np.arange(len(dataset))
        while type(dataset) is Subset:
            self._rows, dataset = np.asarray(dataset.indices)[self._rows], dataset.dataset
        self._dataset, self._collate, self._augment = dataset, collate, augment
        self._is_tensors = type(dataset) is TensorDataset and collate is None
        self.is_plain = self._is_tensors and augment is None
        self._format = batch_format

    def __len__(self) -> int:
        return len(self._rows)

    def collate_first_sample(self) -> Any:
        """Return a batch of one sample, before it is split into inputs and targets."""
        return self._load_batch(np.zeros(1, int), None, convert=lambda batch: batch)

    def with_format(self, batch_format: BatchFormat) -> DatasetStore:
        """Return a store of the same samples. Call it before `groups`, which is cached."""
        store = copy.copy(self)
        store._format = batch_format
        return store

    @cached_property
    def groups(self) -> Array:
        """The targets where they are class numbers, and otherwise 0."""
        first = self.batch(indices := np.arange(min(len(self._rows), 16)))[1]
        if not isinstance(first, Tensor) or first.is_floating_point() or first.shape != indices.shape:
            return np.zeros(len(self._rows), np.int64)
        listed = np.asarray(getattr(self._dataset, "targets", ()))  # as torchvision's data sets have
        if listed.shape == (len(self._dataset),) and np.array_equal(listed[self._rows[:16]], first):
            return np.asarray(listed[self._rows].astype(np.int64).clip(0))
        # A collate function may sort its batch.
        pieces = np.array_split(np.arange(len(self._rows)), -(-len(self._rows) // (1 if self._collate else 256)))
        return np.asarray(torch.cat([self.batch(piece)[1] for piece in pieces]).long().numpy().clip(0))

    @cached_property
    def sample_bytes(self) -> int:
        indices = np.unique(np.linspace(0, len(self._rows) - 1, 16).astype(int))
        return round(np.mean([count_bytes(self._load_batch(index[None], None, _narrow_types)) for index in indices]))

    def batch(self, ids: Array, seed: int | None = None) -> ModelBatch:
        return self._format.split_batch(self._load_batch(ids, seed, self._format.convert_types))

    def get_columns(self) -> Columns | None:
        if not self.is_plain:
            return None
        return Columns(self._load_batch(np.arange(len(self)), None, self._format.convert_types), self._split_rows)

    def _split_rows(self, *tensors: Tensor) -> ModelBatch:
        return self._format.split_batch(tensors)

    def _load_batch(self, ids: Array, seed: int | None, convert: Callable[[Any], Any]) -> Any:
        rows = self._rows[ids]
        if self.is_plain:
            return convert(self._dataset[torch.from_numpy(rows)])
        with preserve_generators():
            seed_generators(seed or 0)
            if self._is_tensors:
                batch = convert(self._dataset[torch.from_numpy(rows)])
            else:
                batch = convert((self._collate or default_collate)([self._dataset[row] for row in rows.tolist()]))
            if not self._augment or seed is None:
                return batch
            return self._augment(batch) if isinstance(batch, Mapping) else self._augment(*batch)


def _narrow_types(batch: Any) -> Any:
    """A float64 sample is charged as the float32 in which it is trained."""
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype == torch.float64 else tensor, batch)
