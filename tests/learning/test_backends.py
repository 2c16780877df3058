"""The stacked backend against a plain loop, and how a backend is selected."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

import fleetlearn
from fleetlearn.learning.backends import stacked_layers, stacked_operators
from fleetlearn.learning.backends.dropout_masks import SeededMasks
from fleetlearn.learning.backends.node_stack import open_stack
from fleetlearn.methods import Local
from tests.fleets import PER_NODE, blobs, moving, problem, simulate
from tests.learning.reference import assert_same_model, train_plainly
from tests.learning.stackable_models import DETERMINISTIC, FEATURE_COUNT, RANDOM

STEP_COUNT = 4
TRAINING = {"schedule": "constant", "optimizer": "sgd", "learning_rate": 0.1}


def train_fleet(task, node_count=12, **training):
    return simulate(Local(), moving(*[0] * node_count, duration_s=STEP_COUNT), task=task, training=TRAINING | training)


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_stacked_layers_equal_a_plain_loop(name):
    task = problem(DETERMINISTIC[name], (FEATURE_COUNT,))
    simulation = train_fleet(task, 7)
    assert (simulation.trainer.plan.name, simulation.trainer.plan.block_size > 1) == ("stacked", True)
    for node in (0, 1, 6):  # The last is alone in its block.
        indices = np.arange(node * PER_NODE, (node + 1) * PER_NODE)
        assert_same_model(simulation.state_dict(node), train_plainly(task, indices, node, [0.1] * STEP_COUNT, "sgd"))


@pytest.mark.parametrize("name", RANDOM)
def test_random_layers_pass_the_check_against_the_reference(name):
    plan = train_fleet(problem(RANDOM[name], (FEATURE_COUNT,)), 2).trainer.plan
    assert (plan.name, plan.rejected) == ("stacked", {})


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 3, 0, 2)])
def test_a_mask_has_the_shape_and_the_memory_order_of_its_input(order):
    inputs = torch.empty(2, 3, 4, 5).permute(order).contiguous().movedim((0, 1, 2, 3), order)
    with open_stack(2, SeededMasks([0, 1])) as stack:
        mask = stack.draw_mask(inputs, 0.5, 2)
    assert (mask.shape, mask[0].dim_order()) == (inputs.shape, inputs[0].dim_order())


class ScaledResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2, 6), nn.Linear(6, 3)

    def forward(self, inputs):
        return self.head(inputs + 1e-4 * self.table((inputs[:, 0] > 0).long()))


def test_a_wrong_gradient_of_one_small_parameter_rejects_the_backend(monkeypatch):
    def double_gradient(*arguments, **options):
        outputs = stacked_layers.apply_embedding(*arguments, **options)
        return 2 * outputs - outputs.detach()

    assert train_fleet(problem(ScaledResidual)).trainer.plan.name == "stacked"
    monkeypatch.setitem(stacked_operators._REPLACEMENTS, functional.embedding, double_gradient)
    plan = train_fleet(problem(ScaledResidual)).trainer.plan
    assert plan.name == "channels-last"
    assert plan.rejected["stacked"].startswith("the gradient of table.weight differs")


def test_wrong_running_statistics_reject_the_backend(monkeypatch):
    apply_batch_norm = stacked_operators._REPLACEMENTS[functional.batch_norm]
    monkeypatch.setitem(
        stacked_operators._REPLACEMENTS,
        functional.batch_norm,
        lambda *arguments, **options: apply_batch_norm(*arguments, **options | {"momentum": 0.2}),
    )
    plan = train_fleet(problem(DETERMINISTIC["batch norm 2d"], (FEATURE_COUNT,))).trainer.plan
    assert plan.rejected["stacked"].startswith("the value of layer.1.running_mean differs")


def test_a_gradient_that_is_only_rounding_error_does_not_reject_the_backend():
    task = problem(lambda: nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)))
    assert train_fleet(task).trainer.plan.name == "stacked"


class BranchesOnValues(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.mean() > 0 else -inputs)


def test_the_result_names_the_backend_and_why_a_faster_one_was_rejected(small):
    automatic, reference = (
        fleetlearn.run(method="gossip", set=small | {"task.model": BranchesOnValues(6, 3), "training.backend": backend})
        for backend in ("auto", "reference")
    )
    assert automatic.backend.startswith("per-node (rejected stacked: ")
    assert "data-dependent control flow" in automatic.backend
    assert fleetlearn.load(reference.out)[0].backend == "reference"
    assert "Training backend: per-node" in (automatic.out / "report.html").read_text()


def test_nodes_whose_batches_differ_in_shape_are_stacked_as_they_train_alone(small):
    def collate(samples):
        inputs, labels = default_collate(samples)
        return inputs[:, None].repeat(1, 1 + int(labels.sum()) % 3, 1), labels

    samples, weights = list(zip(*blobs(160), strict=True)), []
    model = nn.Sequential(nn.Linear(6, 3), nn.AdaptiveAvgPool2d((1, 3)), nn.Flatten())
    for backend in ("auto", "reference"):
        settings = {"task.name": fleetlearn.Task(model, samples, samples, collate=collate), "training.backend": backend}
        result = fleetlearn.run(method="local", set=small | settings | {"task.data": None})
        weights.append([result.weights(node) for node in range(4)])
        assert result.backend == backend.replace("auto", "stacked")
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_bfloat16_equals_a_plain_loop_under_autocast(backend):
    task, indices = problem(), np.arange(PER_NODE)
    state = train_fleet(task, precision="bfloat16", backend=backend).state_dict(0)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        expected = train_plainly(task, indices, 0, [0.1] * STEP_COUNT, "sgd")
    full_precision = train_plainly(task, indices, 0, [0.1] * STEP_COUNT, "sgd")
    error, rounding = ((state["0.weight"] - model[0].weight).norm() for model in (expected, full_precision))
    assert error < rounding / 2


@pytest.mark.parametrize("name", ["gru", "lstm", "transformer", "batch norm 2d"])
def test_bfloat16_runs_stacked(name):
    task = problem(DETERMINISTIC[name], (FEATURE_COUNT,))
    low, full = (train_fleet(task, precision=precision).trainer for precision in ("bfloat16", "float32"))
    change = (full.weights - full.schema.initial_vector()).norm()
    assert low.plan.name == "stacked"
    assert 0 < (low.weights - full.weights).norm() < 0.1 * change
