import pytest
import torch

import fleetlearn
from fleetlearn.learning.device import chosen_device
from fleetlearn.tasks.driving.full_size import FullSizeModel

TINY = {"duration": 4, "world.vehicles": 2, "world.cars": 0, "task.drive_s": 5, "training.batch_size": 2}


def test_it_has_resnet_18s_weights_and_the_papers_size():
    model = FullSizeModel()
    resnet_18, its_classifier, five_more_channels = 11_689_512, 513_000, 5 * 64 * 7 * 7
    assert sum(p.numel() for p in model.resnet.parameters()) == resnet_18 - its_classifier + five_more_channels
    assert sum(p.nbytes for p in model.parameters()) == pytest.approx(52e6, rel=0.01)


def test_it_leaves_nothing_on_the_cpu_when_it_is_moved():
    with torch.device("meta"):
        inputs = torch.zeros(2, 8, 192, 192), torch.zeros(2), torch.zeros(2, dtype=torch.long)
    assert FullSizeModel().to("meta")(*inputs).shape == (2, 5, 2)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_fleet_trains_it_and_is_charged_its_real_size(device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.setattr("fleetlearn.tasks.driving.frames._TEST_FRAMES", 4)
    settings = TINY | {"task.model": "resnet18", "training.device": device, "evaluation.every_s": 2}
    result = fleetlearn.run(method="fedavg", set=settings | {"methods.fedavg.round_s": 2})
    assert result.charged_model_bytes == result.model_bytes > 52e6
    assert result.curve[-1]["training_loss"] < result.curve[1]["training_loss"]


@pytest.mark.skipif(chosen_device("auto") != "cuda", reason="there is no GPU")
def test_lbchat_trains_it_on_cuda():
    settings = {"task.model": "resnet18", "world.vehicles": 8, "task.drive_s": 60, "duration": 120}
    result = fleetlearn.run("city", "lbchat", set=settings | {"training.device": "cuda"})
    assert "-graph on cuda" in result.backend and "some steps" not in result.backend
    assert result.chats > 0 and result.updates_refused == 0
    assert result.loss < 0.5 * result.curve[0]["loss"]
