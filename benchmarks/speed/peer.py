"""Code shared by the peers' scripts: the job and the request loop. It needs only PyTorch, and runs on Python 3.11."""

import json
import sys
import time
from collections.abc import Callable
from functools import lru_cache

import models
import torch
from torch import Tensor, nn
from torch.nn import functional

STEPS, BATCH_SIZE = 5, 32
RESPONSE_PREFIX = "response: "


class Job:
    """A job's data, as floats in the device's memory, and one model."""

    def __init__(self, path: str) -> None:
        stored = torch.load(path, mmap=True, weights_only=True)
        self.path = path
        self.device: str = stored["device"]
        self.learning_rate: float = stored["learning_rate"]
        self.model_name: str = stored["model"]
        self.initial_weights: dict[str, Tensor] = stored["weights"]
        self.test, *self.clients = (
            [tensor.to(self.device) for tensor in dataset] for dataset in (stored["test"], *stored["clients"])
        )
        for tensor in (tensor for client in self.clients for tensor in client):
            tensor.sum()  # Page in the memory-mapped file.
        self.model = self.create_model()

    def create_model(self) -> nn.Module:
        model = getattr(models, self.model_name)((1, 28, 28), 10).to(self.device)
        model.load_state_dict(self.initial_weights)
        return model

    def sample_batches(self, client_id: int) -> list[Tensor]:
        """Return the inputs and targets of one round's batches, concatenated."""
        indices = torch.randint(len(self.clients[client_id][0]), (STEPS * BATCH_SIZE,), device=self.device)
        return [tensor.index_select(0, indices) for tensor in self.clients[client_id]]

    def train_client(self, client_id: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        for batch in zip(*(tensor.split(BATCH_SIZE) for tensor in self.sample_batches(client_id)), strict=True):
            optimizer.zero_grad()
            compute_loss(model, *batch).backward()
            optimizer.step()

    def synchronize_device(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def start_timer(self) -> None:
        self.synchronize_device()
        self._start_s = time.perf_counter()

    @torch.no_grad()
    def send_response(self) -> None:
        """Evaluate `model`, then print its score and the seconds since `start_timer`."""
        *inputs, targets = self.test
        self.model.eval()
        batches = zip(*(tensor.split(250) for tensor in inputs), strict=True)
        outputs = torch.cat([self.model(*batch) for batch in batches])
        scores = (outputs - targets).abs() if targets.is_floating_point() else (outputs.argmax(1) == targets).float()
        response = {"score": float(scores.mean()), "seconds": time.perf_counter() - self._start_s}
        print(RESPONSE_PREFIX + json.dumps(response), flush=True)


def compute_loss(model: nn.Module, *batch: Tensor) -> Tensor:
    *inputs, targets = batch
    return (functional.l1_loss if targets.is_floating_point() else functional.cross_entropy)(model(*inputs), targets)


def get_float_state(model: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers that FedAvg averages. They share storage with `model`."""
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


@lru_cache(maxsize=1)
def load_job(path: str) -> Job:
    torch.set_num_threads(1)
    return Job(path)


def serve_requests(run_fedavg: Callable[[Job, int], None]) -> None:
    """Call `run_fedavg(job, round_count)` from the initial weights, for each JSON request on standard input."""
    for line in sys.stdin:
        request = json.loads(line)
        job = load_job(request["path"])
        torch.set_num_threads(request["thread_count"])
        job.model.train().load_state_dict(job.initial_weights)
        run_fedavg(job, request["round_count"])
