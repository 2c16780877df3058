"""Label noise."""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.learning.problem import Columns, Problem, Store


@dataclasses.dataclass(frozen=True)
class _Relabelled:
    store: Store
    groups: Array
    sample_bytes: int

    def batch(self, ids: Array, seed: int | None = None) -> tuple[tuple[Any, ...], Any]:
        return self.store.batch(ids, seed)[0], torch.from_numpy(self.groups[ids])

    def get_columns(self) -> Columns | None:
        if (columns := self.store.get_columns()) is None:
            return None
        tensors = (*columns.tensors, torch.from_numpy(self.groups))
        return Columns(tensors, lambda *rows: (columns.decode(*rows[:-1])[0], rows[-1]))


def with_wrong_labels(problem: Problem, ids: Array, random: np.random.Generator) -> Problem:
    """Each of these training samples gets another class, which it keeps wherever it is sent."""
    if not len(ids):
        return problem
    if legacy := problem.legacy:
        legacy = legacy._replace(problem=with_wrong_labels(legacy.problem, ids, copy.deepcopy(random)))
    store = problem.train
    targets, classes = store.batch(ids[:64])[1], store.groups.max() + 1
    if classes < 2 or not np.array_equal(targets, store.groups[ids[:64]]):
        raise InputError(
            "groups: label_noise needs a task whose targets are class numbers, in the order of the batch. Set it to 0."
        )
    labels = store.groups.copy()
    labels[ids] = (labels[ids] + random.integers(1, classes, len(ids))) % classes
    return dataclasses.replace(problem, train=_Relabelled(store, labels, store.sample_bytes), legacy=legacy)
