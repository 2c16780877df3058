"""Scoring weights on a node's validation samples, and the criteria for a collapsed model."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.learning.memory_order import make_contiguous
from fleetlearn.learning.problem import Problem
from fleetlearn.tasks.classify.scores import accuracy
from fleetlearn.tasks.user_models import copy_for_evaluation

BATCH_SIZE = 64
# Under non-IID data, a valid model can have many times the uniform loss on classes that it has not seen.
_MAX_LOSS_RATIO = 100
_STANDARD_ERRORS = 3


class Scores(NamedTuple):
    loss: float
    accuracy: float
    uniform_loss: float
    """The loss of equal probabilities for all classes."""
    is_constant: bool
    """Whether every sample gets the same class."""
    sample_count: int

    @property
    def is_informative(self) -> bool:
        return not self.is_constant and self.loss < self.uniform_loss

    def has_exploded(self, reference_loss: float = 0) -> bool:
        """Return True if the loss is not finite, or far above both `reference_loss` and the uniform loss."""
        return not math.isfinite(self.loss) or self.loss > _MAX_LOSS_RATIO * max(self.uniform_loss, reference_loss)

    def has_degraded(self, reference: Scores) -> bool:
        """Return True if the model is no better than a guess, and significantly less accurate than `reference`."""
        max_standard_error = 0.5 / math.sqrt(self.sample_count)
        is_less_accurate = reference.accuracy - self.accuracy > _STANDARD_ERRORS * max_standard_error
        return is_less_accurate and not self.is_informative


class Validator:
    """Evaluates a plain module, as the application does, on samples of `problem.test`."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self.module = problem, copy_for_evaluation(problem.model)

    @torch.no_grad()
    def compute_scores(self, weights: Mapping[str, Tensor], ids: Array) -> Scores:
        self.module.load_state_dict(weights)
        loss, correct_count, predicted_classes = 0.0, 0.0, set[int]()
        for start in range(0, len(ids), BATCH_SIZE):
            inputs, targets = self._problem.test.batch(ids[start : start + BATCH_SIZE])
            outputs = self.module(*make_contiguous(inputs))
            loss += float(self._problem.criterion.function(outputs, targets).sum())
            correct_count += float(accuracy(outputs, targets).sum())
            predicted_classes.update(outputs.argmax(-1).tolist())
        uniform_loss = math.log(outputs.shape[-1])
        return Scores(loss / len(ids), correct_count / len(ids), uniform_loss, len(predicted_classes) == 1, len(ids))
