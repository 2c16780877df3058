import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fleetlearn
from fleetlearn.weight_files import read_weights, serialise_weights


def test_entries_that_safetensors_cannot_hold_round_trip(tmp_path):
    tensors = {
        "transposed": torch.arange(6.0).view(2, 3).T,
        "coo": torch.eye(3).to_sparse(),
        "complex": torch.ones(2, dtype=torch.complex128).mul(1j).conj(),
        "complex64": torch.ones(2, dtype=torch.complex64).mul(1j).conj(),
        "fleetlearn.weight": torch.ones(2),
    }
    extra_state = {"_extra_state": {"step": 3, "name": "a"}}
    (tmp_path / "weights").write_bytes(serialise_weights(tensors | extra_state))
    state = read_weights(tmp_path / "weights")
    assert state.pop("_extra_state") == extra_state["_extra_state"]
    torch.testing.assert_close(state, tensors)


@pytest.mark.parametrize(("width", "is_repeated"), [(10, True), (5000, False)])
def test_large_frozen_tensors_are_stored_only_for_node_0(small, width, is_repeated):
    model = nn.Sequential(nn.Linear(6, width).requires_grad_(False), nn.Linear(width, 3))
    result = fleetlearn.run(method="local", set=small | {"task.model": model, "duration": 3})
    stored = [load_file(result.out / f"weights/node-{node}.safetensors") for node in range(4)]
    assert ["0.weight" in state for state in stored] == [True, *[is_repeated] * 3]
    assert result.model_bytes == 4 * 3 * (width + 1)
    assert torch.equal(result.weights(2)["0.weight"], model[0].weight)
    assert torch.equal(result.weights(2)["1.weight"], stored[2]["1.weight"])
    model.load_state_dict(result.weights(2))
