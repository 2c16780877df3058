"""Forked worker processes that run functions on their copy of one context object."""

import pickle
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

from fleetlearn.forking import start_forked_process
from fleetlearn.learning.shared_channel import Channel, create_channel


class Task(NamedTuple):
    function: Callable[..., Any]
    """Importable by name. It takes the pool's context, and then `arguments`."""
    arguments: tuple[Any, ...]
    affinity: int | None = None
    """Tasks with the same value always run in the same process, and 0 is the caller's. None takes any."""
    cost: float = 1
    """Relative to the other tasks of one call."""


class WorkerPool:
    """The calling process is one of `worker_count` workers."""

    def __init__(self, context: object, worker_count: int) -> None:
        self.worker_count, self._context = worker_count, context
        self._workers: list[tuple[BaseProcess, Channel]] = []

    def start(self) -> None:
        for _ in range(self.worker_count - 1):
            local, remote = create_channel()
            self._workers.append((start_forked_process(partial(self._serve, remote, local)), local))
            remote.close()

    def close(self) -> None:
        """Later tasks run in the calling process."""
        self.worker_count = 1
        while self._workers:
            process, channel = self._workers.pop()
            process.kill()
            process.join()
            channel.close()

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        if not self._workers:
            return self._run_locally(tasks)
        local, *remote = self._assign_tasks(tasks)
        busy = [(worker, indices) for worker, indices in zip(self._workers, remote, strict=True) if indices]
        try:
            for (_, channel), indices in busy:
                channel.send([tasks[index] for index in indices])
            results = dict(zip(local, self._run_locally([tasks[index] for index in local]), strict=True))
            for worker, indices in busy:
                results.update(zip(indices, _receive_results(*worker), strict=True))
        except BaseException:
            self.close()  # Replies that are still under way would be taken for those of later tasks.
            raise
        return [results[index] for index in range(len(tasks))]

    def _run_locally(self, tasks: Sequence[Task]) -> list[Any]:
        return [task.function(self._context, *task.arguments) for task in tasks]

    def _assign_tasks(self, tasks: Sequence[Task]) -> list[list[int]]:
        loads, assigned = [0.0] * self.worker_count, [list[int]() for _ in range(self.worker_count)]
        for index in sorted(range(len(tasks)), key=lambda n: (tasks[n].affinity is None, -tasks[n].cost)):
            affinity = tasks[index].affinity
            worker = loads.index(min(loads)) if affinity is None else affinity % self.worker_count
            loads[worker] += tasks[index].cost
            assigned[worker].append(index)
        return list(map(sorted, assigned))

    def _serve(self, channel: Channel, parent_end: Channel) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and waiting for them would deadlock.
        for other in (parent_end, *(other for _, other in self._workers)):
            other.close()
        while True:
            try:
                tasks = channel.receive()
            except EOFError, ConnectionError:
                return
            try:
                channel.send(self._run_locally(tasks))
            except (Exception, SystemExit) as error:
                channel.send(_make_transferable(error))


def _receive_results(process: BaseProcess, channel: Channel) -> list[Any]:
    try:
        reply = channel.receive()
    except EOFError, ConnectionError:
        process.join()
        raise OSError(
            f"A training worker exited with status {process.exitcode}, perhaps for lack of memory. Try fewer --jobs."
        ) from None
    if isinstance(reply, BaseException):
        raise reply
    return list(reply)


def _make_transferable(error: BaseException) -> BaseException:
    note = "In a training worker:\n" + "".join(traceback.format_exception(error))
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:  # The user's exception class may take any arguments.
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
