"""The built-in MLP standardises only by what its node has trained on or received."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fleetlearn
from fleetlearn.tasks.classify.models import Standardise, mlp
from fleetlearn.tasks.classify.standardisation import RunningStandardise
from tests.fleets import blobs
from tests.test_stored_release import STORED

X, Y = blobs(400)
OWNERS = np.arange(400) // 100


def run_on_arrays(small, method, settings=None, name="data", **arrays):
    np.savez(f"{name}.npz", **arrays)
    return fleetlearn.run(method=method, set=small | {"task.data": f"{name}.npz"} | (settings or {}), out=name)


def load_model(weights, feature_count, class_count):
    model = torch.nn.Sequential(Standardise(np.zeros((1, feature_count))), *mlp((feature_count,), class_count))
    model.load_state_dict(weights)
    return model


def test_running_statistics_equal_those_of_all_batches():
    layer, features = RunningStandardise((6,)), torch.from_numpy(X * 3 + 1000)
    for batch in features.split(8):
        layer(batch)
    torch.testing.assert_close(layer.mean, features.mean(0))
    torch.testing.assert_close(layer.deviation, features.std(0, correction=0), rtol=1e-4, atol=0)


def test_merge_with_untrained_model_keeps_statistics():
    layer, features = RunningStandardise((7,)), torch.from_numpy(np.float32(np.c_[X + 100, np.full(400, 0.7)]))
    expected = layer(features)
    for buffer in layer.buffers():
        buffer.lerp_(torch.zeros(()), 0.3)
    torch.testing.assert_close(layer.eval()(features), expected, atol=1e-4, rtol=0)
    assert expected[:, 6].abs().max() < 1e-30


def test_local_node_is_independent_of_other_nodes_data(small):
    first, second = (
        run_on_arrays(small, "local", {"task.split": "given"}, name, x=x, y=Y, node=OWNERS)
        for name, x in {"first": X, "second": np.where(OWNERS[:, None] == 0, X, 1000 * X + 5000)}.items()
    )
    assert first.backend == "stacked"
    torch.testing.assert_close(first.weights(0), second.weights(0), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["gossip", "fedavg"])
def test_nodes_with_one_class_each_learn_all_classes_in_any_units(small, method):
    x = (np.eye(4)[OWNERS] + 0.1 * X[:, :4]) * [1e-3, 1, 1e3, 1e6] + [0, 500, 0, 1e7]
    settings = {"task.split": "given", "duration": 40, "methods.fedavg.round_s": 5}
    is_test = np.arange(400) % 5 == 0
    result = run_on_arrays(small, method, settings, x=x, y=OWNERS, node=np.where(is_test, -1, OWNERS), split=is_test)
    assert result.accuracy > 0.95


def test_unix_time_feature_is_learned_and_stored_weights_apply_to_raw_values(small):
    seconds = np.arange(400) / 10
    x, y = np.column_stack([1.7e9 + seconds, X[:, 0]]), seconds >= 20
    result = run_on_arrays(small, "gossip", {"training.learning_rate": 0.05}, x=x, y=y)
    assert (result.backend, result.accuracy > 0.9) == ("stacked", True)
    predictions = load_model(result.weights(0), 2, 2)(torch.from_numpy(x)).argmax(1)
    assert (predictions.numpy() == y).mean() > 0.9

    resumed = run_on_arrays(small, "local", {"task.weights": "data/weights/node-0.safetensors"}, "again", x=x, y=y)
    assert resumed.curve[0]["accuracy"] > 0.9
    assert torch.equal(resumed.weights(1)["0.mean"], result.weights(0)["0.mean"])


def test_released_mlp_checkpoint_resumes_with_its_statistics_and_classes():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    result = fleetlearn.run("scenario.toml", set={"task.data": "labels-from-one.npz"}, out="run-mlp", resume=True)
    assert result.resumed_s == [12]
    torch.testing.assert_close(result.weights(1), load_file("expected-run-mlp.safetensors"))
    assert len(Path("run-mlp/classes.csv").read_text().splitlines()) == 1 + 4
