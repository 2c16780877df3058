"""The fleet on a GPU, held to the CPU's weights. Tests with "cuda" in their name need a real one."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from fleetlearn.learning.backends.selection import BackendPlan
from fleetlearn.learning.device import chosen_device
from fleetlearn.learning.problem import Problem
from fleetlearn.methods import BUILT_IN, Gossip, Local
from fleetlearn.tasks.driving.frames import FrameStore
from fleetlearn.tasks.driving.model import WaypointModel, waypoint_error_m
from tests.fleets import moving, problem, simulate
from tests.learning.emulated_device import EmulatedDevice, emulate_cuda_graphs
from tests.learning.stackable_models import DETERMINISTIC, FEATURE_COUNT, RANDOM

needs_gpu = pytest.mark.skipif(chosen_device("auto") != "cuda", reason="there is no GPU")
DEVICES = ["meta", pytest.param("cuda", marks=needs_gpu)]
MOVEMENT = moving(0, 50, (100, (0, 2), (4, 5)), duration_s=5)
SGD = {"optimizer": "sgd", "momentum": 0.5, "learning_rate": 0.05}


def create_driving_problem():
    rng = np.random.default_rng(0)
    views, speeds = rng.integers(256, size=(200, 32, 32), dtype=np.uint8), rng.random(200, np.float32)
    store = FrameStore(views, speeds, np.arange(200) % 4, rng.random((200, 5, 2), np.float32), packed=True)
    torch.manual_seed(0)
    return Problem(WaypointModel(), store, store, waypoint_error_m)


def create_problem(name):
    return create_driving_problem() if name == "driving" else problem((DETERMINISTIC | RANDOM)[name], (FEATURE_COUNT,))


def create_method(name):
    settings = {"round_s": 1, "regroup_every": 2, "coreset_size": 10, "every_s": 1}
    return BUILT_IN[name](**{key: value for key, value in settings.items() if key in BUILT_IN[name].model_fields})


def simulate_on(device, method, task, monkeypatch, training=SGD):
    """Return the simulation, and its weights on the CPU."""
    with monkeypatch.context() as patch, EmulatedDevice() if device == "meta" else nullcontext():
        patch.setattr("fleetlearn.learning.fleet_models.chosen_device", lambda _setting: device)
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        simulation = simulate(method, MOVEMENT, task=task, training=training)
        assert simulation.trainer.weights.device.type == device
        return simulation, [simulation.state_dict(node) for node in range(3)]


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "task"), [*((name, "batch norm 2d") for name in BUILT_IN), ("lbchat", "driving")])
def test_every_method_gives_the_weights_of_the_cpu(method, task, device, monkeypatch):
    expected_simulation, expected = simulate_on("cpu", create_method(method), create_problem(task), monkeypatch)
    simulation, actual = simulate_on(device, create_method(method), create_problem(task), monkeypatch)
    name = "stacked-graph" if device == "cuda" and method != "centralised" else "stacked"
    assert simulation.trainer.describe_backend() == f"{name} on {device}"
    assert simulation.curve[-1]["loss"] == pytest.approx(expected_simulation.curve[-1]["loss"], rel=1e-3)
    assert_same_weights(actual, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("task", DETERMINISTIC)
def test_every_stacked_layer_gives_the_weights_of_the_reference(task, device, monkeypatch):
    if (task, device) == ("gru", "meta"):
        pytest.skip("PyTorch's own bidirectional GRU fails on the emulated device")
    expected = simulate_on("cpu", Local(), create_problem(task), monkeypatch, SGD | {"backend": "reference"})[1]
    simulation, actual = simulate_on(device, Local(), create_problem(task), monkeypatch)
    assert "rejected" not in simulation.trainer.describe_backend()
    assert_same_weights(actual, expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("backend", ["stacked", "channels-last", "per-node"])
@pytest.mark.parametrize(("method", "optimizer"), [("gossip", "adamw"), ("proxskip", "sgd"), ("lbchat", "adam")])
def test_graphs_give_the_weights_of_the_reference(method, optimizer, backend, device, monkeypatch):
    training = {"optimizer": optimizer, "weight_decay": 0.01}
    task = create_problem("batch norm 2d")
    expected = simulate_on("cpu", create_method(method), task, monkeypatch, training | {"backend": "reference"})[1]
    if device == "cpu":
        emulate_cuda_graphs(monkeypatch)
    plan = BackendPlan(f"{backend}-graph", *((3, 1) if backend == "stacked" else (1, 2)))
    monkeypatch.setattr("fleetlearn.learning.fleet_models.select_backend", lambda *_arguments: plan)
    simulation, actual = simulate_on(device, create_method(method), task, monkeypatch, training)
    assert "rejected" not in simulation.trainer.describe_backend()
    assert_same_weights(actual, expected)


class ReadsItsLoss(Gossip):
    def loss(self, batch):
        return batch.mean() * (2 if float(batch.losses.detach().sum()) > 0 else 1)


class DrawsOnTheHost(Gossip):
    def loss(self, batch):
        return batch.mean() * (1 + random.random())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("method", [ReadsItsLoss, DrawsOnTheHost])
def test_a_method_that_a_graph_would_freeze_trains_without_one(method, device, monkeypatch):
    monkeypatch.setattr("fleetlearn.learning.fleet_models.select_backend", lambda *_: BackendPlan("stacked", 3))
    expected = simulate_on("cpu", method(), problem(), monkeypatch)[1]
    monkeypatch.setattr("fleetlearn.learning.fleet_models.select_backend", lambda *_: BackendPlan("stacked-graph", 3))
    if device == "cpu":
        emulate_cuda_graphs(monkeypatch)
    simulation, actual = simulate_on(device, method(), problem(), monkeypatch)
    assert "(rejected graphs for some steps: " in simulation.trainer.describe_backend()
    assert_same_weights(actual, expected)


@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("task", [*RANDOM, "batch norm 2d", "adaptive pooling", "embedding", "lstm"])
def test_a_seed_repeats_on_cuda(task, precision, monkeypatch):
    (simulation, first), (_, second) = (
        simulate_on("cuda", Gossip(), create_problem(task), monkeypatch, {"precision": precision}) for _ in range(2)
    )
    assert simulation.trainer.plan.name.endswith("-graph")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@needs_gpu
def test_a_graph_draws_new_dropout_masks_at_each_step_on_cuda(monkeypatch):
    def build_model():
        return nn.Sequential(nn.Linear(6, 512), nn.Dropout(0.9), nn.Linear(512, 3))

    task, training = problem(build_model), {"optimizer": "sgd", "batch_size": 1, "schedule": "constant"}
    state = simulate_on("cuda", Local(), task, monkeypatch, training)[1][0]
    changed_fraction = (state["0.bias"] != task.model[0].bias).float().mean()
    assert changed_fraction == pytest.approx(1 - 0.9**5, abs=0.08)


def test_the_emulated_device_rejects_a_host_tensor():
    with EmulatedDevice(), pytest.raises((AssertionError, RuntimeError), match=r"host tensor|device"):
        torch.ones(2).to("meta") + torch.ones(2)


def test_auto_selects_the_gpu_where_there_is_one():
    assert chosen_device("auto") == ("cuda" if torch.cuda.is_available() else "cpu")
