"""Schedules every node's training steps.

Steps are deferred until `advance` is called. Whoever reads or changes a learner or its weights calls it
first, so each step sees the data and settings that held at its own time.
"""

from collections.abc import Callable, Hashable
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fleetlearn.errors import InputError
from fleetlearn.learning.backends.job import TrainingJob
from fleetlearn.learning.batch import get_attributes, has_plain_attributes, list_overrides, set_attributes
from fleetlearn.learning.fleet_models import FleetModels
from fleetlearn.learning.learner import TICK_TOLERANCE, Learner
from fleetlearn.learning.modules.module_state import is_plain_data
from fleetlearn.learning.optimizer import Optimizer, flatten_gradients
from fleetlearn.learning.problem import Problem
from fleetlearn.learning.settings import TrainingSettings
from fleetlearn.learning.worker_pool import Task
from fleetlearn.learning.workers import Workers

_MAX_PENDING_INDICES = 4_000_000

type Block = tuple[slice, range]
"""Consecutive nodes that train alike, and their ticks."""


class FleetTrainer(FleetModels):
    def __init__(
        self,
        problem: Problem,
        learners: list[Learner],
        settings: TrainingSettings,
        duration_s: float,
        workers: Workers,
        probe_problem: Problem | None = None,
    ) -> None:
        super().__init__(problem, learners, settings, duration_s, workers, probe_problem)
        self._duration_s = duration_s
        self._speeds = {learner.steps_per_second: learner for learner in learners}.values()
        self._has_objective = [bool(list_overrides(learner.objective)) for learner in learners]
        self._max_step_count = max(1, _MAX_PENDING_INDICES // (settings.batch_size * len(learners)))
        self.skip_to(0.0)

    @property
    def samples_trained(self) -> int:
        return self.settings.batch_size * sum(learner.steps_taken for learner in self.learners)

    def advance(self, time_s: float) -> None:
        """Take every step that falls at or before `time_s`."""
        if self._due_s > time_s:
            return
        blocks = self._list_blocks(time_s)
        while blocks:
            current = [(nodes, ticks[: self._max_step_count]) for nodes, ticks in blocks]
            losses = self.pool.run_tasks([self._create_block_task(_train_block, block) for block in current])
            self.backend.finish_jobs()
            self._record_losses(current, losses)
            blocks = [(nodes, rest) for nodes, ticks in blocks if (rest := ticks[self._max_step_count :])]
        self.skip_to(time_s)

    def skip_to(self, time_s: float) -> None:
        self._time_s = time_s
        self._due_s = min(
            (learner.ticks_by(self._time_s) + 1 - TICK_TOLERANCE / 2) / learner.steps_per_second
            for learner in self._speeds
        )

    def learning_rate(self, learner: Learner, tick: int) -> float:
        span_s = (tick - 1) / learner.steps_per_second, tick / learner.steps_per_second
        return learner.learning_rate * self.settings.rate_share(*span_s, self._duration_s)

    def _list_blocks(self, until_s: float) -> list[Block]:
        ticks_by_speed = {
            learner.steps_per_second: range(learner.ticks_by(self._time_s) + 1, learner.ticks_by(until_s) + 1)
            for learner in self._speeds
        }

        def get_key(node: int) -> tuple[range, Hashable]:
            learner = self.learners[node]
            ticks = ticks_by_speed[learner.steps_per_second]
            if not (learner.steps_allowed and len(learner.holding.samples)):
                return range(0), None
            ticks = ticks if learner.steps_allowed >= len(ticks) else ticks[: int(learner.steps_allowed)]
            rates = learner.steps_per_second, learner.learning_rate
            objective = (id(learner.objective), frozenset(learner.state)) if self._has_objective[node] else None
            return ticks, (node // self.backend.block_size, rates, objective)

        groups = [(ticks, list(nodes)) for (ticks, _), nodes in groupby(range(len(self.learners)), get_key) if ticks]
        return [(slice(nodes[0], nodes[-1] + 1), ticks) for ticks, nodes in groups]

    def _create_block_task(self, function: Callable[..., Any], block: Block) -> Task:
        nodes, ticks = block
        learners, shape = self.learners[nodes], (len(ticks), self.settings.batch_size)
        indices = np.stack([learner.holding.pick(learner.batches.random(shape)) for learner in learners], 1)
        seeds = np.stack([learner.dropout.bit_generator.random_raw(len(ticks)) for learner in learners], 1) >> 1
        states: list[dict[str, Any]] = [{}] * len(learners)
        attributes = None
        if self._has_objective[nodes.start]:
            states = [learner.state for learner in learners]
            if self.pool.worker_count > 1:
                states = [{k: v if is_plain_data(v) else None for k, v in state.items()} for state in states]
                attributes = get_attributes(learners[0].objective)
        rates = [self.learning_rate(learners[0], tick) for tick in ticks]
        job = TrainingJob(nodes, indices, seeds, rates, [tick / learners[0].steps_per_second for tick in ticks], states)
        task = self.create_task(function, nodes.start, job, attributes, cost=len(ticks) * (len(learners) + 1))
        if attributes is None or has_plain_attributes(learners[0].objective):
            return task
        if task.affinity is None:
            return task._replace(affinity=0)
        raise InputError(
            f"{type(learners[0].objective).__name__} changes training, and keeps an object in an attribute, which "
            "worker processes cannot follow. Keep tensors and numbers with node.remember, or use --jobs 1."
        )

    def _record_losses(self, blocks: list[Block], losses: list[Tensor]) -> None:
        totals = iter(torch.cat(losses).tolist())
        for nodes, ticks in blocks:
            for learner in self.learners[nodes]:
                learner.loss_total += next(totals)
                learner.steps_taken += len(ticks)
                learner.steps_allowed -= len(ticks)


class PooledTrainer(FleetTrainer):
    """One model, whose every step is on the batches of all the nodes that have a tick then."""

    uses_graphs = False

    def advance(self, time_s: float) -> None:
        while (tick_s := self._due_s) <= time_s:
            if blocks := self._list_blocks(tick_s):
                self._take_pooled_step(blocks)
            self.skip_to(tick_s)

    def _take_pooled_step(self, blocks: list[Block]) -> None:
        results = self.pool.run_tasks([self._create_block_task(_sum_gradients, block) for block in blocks])
        losses, sums, has_gradients = zip(*results, strict=True)
        self._record_losses(blocks, list(losses))
        nodes = [node for block, _ in blocks for node in range(block.start, block.stop)]
        statistics = slice(self.schema.trainable.stop, None)
        self.weights[0] = self.weights[nodes[0]].clone()  # A forward pass may have set weights, as ActNorm does.
        self.weights[0, statistics] = self.weights[:, statistics][torch.tensor(nodes)].mean(0)
        mean = torch.stack(sums).sum(0) / len(nodes)
        gradients = [
            slot.view(mean) if any(flags) else None
            for slot, *flags in zip(self.schema.trainable_slots, *has_gradients, strict=True)
        ]
        rate = self.learning_rate(self.learners[nodes[0]], blocks[0][1][0])
        Optimizer(self.schema, self.settings, self.state[:1]).take_step(gradients, rate)
        self.weights[1:] = self.weights[0].clone()


def _train_block(models: FleetModels, node: int, job: TrainingJob, attributes: list[dict[str, Any]] | None) -> Tensor:
    set_attributes(objective := models.learners[node].objective, attributes)
    return models.backend.train_block(models.state[job.nodes], job, objective)


def _sum_gradients(
    models: FleetModels, node: int, job: TrainingJob, attributes: list[dict[str, Any]] | None
) -> tuple[Tensor, Tensor, list[bool]]:
    """Return each node's loss, the sum of their gradients as one row, and which parameters have a gradient."""
    set_attributes(objective := models.learners[node].objective, attributes)
    result = models.backend.compute_gradients(models.state[job.nodes], job, objective)
    sums = [None if gradient is None else gradient.sum(0, keepdim=True) for gradient in result.gradients]
    return (
        result.losses,
        flatten_gradients(models.schema, sums, models.weights[:1]),
        [each is not None for each in sums],
    )
