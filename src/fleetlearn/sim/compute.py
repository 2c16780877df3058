"""The work on models that nodes ask for at one instant, done together on the workers, in no simulated time."""

import asyncio
from collections.abc import Callable
from typing import Any

from fleetlearn.learning.fleet_models import ModelWork
from fleetlearn.learning.worker_pool import WorkerPool
from fleetlearn.runtime.loop import resolve
from fleetlearn.sim.clock import VirtualLoop


class Compute:
    def __init__(self, loop: VirtualLoop, pool: WorkerPool) -> None:
        self._loop, self._pool = loop, pool
        self._waiting: list[tuple[ModelWork[Any], asyncio.Future[Any]]] = []
        loop.when_idle(self._run)

    def submit[Result](self, job: Callable[[], Result]) -> asyncio.Future[Result]:
        assert isinstance(job, ModelWork)
        self._waiting.append((job, self._loop.create_future()))
        return self._waiting[-1][1]

    def _run(self) -> bool:
        waiting, self._waiting = self._waiting, []
        if waiting:
            results = self._pool.run_tasks([job.create_task() for job, _ in waiting])
            for (_, future), result in zip(waiting, results, strict=True):
                resolve(future, result)
        return bool(waiting)
