"""Comparing a run with an ordinary PyTorch loop. Each node holds one sample, so every training batch is known."""

import copy
import csv
from dataclasses import replace

import torch
from torch.utils.data import default_collate

import fleetlearn

STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 3, 4, 0.05
SETTINGS = {
    "task.data": None,
    "duration": STEP_COUNT,
    "world.vehicles": 2,
    "training.batch_size": BATCH_SIZE,
    "training.learning_rate": LEARNING_RATE,
    "training.optimizer": "sgd",
    "training.schedule": "constant",
    "training.weight_decay": 0,
}


def run_task(small, task, method="local", jobs=1, **settings):
    return fleetlearn.run(method=method, set=small | SETTINGS | {"task.name": task} | settings, jobs=jobs)


def assert_matches_plain_loop(small, task, compute_loss, method="local", **settings):
    """`compute_loss` takes the model and a collated batch. Return node 0's model and its reported scores."""
    samples = [task.train[0], task.train[1]]
    result = run_task(small, replace(task, train=samples, owners=[0, 1]), method, **settings)
    model = copy.deepcopy(task.model).train()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        compute_loss(model, (task.collate or default_collate)(samples[:1] * BATCH_SIZE)).backward()
        optimizer.step()
    torch.testing.assert_close(result.weights(0), dict(model.state_dict()))
    row = next(csv.DictReader((result.out / "nodes.csv").read_text().splitlines()))
    return model.eval(), {name: float(row[name]) for name in ("loss", "accuracy", *task.metrics) if row.get(name)}
