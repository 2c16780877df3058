import os

import pytest

import fleetlearn

ray = pytest.importorskip("ray", reason="Ray has no build for this Python")
from fleetlearn.experiment.cluster import resources  # noqa: E402

HEAD, LARGE, WITH_A_GPU = {"memory": 90}, {"CPU": 8, "memory": 60}, {"CPU": 4, "GPU": 1, "memory": 20}


@pytest.mark.parametrize(("device", "gpus", "memory"), [("cpu", 0, 60), ("auto", 1, 20), ("cuda", 1, 20)])
def test_a_run_asks_for_no_more_than_one_machine_has(device, gpus, memory):
    assert resources(device, 100, [HEAD, LARGE, WITH_A_GPU]) == {"num_cpus": 1, "num_gpus": gpus, "memory": memory}


def test_without_gpus_only_a_run_that_needs_one_is_refused():
    assert resources("auto", 5, [LARGE]) == {"num_cpus": 1, "num_gpus": 0, "memory": 5}
    with pytest.raises(fleetlearn.InputError, match="no GPU"):
        resources("cuda", 5, [LARGE])


@pytest.mark.parametrize("cluster", [True, "local"])
def test_a_local_cluster_is_private_and_leaves_ray_able_to_join_another(small, monkeypatch, cluster):
    def settings():
        return os.environ.get("RAY_AUTH_MODE"), ray._private.ray_constants.ENABLE_RAY_CLUSTER

    def start(*_address, **_options):
        raise ConnectionError(settings())

    monkeypatch.setattr(ray, "init", start)
    with pytest.raises(fleetlearn.InputError, match=r"\('token', False\)"):
        fleetlearn.compare(methods=["local"], set=small, ray=cluster)
    assert settings() == (None, True)
