"""The cases in `../shared/cases/models`, against the values in each one's `expected.md`."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.utils.data import default_collate

import fleetlearn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

# The plain loop's batches differ from the run's, so its trained scores are approximate.
PLAIN_LOOP_ACCURACIES = {
    "bfloat16_inputs": 0.67,
    "closure_adapter_hook": 0.65,
    "complex_weights_beam_selection": 0.89,
    "extra_state_dict": 0.67,
    "first_forward_actnorm": 0.79,
    "gradient_hook_mask": 0.82,
    "nonleaf_weight_norm": 0.675,
    "reentrant_checkpoint_lora": 0.99,
    "reentrant_checkpoint_middle": 0.665,
    "sparse_buffer_adjacency": 0.70,
    "sparse_gradient_embedding": 0.44,
    "sparse_input_features": 0.55,
}
EXACT_LOSSES = {"ignore_index_unlabelled": 0.2704, "reduction_batchmean": 0.1352, "reduction_class_weights": 0.208}
OTHER_CASES = {"infinite_buffer_causal_mask", "model_loss_detector", "object_batch_dataclass"}


@pytest.fixture
def cases_directory(shared):
    if not (directory := shared.parent / "cases" / "models").is_dir():
        pytest.skip("../shared/cases/models is absent")
    return directory


@pytest.fixture
def run_case(cases_directory):
    def run(name, method="local"):
        shutil.copytree(cases_directory / name, name, copy_function=shutil.copyfile)
        settings = {"training.optimizer": "sgd"} if name == "sparse_gradient_embedding" else {}
        return fleetlearn.run(Path(name, "scenario.toml"), method, set=settings, out="out", jobs=1)

    return run


def build_task(name):
    return runpy.run_path(f"{name}/task.py")["build_task"](None)


def test_every_case_is_covered(cases_directory):
    names = {path.parent.name for path in cases_directory.glob("*/expected.md")}
    assert names == {*PLAIN_LOOP_ACCURACIES, *EXACT_LOSSES, *OTHER_CASES}


@pytest.mark.parametrize("name", PLAIN_LOOP_ACCURACIES)
def test_every_parameter_trains_to_the_plain_loops_accuracy(name, run_case):
    result, model = run_case(name), build_task(name).model
    weights = result.weights(0)

    assert result.accuracy == pytest.approx(PLAIN_LOOP_ACCURACIES[name], abs=0.08)
    for key, initial in model.named_parameters():
        changed_fraction = (weights[key] != initial).float().mean()
        if (name, key) == ("gradient_hook_mask", "0.weight"):
            assert torch.equal(weights[key] == 0, initial == 0)
            assert changed_fraction == 0.5
        else:
            assert changed_fraction > 0.8 if initial.requires_grad else changed_fraction == 0, key
    if name == "complex_weights_beam_selection":
        assert result.model_bytes == 132
    if name == "first_forward_actnorm":
        assert weights["0.scale"].abs().max() < 3
        assert result.loss == pytest.approx(0.5, abs=0.15)
    model.load_state_dict(weights)


@pytest.mark.parametrize("name", EXACT_LOSSES)
def test_reported_loss_has_pytorchs_reduction(name, run_case):
    result, task = run_case(name), build_task(name)
    inputs, targets = default_collate(list(task.test))
    losses, accuracies = [], []
    for node in range(result.nodes):
        task.model.load_state_dict(result.weights(node))
        outputs = task.model(inputs).detach()
        losses.append((task.loss or functional.cross_entropy)(outputs, targets))
        if targets.ndim == 1:
            accuracies.append((outputs.argmax(1) == targets)[targets >= 0].float().mean())

    assert result.loss == pytest.approx(float(torch.stack(losses).mean()), rel=1e-4)
    assert result.loss == pytest.approx(EXACT_LOSSES[name], rel=0.25)
    assert result.accuracy == (pytest.approx(float(torch.stack(accuracies).mean())) if accuracies else None)


def test_infinite_buffer_does_not_block_merging(run_case):
    result = run_case("infinite_buffer_causal_mask", "gossip")
    assert (result.updates_refused, result.models_received > 0) == (0, True)
    assert result.loss == pytest.approx(0.013, abs=0.005)


def test_detector_trains_on_its_own_loss(run_case):
    assert run_case("model_loss_detector").loss == pytest.approx(0.1074, abs=0.05)


def test_dataclass_inputs_count_toward_sample_size(run_case):
    assert run_case("object_batch_dataclass", "centralised").charged_sample_bytes == 1032
