"""The training jobs, as fleetlearn's settings and as a file that holds the same data and weights for the peers."""

import dataclasses
import uuid
from pathlib import Path
from typing import Any

import models
import numpy as np
import torch
from peer import BATCH_SIZE, STEPS
from scipy.ndimage import gaussian_filter

from fleetlearn.experiment.loading import Source
from fleetlearn.experiment.run import prepare
from fleetlearn.progress import silent

TRAIN, TEST = 60_000, 2_000
REDUCED_ROUND_COUNTS = (1, 2, 3, 5, 10, 15, 20, 30, 50, 100)
"""The round counts for slow peers on a GPU: a fixed set, so that their traffic can be recorded on another host."""


@dataclasses.dataclass(frozen=True)
class Job:
    model: str
    client_count: int
    round_count: int
    learning_rate: float = 0.05
    flower_round_count: int = 5
    """Flower is too slow to run all rounds."""
    mflop: float = 0
    """To train on one sample: two for each multiplication, in the forward pass and in the backward passes needed."""
    device: str = "cpu"

    def count_samples(self, round_count: int) -> int:
        return self.client_count * round_count * STEPS * BATCH_SIZE

    def list_round_counts(self) -> list[int]:
        return [*(count for count in REDUCED_ROUND_COUNTS if count < self.round_count), self.round_count]


CPU_JOBS = {
    "S": Job("mlp", 100, 100, mflop=(2 * 2 * 784 * 64 + 3 * 2 * 640) / 1e6),
    "C": Job("cnn", 32, 25, mflop=(2 * 2 * 784 * 144 + 3 * 2 * (196 * 4608 + 15680)) / 1e6),
    "driving": Job("Waypoints", 32, 60, 0.01),
    "resnet": Job("resnet", 16, 20),
    "gru": Job("Gru", 16, 25, 0.3),
    "transformer": Job("Transformer", 16, 25),
    "mixer": Job("Mixer", 16, 25),
    "crnn": Job("Crnn", 16, 20, 0.1),
}
GPU_JOBS = {
    "S": Job("mlp", 100, 200, device="cuda"),
    "C": Job("cnn", 32, 200, device="cuda"),
    "gru": Job("Gru", 32, 200, 0.3, device="cuda"),
    "transformer": Job("Transformer", 32, 200, device="cuda"),
    "resnet": Job("resnet", 32, 200, device="cuda"),
    "resnet18": Job("resnet18", 32, 20, device="cuda"),
}


def build_settings(job: Job, round_count: int, directory: Path) -> dict[str, Any]:
    data = directory / f"images-{job.client_count}.npz"
    if job.model != "Waypoints" and not data.exists():
        x, y = _generate_images()
        is_test = np.arange(len(y)) >= TRAIN
        np.savez(data, x=x, y=y, split=is_test, node=np.where(is_test, -1, np.arange(len(y)) % job.client_count))
    task = {"name": "classify", "data": str(data), "model": f"{models.__file__}:{job.model}", "split": "given"}
    training = {
        "optimizer": "sgd",
        "learning_rate": job.learning_rate,
        "batch_size": BATCH_SIZE,
        "schedule": "constant",
    }
    return {
        "duration": round_count * STEPS,
        "world.vehicles": job.client_count,
        **{f"task.{key}": value for key, value in ({"drive_s": 180} if job.model == "Waypoints" else task).items()},
        **{f"training.{key}": value for key, value in training.items()},
        "training.device": job.device,
        "evaluation.every_s": round_count * STEPS,
        "evaluation.samples": 1,
        "methods.fedavg.round_s": STEPS,
    }


def write_job_file(job: Job, directory: Path) -> Path:
    """Write the data and initial weights for the peers. This also records the job's traffic in the cache."""
    settings = build_settings(job, job.round_count, directory) | {"training.device": "cpu"}
    task = prepare(Source("city", settings).scenario(), 0, silent)[1]
    train, test, weights = task.problem.train, task.problem.test, task.problem.model.state_dict()
    if job.model == "Waypoints":
        train, test = (dataclasses.replace(store, packed=False) for store in (train, test))
        weights["patches.weight"] = weights["patches.weight"].view(4, 4, 8, 16).permute(3, 2, 0, 1).contiguous()
    clients = [[*inputs, targets] for inputs, targets in map(train.batch, task.holdings)]
    inputs, targets = test.batch(np.arange(len(test.groups)))
    stored = {"clients": clients, "test": [*inputs, targets], "weights": weights, "model": job.model}
    path = directory / f"job-{uuid.uuid4()}.pt"  # The peers cache a job by its path.
    torch.save(stored | {"learning_rate": job.learning_rate, "device": job.device}, path)
    return path


def _generate_images() -> tuple[np.ndarray, np.ndarray]:
    """28 x 28 grey images: one of ten smooth patterns, under heavy noise."""
    rng = np.random.default_rng(0)
    patterns = gaussian_filter(rng.normal(size=(10, 28, 28)), (0, 2, 2))
    y = rng.integers(10, size=TRAIN + TEST)
    x = 30 + 140 * patterns[y] + 100 * rng.standard_normal((len(y), 28, 28), np.float32)
    return x.clip(0, 255).astype(np.uint8)[..., None], y
