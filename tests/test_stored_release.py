"""Checkpoints and a device's state that release 0.1.0 wrote, with the weights that it reached from them."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fleetlearn
from tests.live.test_study import studying

STORED = Path(__file__).parent / "stored" / "release-0.1.0"


@pytest.mark.parametrize("model", ["Scaled", "Contiguous"])
def test_a_released_checkpoint_resumes_to_the_weights_of_the_release(model):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    result = fleetlearn.run("scenario.toml", set={"task.model": f"models.py:{model}"}, out=f"run-{model}", resume=True)
    assert result.resumed_s == [12]
    torch.testing.assert_close(result.weights(1), load_file(f"expected-run-{model}.safetensors"))


def test_a_released_device_state_is_restored():
    async def check_state(study, learner):
        trainer = study.trainer
        torch.testing.assert_close(trainer.get_state_dict(0), load_file(STORED / "expected-node.safetensors"))
        assert torch.equal(learner.state["anchor"], trainer.weights[0])
        assert trainer.state.optimizer["steps"].unique().tolist() == [learner.steps_taken] == [5]
        assert trainer.state.optimizer["squares"].min() > 0
        await study.save({})

    Path("data").mkdir()
    shutil.copy(STORED / "blobs.npz", "data")
    shutil.copy(STORED / "node-state.safetensors", "state.safetensors")
    for _ in ("as released", "as saved again"):
        studying(check_state, model=f"{STORED}/models.py:Scaled")
