"""The job in BlazeFL. Usage: with_blazefl.py threads|processes WORKER_COUNT BUFFER_DEVICE

BlazeFL starts a new pool in every round. To exclude worker start-up from its time, it gets one persistent pool here,
whose workers keep their data and model. The buffers that carry weights are also allocated only once.
"""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from types import SimpleNamespace

import peer
import torch
from blazefl.contrib import FedAvgBaseServerHandler
from blazefl.core import ProcessPoolClientTrainer, SHMHandle, ThreadPoolClientTrainer, client_trainer
from torch import Tensor, multiprocessing, nn

worker_state = threading.local()


def load_weights(tensors: list[Tensor], weights: Tensor) -> None:
    torch._foreach_copy_(tensors, weights.to(tensors[0].device).split([tensor.numel() for tensor in tensors]))


def get_flat_state(model: nn.Module) -> list[Tensor]:
    return [tensor.view(-1) for tensor in peer.get_float_state(model)]


def initialize_worker(barrier: threading.Barrier) -> None:
    worker_state.barrier = barrier


def prepare_worker(path: str) -> None:
    """Load the job and its kernels. The barrier ensures that each worker gets exactly one call."""
    job = worker_state.job = peer.load_job(path)
    model = worker_state.model = job.create_model()
    worker_state.optimizer = torch.optim.SGD(model.parameters(), lr=job.learning_rate)
    worker_state.tensors, worker_state.mapped_buffers = get_flat_state(model), {}
    job.train_client(0, model, worker_state.optimizer)
    job.synchronize_device()
    worker_state.barrier.wait()


def train_client(client_id: int, weights: Tensor) -> Tensor:
    load_weights(worker_state.tensors, weights)
    worker_state.job.train_client(client_id, worker_state.model, worker_state.optimizer)
    return torch.cat(worker_state.tensors)


class ThreadTrainer(ThreadPoolClientTrainer):
    def __init__(self, worker_count: int) -> None:
        self.num_parallels, self.device_count, self.stop_event = worker_count, 1, threading.Event()
        self.pool = ThreadPoolExecutor(worker_count, "", initialize_worker, (threading.Barrier(worker_count),))
        persistent_pool = SimpleNamespace(submit=self.pool.submit, shutdown=lambda **_: None)
        client_trainer.ThreadPoolExecutor = lambda **_: persistent_pool

    def prepare_job(self, job: peer.Job, _weights: Tensor) -> None:
        list(self.pool.map(prepare_worker, [job.path] * self.num_parallels))

    def worker(self, cid: int, device: str, payload: Tensor, stop_event: object) -> Tensor:
        return train_client(cid, payload)


class ProcessTrainer(ProcessPoolClientTrainer):
    def __init__(self, worker_count: int) -> None:
        self.num_parallels, self.device_count = worker_count, 1
        # A picklable no-op. BlazeFL's default, a manager's Event, opens a connection for each client.
        self.stop_event = SimpleNamespace(set=tuple, clear=tuple)
        context = multiprocessing.get_context("spawn")
        self.pool = context.Pool(worker_count, initialize_worker, (context.Barrier(worker_count),))
        persistent_pool = SimpleNamespace(apply_async=self.pool.apply_async, close=tuple, join=tuple, terminate=tuple)
        multiprocessing.Pool = lambda **_: persistent_pool

    def prepare_job(self, job: peer.Job, weights: Tensor) -> None:
        self.pool.map(prepare_worker, [job.path] * self.num_parallels, chunksize=1)
        self.buffers = itertools.cycle([weights.clone().share_memory_() for _ in job.clients])

    def get_client_config(self, cid: int) -> int:
        return cid

    def prepare_uplink_package_buffer(self) -> Tensor:
        return next(self.buffers)

    def convert_buffer_to_uplink(self, buffer: Tensor) -> Tensor:
        return buffer

    @staticmethod
    def worker(config: int, payload: Tensor, device: str, stop_event: object, *, shm_buffer: Tensor) -> SHMHandle:
        worker_state.mapped_buffers[config] = payload, shm_buffer  # PyTorch reuses a mapping while it is referenced.
        shm_buffer.copy_(train_client(config, payload))
        worker_state.job.synchronize_device()
        return SHMHandle()


@lru_cache(maxsize=1)
def prepare_job(job: peer.Job) -> Tensor:
    """Prepare the workers, and return the buffer for the global weights."""
    weights = torch.cat(get_flat_state(job.model)).to(BUFFER_DEVICE)
    trainer.device = job.device
    trainer.prepare_job(job, weights)
    return weights


def run_fedavg(job: peer.Job, round_count: int) -> None:
    tensors, client_ids = get_flat_state(job.model), list(range(len(job.clients)))
    weights = prepare_job(job).copy_(torch.cat(tensors))
    job.start_timer()
    for _ in range(round_count):
        trainer.cache = []
        trainer.local_process(weights, client_ids)
        weights.copy_(FedAvgBaseServerHandler.aggregate(trainer.cache, [1] * len(client_ids)))
        job.synchronize_device()
    load_weights(tensors, weights)
    job.send_response()


if __name__ == "__main__":
    POOL_TYPE, WORKER_COUNT, BUFFER_DEVICE = sys.argv[1:]
    multiprocessing.set_sharing_strategy("file_system")  # avoids a handshake for each tensor sent
    trainer = {"threads": ThreadTrainer, "processes": ProcessTrainer}[POOL_TYPE](int(WORKER_COUNT))
    peer.serve_requests(run_fedavg)
