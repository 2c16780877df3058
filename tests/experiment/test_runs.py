import csv
import json
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fleetlearn
from fleetlearn import InputError
from fleetlearn.files import digest
from fleetlearn.methods import BUILT_IN
from fleetlearn.tasks.classify.npz import read_npz
from tests.fleets import save_blobs, save_trace

every_method = pytest.mark.parametrize("method", BUILT_IN)


def numbers(result):
    return result.model_dump(exclude={"wall_s", "out"})


def only_for_numbas_cache(unpickle, *arguments, **options):
    assert sys._getframe(1).f_globals["__name__"].startswith("numba.")
    return unpickle(*arguments, **options)


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@every_method
def test_8_a_run_folder_is_whole_and_nothing_is_unpickled(method, small, monkeypatch):
    for owner, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.setattr(owner, name, partial(only_for_numbas_cache, getattr(owner, name)))
    result = fleetlearn.run(method=method, set=small, out="out")

    assert sorted(path.name for path in result.out.iterdir()) == [
        "classes.csv",
        "ledger.csv",
        "log.jsonl",
        "metrics.csv",
        "node_metrics.csv",
        "nodes.csv",
        "places.json",
        "report.html",
        "result.json",
        "scenario.toml",
        "versions.json",
        "weights",
    ]
    assert json.loads(Path("out/result.json").read_text())["format"] == 1
    assert fleetlearn.load("out") == [result]
    assert sum(int(row["sent_bytes"]) for row in table(result.out / "ledger.csv")) == result.bytes_sent
    assert [float(row["time_s"]) for row in table(result.out / "metrics.csv")] == [0, 10, 20]
    assert result.samples_trained == 4 * 20 * 8 or (result.method == "edge" and result.samples_trained)
    assert result.accuracy > result.curve[0]["accuracy"] + 0.2
    assert result.weights(3).keys() == result.weights(0).keys()


@every_method
def test_8_an_interrupted_run_leaves_nothing(method, small):
    def interrupt(work, done):
        if work == method and done > 0.5:
            assert [path.name[0] for path in Path("deep/out").iterdir()] == ["."]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fleetlearn.run(method=method, set=small, out="deep/out", progress=interrupt)
    assert not Path("deep").exists()


def test_4_a_run_is_the_same_alone_in_a_comparison_and_from_its_stored_scenario(small):
    settings = small | {"methods.lbchat.coreset_size": 20}
    compared = fleetlearn.compare(methods="gossip,lbchat", seeds=2, set=settings, jobs=2)
    assert [(result.method, result.seed) for result in compared] == [
        (m, s) for m in ("gossip", "lbchat") for s in (0, 1)
    ]
    alone = fleetlearn.run(compared[3].out / "scenario.toml", "lbchat", seed=1, jobs=1)
    assert numbers(alone) == numbers(compared[3]) != numbers(compared[2])
    assert compared[0].curve[0] == compared[2].curve[0] != compared[1].curve[0]


def test_stored_weights_load_into_the_users_module_and_give_the_stored_score(small):
    Path("net.py").write_text(
        "from torch import nn\n"
        "def build(shape, classes):\n"
        "    return nn.Sequential(nn.Linear(*shape, 9), nn.BatchNorm1d(9), nn.Linear(9, classes))"
    )
    result = fleetlearn.run(method="gossip", set=small | {"task.model": "net.py:build"})
    model = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.Linear(9, 3)).eval()
    model.load_state_dict(result.weights(2))
    data = read_npz(Path(small["task.data"]))
    loss = nn.functional.cross_entropy(model(torch.tensor(data.x[data.is_test])), torch.tensor(data.y[data.is_test]))
    assert loss.item() == pytest.approx(float(table(result.out / "nodes.csv")[2]["loss"]), rel=1e-5)


def test_a_comparison_keeps_its_finished_runs_and_takes_more(small):
    (first,) = fleetlearn.compare(methods=["local"], set=small, out="out")
    assert fleetlearn.compare(methods=["local", "gossip"], set=small, out="out")[0] == first
    assert [result.method for result in fleetlearn.load("out")] == ["gossip", "local"]


