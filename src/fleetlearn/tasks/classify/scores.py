"""A classifier's loss and scores."""

import torch
from torch import Tensor
from torch.nn import functional

from fleetlearn.learning.metrics import Metric


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float()


def _hits_and_totals(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([labels.bincount(hits, logits.shape[1]) for hits in (accuracy(logits, labels), None)])


BALANCED_ACCURACY = Metric(_hits_and_totals, lambda counts: (counts[0] / counts[1]).nanmean())
"""The mean of the accuracies on each class that the test set holds."""
