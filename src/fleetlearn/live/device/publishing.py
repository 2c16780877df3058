"""The model that the application reads. It is replaced whole, and only by one that passes on the node's own data."""

import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from fleetlearn.files import replacing, write_whole
from fleetlearn.learning.modules.module_state import are_tensors_equal
from fleetlearn.learning.problem import Problem
from fleetlearn.learning.samples import Holding
from fleetlearn.learning.trainer import FleetTrainer
from fleetlearn.live.device.validation import BATCH_SIZE, Scores, Validator
from fleetlearn.live.settings import PublishSettings
from fleetlearn.weight_files import read_weights, serialise_weights

MODEL, PREVIOUS = "model.safetensors", "previous.safetensors"
_MAX_DEGRADED_CHECKS = 3  # local training repairs the drop after an ordinary non-IID merge
_STRICT_CHECKS = 10  # after a rollback, so that peers with the same collapsed model roll back before it merges again
_MAX_STRICT_LOSS_RATIO = 2

log = logging.getLogger(__name__)


class Publisher:
    """Use it on the model's thread. The problem's `test` store holds the validation samples."""

    def __init__(self, folder: Path, problem: Problem, validation: Holding, settings: PublishSettings) -> None:
        self.published = self.withheld = self.recoveries = 0
        self._folder, self._problem, self._validation, self._settings = folder, problem, validation, settings
        self._validator = Validator(problem)
        self._degraded_check_count = self._remaining_strict_checks = 0

    def validate_merge(self, trainer: FleetTrainer) -> bool:
        """Return True if the merged model passes on one batch, spread evenly over the validation samples."""
        if not len(ids := self._validation.samples.ids):
            return True
        ids = ids[:: math.ceil(len(ids) / BATCH_SIZE)]
        scores = self._validator.compute_scores(trainer.get_state_dict(0), ids)
        if not (self._remaining_strict_checks or scores.has_exploded()):
            return True
        reference_loss = self._validator.compute_scores(self._standing(), ids).loss
        if self._remaining_strict_checks:
            return scores.is_informative and scores.loss <= _MAX_STRICT_LOSS_RATIO * reference_loss
        return not scores.has_exploded(reference_loss)

    def consider(self, trainer: FleetTrainer) -> dict[str, float]:
        """Publish the model if it passes, or roll it back if it has collapsed. Return its validation scores, if any."""
        self._remaining_strict_checks = max(0, self._remaining_strict_checks - 1)
        if not trainer.weights.isfinite().all():
            self._recover(trainer, "Training has diverged; lower training.learning_rate")
        if not len(ids := self._validation.samples.ids):
            return {}
        candidate = trainer.get_state_dict(0)
        standing, scores = self._standing(), self._validator.compute_scores(candidate, ids)
        if any(
            not are_tensors_equal(value, standing[name]) for name, value in candidate.items() if torch.is_tensor(value)
        ):
            reference = self._validator.compute_scores(standing, ids)
            self._degraded_check_count = self._degraded_check_count + 1 if scores.has_degraded(reference) else 0
            if scores.has_exploded(reference.loss) or self._degraded_check_count >= _MAX_DEGRADED_CHECKS:
                self._recover(trainer, f"Validation has collapsed, to a loss of {scores.loss:.4g}")
                scores, self._remaining_strict_checks = reference, _STRICT_CHECKS * reference.is_informative
            else:
                self._publish_if_better(candidate, scores, reference.loss)
        return {"loss": scores.loss, "accuracy": scores.accuracy}

    def _publish_if_better(self, candidate: Mapping[str, Tensor], scores: Scores, reference_loss: float) -> None:
        max_loss = reference_loss * (1 + self._settings.tolerance) if math.isfinite(reference_loss) else math.inf
        if scores.loss < max_loss and scores.accuracy >= self._settings.min_accuracy:
            if (self._folder / MODEL).exists():
                with replacing(self._folder / PREVIOUS) as draft:
                    os.link(self._folder / MODEL, draft)
            write_whole(self._folder / MODEL, serialise_weights(candidate), mode=0o644)
            self.published += 1
            log.info("Published a model with a loss of %.4g and an accuracy of %.3f.", scores.loss, scores.accuracy)
        else:
            self.withheld += 1

    def _standing(self) -> Mapping[str, Tensor]:
        """The published model, which the user may have rolled back, or else the starting one."""
        try:
            self._validator.module.load_state_dict(weights := read_weights(self._folder / MODEL))
        except OSError, SafetensorError, RuntimeError:
            return self._problem.model.state_dict()
        return weights

    def _recover(self, trainer: FleetTrainer, reason: str) -> None:
        log.warning("%s. Training continues from the published model.", reason)
        self._degraded_check_count = 0
        trainer.weights.copy_(trainer.schema.create_vector(self._standing()))
        for tensor in trainer.state.optimizer.values():
            tensor.zero_()
        self.recoveries += 1
