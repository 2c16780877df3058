"""Scores of a model on held-out data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fleetlearn.learning.concatenation import SampleAxes
from fleetlearn.learning.loss import LossTerms

type PerSample = Callable[[Tensor, Tensor], Tensor]
"""One value for each sample, from the model's outputs and the targets."""


@dataclass(frozen=True)
class Metric:
    """A score that is no mean over samples, such as mIoU."""

    count: Callable[[Tensor, Tensor], Tensor]
    """From a batch's outputs and targets: a tensor of one fixed shape, which is summed over the batches."""
    score: Callable[[Tensor], Tensor | float]
    """From that sum."""


@dataclass(frozen=True)
class DatasetMetric:
    """A score that needs the outputs and targets of the whole test set at once, such as mAP."""

    compute: Callable[[Any, Any], Tensor | float]
    sample_axes: SampleAxes = field(default_factory=dict)
    """Those of the pair `(outputs, targets)`."""


def sum_terms(terms: LossTerms) -> Tensor:
    """Return the weighted sum and the total weight, whose ratio is the mean."""
    weights = terms.weights.double()
    return torch.stack([(terms.values.double().where(weights != 0, 0) * weights).sum(), weights.sum()])


def divide_sums(sums: Tensor) -> Tensor:
    return sums[0] / sums[1]


def as_metric(measure: Metric | PerSample) -> Metric:
    if isinstance(measure, Metric):
        return measure

    def count(outputs: Tensor, targets: Tensor) -> Tensor:
        values = measure(outputs, targets).flatten()
        return sum_terms(LossTerms(values, torch.ones_like(values)))

    return Metric(count, divide_sums)
