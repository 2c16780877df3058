import os
import signal
from types import SimpleNamespace

import pytest
import torch
from pydantic import PrivateAttr

from fleetlearn import InputError
from fleetlearn.learning.worker_pool import Task, WorkerPool
from fleetlearn.node import Method, next_round
from tests.fleets import moving, simulate


def get_process_id(_context):
    return os.getpid()


def scale_tensor(context, tensor):
    return context * tensor


def raise_error(_context, error):
    raise error


def kill_process(_context):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def pool():
    pool = WorkerPool(2, worker_count=3)
    pool.start()
    yield pool
    pool.close()


def test_tasks_with_one_affinity_run_in_one_process(pool):
    process_ids = pool.run_tasks([Task(get_process_id, (), affinity) for affinity in range(6)])
    assert process_ids[0] == os.getpid()
    assert process_ids[:3] == process_ids[3:] and len(set(process_ids)) == 3


def test_large_strided_and_bfloat16_tensors_arrive_intact(pool):
    tensors = [torch.randn(300, 200).T, torch.randn(5).bfloat16(), torch.arange(100_000)]
    first, second = (pool.run_tasks([Task(scale_tensor, (sign * each,), 1) for each in tensors]) for sign in (1, -1))
    torch.testing.assert_close([first, second], [[factor * each for each in tensors] for factor in (2, -2)])


def test_an_error_in_a_worker_is_raised_with_its_type_and_traceback(pool):
    with pytest.raises(InputError, match="bad sample") as raised:
        pool.run_tasks([Task(raise_error, (InputError("bad sample"),), 1)])
    assert "raise_error" in raised.value.__notes__[0]


def test_a_killed_worker_raises_instead_of_blocking(pool):
    with pytest.raises(OSError, match="exited with status -9"):
        pool.run_tasks([Task(kill_process, (), 1)])


class GrowingPenalty(Method):
    _strength: float = PrivateAttr(0)

    async def run(self, node):
        while True:
            await node.remember(anchor=await node.weights())
            self._strength = node.time_s
            await next_round(node, 2)

    def loss(self, batch):
        return batch.mean() + self._strength * (batch.weights - batch.state["anchor"]).square().sum(-1)


class PenaltyInAnObject(GrowingPenalty):
    async def run(self, node):
        self._schedule = SimpleNamespace()
        while True:
            self._schedule.strength = node.time_s
            await next_round(node, 2)

    def loss(self, batch):
        return batch.mean() + self._schedule.strength * batch.weights.square().sum(-1)


class NoisyGradient(Method):
    def correct(self, gradient, batch):
        return gradient + torch.randn_like(gradient)


@pytest.mark.parametrize("method", [GrowingPenalty, PenaltyInAnObject, NoisyGradient])
def test_a_method_that_changes_training_gives_the_same_weights_in_workers(method):
    serial, parallel = (simulate(method(), moving(*[0] * 8, duration_s=8), jobs=jobs) for jobs in (1, 2))
    assert torch.equal(serial.trainer.weights, parallel.trainer.weights)
