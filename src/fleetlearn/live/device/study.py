"""The half of a device that needs no network: its samples, its model, and their files."""

import asyncio
import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fleetlearn.errors import InputError
from fleetlearn.learning.distortion import augmented
from fleetlearn.learning.learner import Learner
from fleetlearn.learning.samples import Holding, Samples
from fleetlearn.learning.trainer import FleetTrainer
from fleetlearn.learning.workers import Workers
from fleetlearn.live.device.inflow import Found, Inflow
from fleetlearn.live.device.memory import Memory
from fleetlearn.live.device.publishing import Publisher
from fleetlearn.live.device.store import SampleStore
from fleetlearn.live.device.task import blank_problem, compute_handshake_digest, model_digest, storage
from fleetlearn.live.settings import NodeConfig
from fleetlearn.live.worker import ModelThread
from fleetlearn.node import Method
from fleetlearn.streams import stream

MOST_VALIDATION_SAMPLES = 2048

log = logging.getLogger(__name__)


class Study:
    def __init__(self, config: NodeConfig, name: str, method: Method, number: int, thread: ModelThread) -> None:
        task, training, folder = config.task, config.training, Path(config.folder)
        self.scores: dict[str, float] = {}
        self._thread, self._inflow = thread, Inflow(task)
        blank, none = blank_problem(task, config.seed), Samples.of(np.empty(0))
        self.store, self._held_out = (
            SampleStore(task.shape, task.pixels, len(task.classes), room)
            for room in (storage(task), min(storage(task), MOST_VALIDATION_SAMPLES))
        )
        problem = replace(blank, train=self.store.labelled, test=self._held_out.labelled)
        self._learner = Learner(
            Holding(none, self.store.room),
            method,
            training.steps_per_second,
            training.rate,
            stream(config.seed, "batches", number),
            stream(config.seed, "dropout", number),
            steps_allowed=0,
            distort=(lambda images, _time_s, seed: augmented(images, training.augment, seed))
            if training.augment
            else None,
        )
        self.trainer = FleetTrainer(problem, [self._learner], training, math.inf, Workers(1), blank)
        compute_digest = partial(model_digest, problem, samples=(task.shape, task.pixels, task.classes))
        self.digest = compute_handshake_digest(compute_digest(self.trainer.schema), problem.model, task.model)
        self._validation = Holding(none, self._held_out.room)
        self._held_out.in_use = lambda: self._validation.samples.ids
        self._memory = Memory(folder, self.trainer, self.store, compute_digest, name)
        self._publisher = Publisher(folder, problem, self._validation, config.publish)

    async def take_in_files(self) -> None:
        news = self._inflow.news()
        while found := await asyncio.to_thread(next, news, None):
            await self._thread.submit(partial(self._add, found))

    async def restore(self) -> dict[str, float]:
        """The answer is the totals of its earlier starts."""
        if (totals := await self._thread.submit(self._memory.restore)) is not None:
            log.info("Going on from the saved state, after %d steps.", self._learner.steps_taken)
        return totals or {}

    async def check(self) -> None:
        self.scores = await self._thread.submit(partial(self._publisher.consider, self.trainer))

    def validate_merge(self) -> bool:
        """Call it on the model's thread."""
        return self._publisher.validate_merge(self.trainer)

    async def save(self, totals: dict[str, float]) -> None:
        def write() -> None:
            try:
                self._memory.save(totals)
            except TypeError as error:
                raise InputError(f"The method remembers what a device cannot save. {error}") from error

        await asyncio.shield(self._thread.submit(write))

    def values(self) -> dict[str, float]:
        return {
            "steps": self._learner.steps_taken,
            "files_refused": self._inflow.files_refused,
            "models_published": self._publisher.published,
            "models_withheld": self._publisher.withheld,
            "recoveries": self._publisher.recoveries,
            "samples": len(self._learner.holding.samples),
            "validation_samples": len(self._validation.samples),
            **{f"validation_{name}": self.scores.get(name, math.nan) for name in ("loss", "accuracy")},
        }

    def _add(self, found: Found) -> None:
        for store, holding, chosen in (
            (self.store, self._learner.holding, ~found.is_held_out),
            (self._held_out, self._validation, found.is_held_out),
        ):
            x, y = found.x[chosen][-store.room :], found.y[chosen][-store.room :]
            for start in range(0, len(y), store.room // 2):
                part = slice(start, start + store.room // 2)
                holding.add(Samples.of(store.add(x[part], y[part], is_own=True)))
