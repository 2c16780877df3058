import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fleetlearn

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_fedprox_is_fedavg_until_it_pulls(small):
    method = f"{EXAMPLES}/fedprox.py:FedProx"
    unchanged, pulled = (fleetlearn.run(method=method, set=small | {"methods.FedProx.mu": mu}) for mu in (0, 10))
    assert fleetlearn.run(method="fedavg", set=small).loss == unchanged.loss != pulled.loss


@pytest.mark.parametrize(
    ("method", "links"),
    [("asynchronous.py:FedAsync", {"cellular"}), ("hierarchy.py:Hierarchy", {"cellular", "radio", "beacon"})],
)
def test_methods_with_a_cloud_beat_learning_alone_and_pay_for_their_links(method, links, small):
    settings = small | {"duration": 40, "task.split": "dirichlet", "task.dirichlet_alpha": 0.01}
    results = fleetlearn.compare(methods=["local", f"{EXAMPLES}/{method}"], set=settings, seeds=4)
    accuracies, ours = [result.accuracy for result in results], results[-1]
    assert sum(accuracies[4:]) / 4 > sum(accuracies[:4]) / 4 + 0.05
    assert (ours.bytes_by_link.keys(), ours.nodes, ours.ideal) == (links, 4, False)


def test_trajectories_are_learnt_from_a_real_trace(shared):
    settings = {"task.name": f"{EXAMPLES}/trajectory.py:task", "world.trace": shared / "traces/vanet_fl_city.xml"}
    settings |= {"duration": 150, "world.vehicles": 10, "training.learning_rate": 0.02, "training.batch_size": 16}
    result = fleetlearn.run(method="gossip", set=settings)
    assert result.loss < 0.7 * result.curve[0]["loss"]
    assert result.accuracy is None and result.metrics["final_error_m"] > result.loss


def test_segmentation_is_scored_by_miou(small):
    settings = small | {"task.name": f"{EXAMPLES}/segmentation.py:task", "training.learning_rate": 0.05}
    result = fleetlearn.run(method="gossip", set=settings | {"task.options.side": 12})
    assert result.curve[0]["mIoU"] < 0.5 < result.metrics["mIoU"] < result.accuracy
    assert result.charged_sample_bytes == 12 * 12 * (4 + 8)


def test_a_link_model_changes_what_gets_through(small):
    settings = small | {"radio.model_mb": 1, "radio.loss": "none"}
    disturbed = fleetlearn.run(method="gossip", set=settings | {"radio.link_model": f"{EXAMPLES}/shannon.py:link"})
    assert "lost" in disturbed.model_outcomes
    assert "lost" not in fleetlearn.run(method="gossip", set=settings).model_outcomes


def test_the_mixed_fleet_has_results_by_group(small):
    settings = {"duration": 12, "world.trace": small["world.trace"], "training.batch_size": 4}
    result = fleetlearn.run(EXAMPLES / "mixed_fleet.toml", "gossip", set=settings)
    assert {name: group["nodes"] for name, group in result.by_group.items()} == {"old": 1, "careless": 1, "loners": 2}
    assert "careless" in (result.out / "report.html").read_text()


def test_lora_shares_only_adapters_and_stores_the_backbone_once(small):
    pytest.importorskip("timm")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"timm/resnet18.a1_in1k cannot be downloaded from the Hugging Face Hub: {error}")
    labels = np.arange(120) % 3
    images = np.random.default_rng(0).integers(128, size=(120, 32, 32, 3)) + 127 * np.eye(3)[labels, None, None]
    np.savez("colours.npz", x=images.astype(np.uint8), y=labels)
    settings = {"task.model": f"{EXAMPLES}/lora.py:build", "task.data": "colours.npz", "world.vehicles": 2}
    result = fleetlearn.run(method="gossip", set=small | settings | {"training.learning_rate": 0.003}, jobs=1)
    assert result.accuracy > 0.9 > 0.6 > result.curve[0]["accuracy"]
    assert result.models_received

    model = runpy.run_path(EXAMPLES / "lora.py")["build"]((3, 32, 32), 3)
    pretrained = model.backbone.layer4[1].conv2.base.weight.clone()
    model.load_state_dict(result.weights(1))
    assert torch.equal(model.backbone.layer4[1].conv2.base.weight, pretrained)
    assert model.backbone.layer4[1].conv2.up.weight.any()
    assert result.model_bytes == sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) < 1e6
    first_bytes, second_bytes = (path.stat().st_size for path in sorted((result.out / "weights").iterdir()))
    assert first_bytes > 44e6 and second_bytes < 1.1 * result.model_bytes


def test_detector_learns_and_reports_map_of_the_whole_test_set(small):
    example = runpy.run_path(EXAMPLES / "detector.py")
    torch.manual_seed(0)
    task = example["task"](SimpleNamespace(nodes=2))
    settings = {"task.name": task, "world.vehicles": 2, "duration": 40, "training.steps_per_second": 5}
    result = fleetlearn.run(method="gossip", set=small | settings | {"evaluation.every_s": 40}, jobs=1)
    assert result.curve[0]["mAP"] < 0.2 and result.metrics["mAP"] > 0.7
    assert result.model_bytes == sum(weight.nbytes for weight in task.model.parameters())

    images, targets = task.collate(task.test)
    scores = []
    for node in range(2):
        task.model.load_state_dict(result.weights(node))
        with torch.no_grad():
            scores.append(example["compute_map"](task.model.eval()(images), targets))
    assert result.metrics["mAP"] == pytest.approx(np.mean(scores), abs=1e-4)


def test_detector_map_equals_hand_computed_value():
    def create_objects(lefts, labels, scores=()):
        boxes = torch.tensor([[left, 0, left + 10.0, 10] for left in lefts])
        return {"boxes": boxes, "labels": torch.tensor(labels), "scores": torch.tensor(scores)}

    targets = [create_objects([0, 20], [0, 0]), create_objects([0, 20, 40], [0, 0, 1])]
    # By score, class 0 has a hit, a duplicate, a miss at an IoU of 3/7 and two hits. Class 1 has a miss and a hit.
    detections = [
        create_objects([0, 1, 23, 0], [0, 0, 0, 1], [0.9, 0.8, 0.5, 0.9]),
        create_objects([4, 20, 40], [0, 0, 1], [0.7, 0.6, 0.1]),
    ]
    expected = ((1 + 3 / 5 + 3 / 5) / 4 + 1 / 2) / 2
    assert runpy.run_path(EXAMPLES / "detector.py")["compute_map"](detections, targets) == pytest.approx(expected)