@pytest.mark.parametrize("command", [fleetlearn.run, fleetlearn.compare])
def test_other_results_and_other_files_are_never_overwritten(command, small):
    settings = small | {"task.data": save_blobs(Path("mine.npz"))}
    command("city", "gossip", set=settings, out="out")
    Path("notes").mkdir()
    Path("notes/report.html").write_text("mine")
    before = digest(Path())

    other = fleetlearn.compare if command is fleetlearn.run else fleetlearn.run
    for attempt in (
        lambda: command("city", "gossip", set=settings | {"duration": 10}, out="out"),
        lambda: command("city", "gossip", set=settings | {"methods.gossip.share": 0.1}, out="out"),
        lambda: other("city", "gossip", set=settings, out="out"),
        lambda: command("city", "gossip", set=settings, out="notes"),
        lambda: command("city", "gossip", set=settings, out="mine.npz/inside"),
    ):
        with pytest.raises(InputError, match="--out"):
            attempt()
    assert digest(Path()) == before

    save_blobs(Path("mine.npz"), count=200)
    with pytest.raises(InputError, match="another scenario"):
        command("city", "gossip", set=settings, out="out")


def test_a_folder_from_a_later_version_or_a_damaged_one_is_refused(small):
    stored = fleetlearn.run(method="local", set=small).out / "result.json"
    stored.write_text(stored.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match="Upgrade"):
        fleetlearn.load(stored.parent)
    stored.write_text("{")
    with pytest.raises(InputError, match="not an intact"):
        fleetlearn.load(stored.parent)


def test_a_diverged_run_has_no_loss_and_says_so(small):
    np.savez("huge.npz", x=np.random.default_rng(0).normal(size=(200, 4, 4, 1)) * 1e30, y=np.arange(200) % 2)
    result = fleetlearn.run(method="local", set=small | {"task.data": "huge.npz", "training.optimizer": "sgd"})
    assert result.loss is None
    assert "diverged" in (result.out / "report.html").read_text()


def test_a_name_from_a_trace_stays_text_in_a_spreadsheet(small):
    trace = save_trace(Path("names.xml"), {"=1+1": (0, 20, 0), "plain": (0, 20, 9)})
    result = fleetlearn.run(method="local", set=small | {"world.trace": trace})
    assert [row["name"] for row in table(result.out / "nodes.csv")] == ["'=1+1", "plain"]


def test_a_method_of_ones_own_gets_its_settings_and_its_roadside_units(small):
    Path("mine.py").write_text(
        "import fleetlearn\n"
        "class Upload(fleetlearn.Method):\n"
        "    share: float = 0.5\n"
        "    async def run(self, node): await node.send(4, await node.weights())\n"
        "    async def serve(self, node):\n"
        "        while await node.merge((await node.receive()).message, self.share): node.record('share', self.share)\n"
    )
    settings = small | {"methods.Upload.share": 0.125}
    result = fleetlearn.run(method="mine.py:Upload", set=settings)
    assert (result.method, result.nodes, result.models_received, result.curve[1]["share"]) == ("Upload", 4, 4, 0.125)


def test_on_real_roads_and_signs_lbchat_ends_well_above_local_and_gossip(shared):
    settings = {
        "duration": 200,
        "world": {"map": shared / "maps/bologna_acosta/acosta_buslanes.net.xml", "vehicles": 16},
        "task": {"name": "classify", "data": shared / "images/gtsrb.npz", "model": "cnn", "split": "dirichlet"},
        "radio.model_mb": 52,
        "training.batch_size": 32,
        "evaluation.every_s": 200,
    }
    local, gossip, lbchat = fleetlearn.compare(set=settings)
    assert lbchat.accuracy > max(local.accuracy, gossip.accuracy) + 0.1


def test_a_stored_run_is_not_taken_for_one_whose_models_helper_has_changed(small):
    Path("width.py").write_text("WIDTH = 3")
    Path("net.py").write_text(
        "import torch\ndef build(shape, classes):\n    from width import WIDTH\n    return torch.nn.Linear(6, WIDTH)"
    )
    settings = small | {"task.model": "net.py:build"}
    fleetlearn.run(method="local", set=settings, out="out")
    Path("width.py").write_text("WIDTH = 1 + 2")
    with pytest.raises(InputError, match="another scenario"):
        fleetlearn.run(method="local", set=settings, out="out")


def test_a_model_that_fails_only_in_training_is_refused(small):
    Path("net.py").write_text(
        "from torch import nn\ndef build(shape, classes): return nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3))"
    )
    with pytest.raises(InputError, match=r"training mode at training\.batch_size=1"):
        fleetlearn.run(set=small | {"task.model": "net.py:build", "training.batch_size": 1})
