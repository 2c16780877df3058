import importlib
import importlib.util
import sys
import types
from unittest import mock

import pytest
import torch
from torch import nn

import fleetlearn
from fleetlearn.learning.grouping import find_groups


@pytest.fixture(scope="module")
def reference():
    """pytorch-ood's detector alone: the package's other parts need torchvision."""
    if not (spec := importlib.util.find_spec("pytorch_ood")):
        pytest.skip("pytorch-ood is not installed; `make install` adds it")
    package = importlib.util.module_from_spec(spec)
    detector = types.ModuleType("pytorch_ood.detector")
    detector.__path__ = [f"{package.__path__[0]}/detector"]
    with mock.patch.dict(sys.modules, {"pytorch_ood": package, "pytorch_ood.utils": mock.Mock()}):
        sys.modules["pytorch_ood.detector"] = detector
        return importlib.import_module("pytorch_ood.detector.fdbd").fDBD


class HeadDeclaredFirst(nn.Module):
    def __init__(self, encoder, head):
        super().__init__()
        self.head, self.encoder = head, encoder

    def forward(self, x):
        return self.head(self.encoder(x)).flatten(1)


@pytest.mark.parametrize("whole", [nn.Sequential, HeadDeclaredFirst])
@pytest.mark.parametrize(("classes", "bias"), [(2, True), (10, True), (43, False)])
def test_scores_agree_with_pytorch_ood(reference, whole, classes, bias):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 20), nn.Dropout())
    head, training, inputs = nn.Linear(20, classes, bias), torch.randn(600, 3, 8, 8), 2 * torch.randn(300, 3, 8, 8)
    model = whole(encoder, head)
    ours = fleetlearn.Fdbd(model, training).scores(inputs)
    assert all(layer.training for layer in model.modules())
    with torch.no_grad():
        theirs = reference(encoder.eval(), head).fit_features(encoder(training)).predict(inputs)
    torch.testing.assert_close(ours, -theirs * (classes - 1), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "layers",
    [[nn.Linear(4, 3), nn.Softmax(1)], [nn.Linear(4, 3), nn.ReLU(inplace=True)], [nn.Linear(4, 1)], [nn.Identity()]],
)
def test_a_model_that_does_not_end_in_a_linear_classifier_is_refused(layers):
    with pytest.raises(fleetlearn.InputError, match=r"last nn\.Linear"):
        fleetlearn.Fdbd(nn.Sequential(*layers), torch.linspace(-9, 9, 40).view(10, 4))


def test_groups_are_found_from_rows_of_any_scale():
    kind = {0: "a", 1: "b", 4: "a", 5: "c", 7: "b"}
    apart = {"ab": 0.5, "ac": 0.5, "bc": 0.2}
    scores = {
        i: {j: (i + 1) * (1 - apart.get("".join(sorted(kind[i] + kind[j])), 0.01 * (i != j))) for j in kind}
        for i in kind
    }
    assert find_groups(scores, None, 0.1) == find_groups(scores, 3, 0.9) == [[0, 4], [1, 7], [5]]
    assert find_groups(scores, 2, 0.1) == find_groups(scores, None, 0.3) == [[0, 4], [1, 5, 7]]
    assert find_groups(scores, 9, 0.1) == [[node] for node in kind]
