"""Losses and metrics that read the model or keep state, against a plain loop."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fleetlearn

INPUTS, LABELS = torch.linspace(-1, 1, 24).view(4, 6).sin(), torch.arange(4) % 3


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))


def penalise_parameters():
    model = create_model()

    def loss(outputs, labels):
        return functional.cross_entropy(outputs, labels) + sum(weight.abs().sum() for weight in model.parameters()) / 10

    return model, loss


def penalise_hooked_features():
    model, features = create_model(), {}
    model[1].register_forward_hook(lambda _layer, _inputs, output: features.update(hidden=output))
    return model, lambda outputs, labels: functional.cross_entropy(outputs, labels) + features["hidden"].square().mean()


class WarmUpLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, outputs, labels):
        self.call_count += 1
        return functional.cross_entropy(outputs, labels) * self.call_count / 20


def run_task(small, model, loss, backend="auto", **fields):
    data = TensorDataset(INPUTS, LABELS)
    task = fleetlearn.Task(model, data, data, loss, owners=range(4), **fields)
    training = {"training.optimizer": "sgd", "training.schedule": "constant", "training.backend": backend}
    return fleetlearn.run(method="local", set=small | training | {"task.name": task, "task.data": None})


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "build", [penalise_parameters, penalise_hooked_features, lambda: (create_model(), WarmUpLoss())]
)
def test_a_loss_reads_each_nodes_own_model_and_state(small, build, backend):
    result, (model, loss) = run_task(small, *build(), backend), build()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        loss(model(INPUTS[[2] * 8]), LABELS[[2] * 8]).backward()
        optimizer.step()
    torch.testing.assert_close(result.weights(2), dict(model.state_dict()))


def test_a_metric_reads_each_nodes_own_model(small):
    model = create_model()
    result = run_task(small, model, None, metrics={"bias_norm": lambda _outputs, _labels: model[2].bias.norm()})
    expected = sum(float(result.weights(node)["2.bias"].norm()) for node in range(4)) / 4
    assert result.metrics["bias_norm"] == pytest.approx(expected) != float(model[2].bias.detach().norm())
