"""Scoring the fleet's models on held-out data, which no method can reach."""

import math

import numpy as np
import torch
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.learning.evaluation import count_scores
from fleetlearn.learning.metrics import DatasetMetric, as_metric, divide_sums
from fleetlearn.learning.trainer import FleetTrainer

_JOB_SAMPLES, _NODES_AT_ONCE = 1024, 256


class Scorer:
    def __init__(self, trainer: FleetTrainer, own_tests: list[Array] | None) -> None:
        self._trainer = trainer
        self.names = ["loss", *trainer.problem.metrics]
        order = np.random.default_rng(0).permutation(len(trainer.problem.test.groups))
        rank = np.argsort(order)
        self._common = order
        self._trained = 0.0, 0
        self._own = own_tests and [tests[np.argsort(rank[tests])] for tests in own_tests]

    def score(self, nodes: list[int], most_samples: int | None) -> Array:
        """Each node's mean of each measure, as `nodes x names`.

        Given `most_samples`, the nodes take turns through the test set, so that their mean still covers it.
        """
        if not self._own and self._trainer.are_models_equal(nodes):
            # One model stands for all, and takes all their turns.
            return self._score([nodes[0]], most_samples and most_samples * len(nodes)).repeat(len(nodes), axis=0)
        # A few hundred at a time, or their small counts would lie scattered over memory that could be used again.
        firsts = range(0, len(nodes), _NODES_AT_ONCE)
        return np.concatenate([self._score(nodes[n : n + _NODES_AT_ONCE], most_samples, n) for n in firsts])

    def diagnose(self, nodes: list[int]) -> dict[str, float]:
        """The mean loss of the steps since the last call, and how far the models are from their mean."""
        loss, steps = self.take_training()
        models = [self._trainer.weights[node, self._trainer.schema.shared_trainable] for node in nodes]
        mean = torch.zeros_like(models[0])
        for model in models:
            mean += model
        mean /= len(models)
        spread = torch.stack([torch.dist(model, mean) for model in models]).square().mean().sqrt()
        return {"training_loss": loss / steps if steps else math.nan, "disagreement": float(spread / mean.norm())}

    def take_training(self) -> tuple[float, int]:
        """The summed loss and the number of the steps since the last call."""
        learners, before = self._trainer.learners, self._trained
        self._trained = sum(each.loss_total for each in learners), sum(each.steps_taken for each in learners)
        return self._trained[0] - before[0], self._trained[1] - before[1]

    def _score(self, nodes: list[int], most_samples: int | None, first_turn: int = 0) -> Array:
        trainer, metrics = self._trainer, self._trainer.problem.metrics.values()
        finishers = [
            divide_sums,
            *(Tensor.item if isinstance(m, DatasetMetric) else as_metric(m).score for m in metrics),
        ]
        is_divisible = trainer.device == "cpu" and not any(isinstance(metric, DatasetMetric) for metric in metrics)
        turns, tasks = [], []
        for turn, node in enumerate(nodes):
            ids = self._own[node] if self._own else self._common
            if most_samples and most_samples < len(ids):
                ids = ids.take((first_turn + turn) * most_samples + np.arange(most_samples), mode="wrap")
            for part in np.split(ids, range(_JOB_SAMPLES, len(ids), _JOB_SAMPLES) if is_divisible else []):
                turns.append(turn)
                tasks.append(trainer.create_task(count_scores, node, part, cost=len(part)))
        counts: list[list[list[Tensor]]] = [[] for _ in nodes]
        for turn, result in zip(turns, trainer.pool.run_tasks(tasks), strict=True):
            counts[turn].append(result)
        totals = [[torch.stack(parts).sum(0) for parts in zip(*own, strict=True)] for own in counts]
        return np.array(
            [[float(finish(total)) for finish, total in zip(finishers, own, strict=True)] for own in totals]
        )
