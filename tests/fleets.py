"""Small problems, movements and simulations for tests to build on."""

import csv
import dataclasses
import io
import json
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from fleetlearn.learning.problem import Problem
from fleetlearn.learning.samples import Samples
from fleetlearn.learning.settings import TrainingSettings
from fleetlearn.learning.workers import Workers
from fleetlearn.node import Method
from fleetlearn.radio.model import Radio
from fleetlearn.radio.settings import RadioSettings
from fleetlearn.sim.fleet import NodeSpec
from fleetlearn.sim.settings import EvaluationSettings
from fleetlearn.sim.simulation import Setup, Simulation
from fleetlearn.tasks.classify.dataset import LabelledStore
from fleetlearn.tasks.classify.scores import accuracy, cross_entropy
from fleetlearn.world.movement import Movement

PER_NODE = 40


def blobs(count, shape=(6,), seed=0):
    random = np.random.default_rng(seed)
    y = np.arange(count) % 3
    centres = np.random.default_rng(99).normal(size=(3, *shape))
    return (centres[y] + random.normal(size=(count, *shape))).astype(np.float32), y


def store(x, y):
    return LabelledStore(x, np.arange(len(y)), y)


def problem(build=None, shape=(6,), samples=640, private=()):
    torch.manual_seed(0)
    model = build() if build else nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    train, test = store(*blobs(samples, shape)), store(*blobs(90, shape, seed=1))
    return Problem(model, train, test, cross_entropy, {"accuracy": accuracy}, private)


def moving(*vehicles, duration_s=30, roadside=()):
    """Each vehicle is a place on the x axis or a function of time, perhaps followed by its (first, last) stays."""
    stays, rows = [], []
    for number, vehicle in enumerate(vehicles):
        place, *spans = vehicle if isinstance(vehicle, tuple) else (vehicle,)
        for first, last in spans or [(0, duration_s)]:
            stays.append((number, first, last))
            rows += [(place(t) if callable(place) else place, 0) for t in range(first, last + 1)]
    units = np.array([(x, 0) for x in roadside], float).reshape(-1, 2)
    names = [f"v{number}" for number in range(len(vehicles))]
    return Movement(
        names, np.array(stays, int).reshape(-1, 3), np.array(rows, float).reshape(-1, 2), duration_s, roadside=units
    )


def setup(method, movement, task=None, radio=None, training=None, seed=0, nodes=None):
    """`nodes` maps a node's number to changes in its `NodeSpec`."""
    if method.roadside_units and not len(movement.roadside):
        movement = dataclasses.replace(movement, roadside=np.array([[100.0, 20]]))
    settings = RadioSettings(**{"loss": "none", **(radio or {})})
    training = TrainingSettings(**{"batch_size": 8, "learning_rate": 0.01, **(training or {})})
    specs = []
    for node in range(movement.vehicles + len(movement.roadside)):
        ids = np.arange(PER_NODE * node, PER_NODE * (node + 1) if node < movement.learners else 0)
        spec = NodeSpec(method, Samples.of(ids), training.steps_per_second, settings.bandwidth_mbps * 1e6)
        specs.append(dataclasses.replace(spec, **(nodes or {}).get(node, {})))
    evaluation = EvaluationSettings(every_s=10)
    return Setup(movement, task or problem(), specs, Radio.of(settings), training, evaluation, seed)


def run(prepared, jobs=1):
    """The finished simulation, with its ledger as `rows`."""
    file, log = io.StringIO(), io.StringIO()
    with Workers(jobs, min_work_bytes=0) as workers:
        simulation = Simulation(prepared, file, log, workers)
        simulation.run(lambda _done: None, lambda _row: None)
    simulation.log = list(map(json.loads, log.getvalue().splitlines()))
    simulation.rows = [
        {name: float(cell) if cell[:1].isdigit() else cell or None for name, cell in row.items()}
        for row in csv.DictReader(io.StringIO(file.getvalue()))
    ]
    return simulation


def simulate(method, movement, jobs=1, **options):
    return run(setup(method, movement, **options), jobs)


class Script(Method):
    """Runs a test's own coroutine on every node."""

    ideal = True
    script: Callable

    async def run(self, node):
        await self.script(node)

    async def serve(self, node):
        await self.script(node)


class Talk(Method):
    """Runs a test's own coroutine in every chat."""

    talk: Callable

    async def chat(self, node, link):
        await self.talk(node, link)


def save_blobs(path, count=300):
    x, y = blobs(count)
    np.savez(path, x=x, y=y)
    return path


def trace_text(vehicles, speed_mps=10):
    """FCD of vehicles, each (first second, last second, y), that drive east."""
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', "<fcd-export>"]
    for second in range(max(last for _, last, _ in vehicles.values()) + 1):
        lines.append(f'<timestep time="{second}.00">')
        lines += [
            f'<vehicle id="{name}" x="{1000 + speed_mps * second}" y="{y}" speed="{speed_mps}"/>'
            for name, (first, last, y) in vehicles.items()
            if first <= second <= last
        ]
        lines.append("</timestep>")
    return "\n".join([*lines, "</fcd-export>", ""])


def save_trace(path, vehicles):
    path.write_text(trace_text(vehicles))
    return path
