import asyncio
import csv
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate, random_split

import fleetlearn
from fleetlearn import InputError, Task
from fleetlearn.tasks.own.batch_format import BatchFormat
from fleetlearn.tasks.own.store import DatasetStore
from tests.fleets import blobs

X, Y = map(torch.from_numpy, blobs(200))
VALUES = X.double() @ torch.arange(6.0).double()


@pytest.fixture
def run(small):
    def call(task, method="gossip", jobs=None, **settings):
        return fleetlearn.run(method=method, set=small | {"task.name": task, "task.data": None} | settings, jobs=jobs)

    return call


def classes(**changes):
    torch.manual_seed(0)
    data = {"train": TensorDataset(X[:160], Y[:160]), "test": TensorDataset(X[160:], Y[160:])}
    return Task(**{"model": nn.Linear(6, 3), **data, **changes})


def node_losses(result):
    return [float(row["loss"]) for row in csv.DictReader((result.out / "nodes.csv").read_text().splitlines())]


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(X[:160], Y[:160], strict=True)


def test_any_kind_of_data_set_trains_alike(run):
    pairs = [(x.double().numpy(), int(y)) for x, y in zip(X[:160], Y[:160], strict=True)]
    tensors, *others = (run(classes(**change)) for change in ({}, {"train": pairs}, {"train": Streamed()}))
    assert tensors.loss < 0.8 * tensors.curve[0]["loss"]
    assert [other.loss for other in others] == pytest.approx([tensors.loss] * 2, rel=1e-5)


@pytest.mark.parametrize("loss", [None, nn.MSELoss(), functional.mse_loss, lambda guess, truth: (guess - truth) ** 2])
def test_regression_reports_the_loss_of_the_weights_that_it_stores(run, loss):
    train, test = random_split(TensorDataset(X, VALUES[:, None]), [0.8, 0.2])
    model = nn.Linear(6, 1)
    before = model.weight.detach().clone()
    result = run(Task(model, train, test, loss), **{"training.learning_rate": 0.5})
    assert torch.equal(model.weight, before)
    model.load_state_dict(result.weights(1))
    wanted = functional.mse_loss(model(X[test.indices])[:, 0], VALUES[test.indices].float())
    assert node_losses(result)[1] == pytest.approx(wanted.item(), rel=1e-4)
    assert result.accuracy is None and result.loss < 0.2 * result.curve[0]["loss"]


def test_targets_without_a_last_axis_are_not_broadcast(run):
    data = TensorDataset(X, VALUES)
    assert run(Task(nn.Linear(6, 1), data, data), **{"training.learning_rate": 0.5}).metrics["mean_absolute_error"] < 2


class Jittered(Dataset):
    def __init__(self):
        self.seen = []

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.seen.append(noise := float(torch.rand(())) + random.random() + np.random.random())  # noqa: NPY002
        return X[index] + noise, Y[index]


def test_a_data_sets_own_randomness_is_fresh_each_time_and_follows_the_seed(run):
    data = Jittered()
    first = run(classes(train=data), jobs=1)
    assert len(set(data.seen)) >= first.samples_trained
    assert run(classes(train=Jittered()), jobs=3).curve == first.curve


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.memory, self.head = nn.Embedding(4, 4), nn.GRU(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, batch):
        states = self.memory(self.words(batch["words"]))[0]
        return {"logits": self.head(states[torch.arange(len(states)), batch["lengths"] - 1])}


def test_the_users_collation_gets_one_nodes_batch_and_may_give_dicts(run):
    sizes = []

    def collate(rows):
        sizes.append(len(rows))
        words = [row["words"] for row in rows]
        inputs = {"words": pad_sequence(words, batch_first=True), "lengths": torch.tensor(list(map(len, words)))}
        return inputs, torch.tensor([row["label"] for row in rows])

    def loss(outputs, labels):
        return functional.cross_entropy(outputs["logits"], labels, reduction="none")

    rows = [{"words": torch.full((1 + n % 5,), n % 3), "label": n % 3} for n in range(60)]
    result = run(lambda _fleet: Task(Reader(), rows, rows, loss, collate=collate), **{"training.learning_rate": 0.1})
    assert result.loss < 0.3 * result.curve[0]["loss"]
    assert sizes.count(8) >= 4 * 20


def test_a_task_sees_the_tracks_and_says_who_gets_what_and_when(run):
    def task(fleet):
        assert (fleet.nodes, fleet.names[1], fleet.options) == (4, "v1", {"late_s": 15})
        assert fleet.track(1)[[0, 20]].tolist() == [[1000, 50], [1200, 50]]
        owners = np.arange(160) % 3
        return classes(owners=owners, arrival_s=fleet.options["late_s"] * owners, test_owners=np.arange(40) % 4)

    result = run(task, "local", **{"task.options.late_s": 15})
    assert result.samples_trained == 8 * (20 + 5)


def test_weights_to_start_from_come_from_a_file(small):
    def build():
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
        model[1].weight = model[0].weight
        return model

    trained = fleetlearn.run(method="fedavg", set=small | {"task.model": build(), "methods.fedavg.round_s": 5})
    (model := build()).load_state_dict(trained.weights(0))
    save_model(model, "start.safetensors")
    for file in ("start.safetensors", trained.out / "weights/node-0.safetensors"):
        again = fleetlearn.run(method="local", set=small | {"task.model": build(), "task.weights": file})
        assert again.curve[0]["loss"] == pytest.approx(trained.loss)
    with pytest.raises(InputError, match="does not fit"):
        fleetlearn.run(set=small | {"task.weights": "start.safetensors"})
    torch.save(model.state_dict(), "start.pt")
    with pytest.raises(InputError, match="never opened"):
        fleetlearn.run(set=small | {"task.weights": "start.pt"})


def test_objects_work_where_an_event_loop_is_already_running(small):
    class Quiet(fleetlearn.Method):
        pass

    async def cell():
        settings = small | {"task.name": classes(), "radio.link_model": lambda a, b, times: (1e6, 0.0)}
        return fleetlearn.compare(methods=[Quiet, "gossip"], set=settings)

    quiet, gossip = asyncio.run(cell())
    assert quiet.bytes_sent == 0 < gossip.models_received
    with pytest.raises(InputError, match="was a Python object"):
        fleetlearn.run(quiet.out / "scenario.toml", "gossip")


def test_an_installed_package_offers_methods_models_and_tasks(small, monkeypatch):
    Path("site/ours-1.dist-info").mkdir(parents=True)
    Path("site/ours-1.dist-info/METADATA").write_text("Name: ours\nVersion: 1\n")
    Path("site/ours-1.dist-info/entry_points.txt").write_text(
        "[fleetlearn.methods]\nshy = ours:Shy\n[fleetlearn.models]\nlinear = ours:build\n"
        "[fleetlearn.tasks]\nblobs = ours:task\n"
    )
    Path("site/ours.py").write_text(
        "import torch, fleetlearn\nfrom fleetlearn.methods import Gossip\nclass Shy(Gossip): pass\n"
        "def build(shape, classes): return torch.nn.Linear(*shape, classes)\n"
        "def task(fleet): return fleetlearn.Task(build([1], 1), *[[(torch.ones(1), 1.0)] * 9] * 2)\n"
    )
    monkeypatch.syspath_prepend("site")
    result = fleetlearn.run(method="shy", set=small | {"task.model": "linear", "methods.shy.share": 0.1})
    assert (result.method, result.model_bytes) == ("shy", 4 * 21)
    assert fleetlearn.run(method="shy", set=small | {"task.name": "blobs"}).model_bytes == 8
    assert "shy" in [method["name"] for method in fleetlearn.list_methods()]


def test_an_edited_neighbour_of_the_users_file_is_read_again(small):
    Path("net.py").write_text(
        "from torch import nn\nfrom hidden import WIDTH\n"
        "def build(shape, classes): return nn.Sequential(nn.Linear(6, WIDTH, False), nn.Linear(WIDTH, 3, False))"
    )
    for width in (2, 10):
        Path("hidden.py").write_text(f"WIDTH = {width}")
        assert fleetlearn.run(method="local", set=small | {"task.model": "net.py:build"}).model_bytes == 4 * 9 * width


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (lambda fleet: None, "give a fleetlearn.Task"),
        (lambda fleet: 1 / 0, "ZeroDivisionError"),
        (lambda fleet: classes(train=[]), "empty"),
        (lambda fleet: classes(model=nn.Linear(5, 3)), "shapes cannot be multiplied"),
        (lambda fleet: classes(test=[torch.ones(6)] * 3), "collate function"),
        (lambda fleet: classes(loss=lambda a, b: a.mean().item()), "the loss returns a float"),
        (lambda fleet: classes(metrics={"loss": functional.cross_entropy}), "cannot be called loss"),
        (lambda fleet: classes(owners=[0]), "each of the 160"),
        (lambda fleet: classes(owners=np.full(160, 4)), "from 0 to 3"),
        (lambda fleet: classes(test=TensorDataset(X, Y.float())), "Make them alike"),
        ("clasify", "Did you mean classify"),
    ],
)
def test_a_faulty_task_is_refused_with_the_cause(run, task, message):
    with pytest.raises(InputError, match=message):
        run(task)


def test_neighbours_of_one_name_in_two_folders_stay_apart_and_may_be_imported_late(small):
    for folder, width in (("a", 2), ("b", 10)):
        Path(folder).mkdir()
        Path(folder, "layers.py").write_text(f"WIDTH = {width}")
        Path(folder, "late.py").write_text("def same(x): return x")
        Path(folder, "net.py").write_text(
            "from torch import nn\nfrom layers import WIDTH\nclass Net(nn.Sequential):\n"
            "    def forward(self, x):\n        import late\n        return late.same(super().forward(x))\n"
            "def build(shape, classes): return Net(nn.Linear(6, WIDTH, False), nn.Linear(WIDTH, 3, False))"
        )
    sweep = {"task.model": ["a/net.py:build", "b/net.py:build"]}
    assert [run.model_bytes for run in fleetlearn.compare(methods="local", set=small, sweep=sweep, jobs=1)] == [72, 360]
    assert not list(Path().rglob("__pycache__"))


def test_a_sweep_of_a_task_object_is_judged_by_its_own_error_despite_a_run_that_blows_up(small):
    data = TensorDataset(X, VALUES)
    task = Task(nn.Linear(6, 1), data, data, nn.MSELoss(), {"mae": lambda guess, truth: (guess - truth).abs()})
    settings = small | {"task.name": task, "training.optimizer": "sgd"}
    sweep = {"training.learning_rate": [0.03, 1.0]}
    sound, wild = fleetlearn.compare(methods="gossip", set=settings, sweep=sweep, out="out", jobs=1)
    assert sound.metrics["mae"] < 0.4 * sound.curve[0]["mae"] < wild.metrics["mae"]
    assert [row["seeds_at_target"] for row in fleetlearn.tidy("out", score="mae")["summary"]] == [1, 0]


def test_ignored_pixels_count_in_neither_loss_nor_accuracy(run):
    labels = torch.tensor([[0, 1, -100, -100]] * 8)
    logits, model = 3.0 * functional.one_hot(labels.clamp_min(0), 2).transpose(1, 2), nn.Conv1d(2, 2, 1, bias=False)
    model.weight.data = torch.eye(2)[..., None]
    start = run(Task(model, *[TensorDataset(logits, labels)] * 2)).curve[0]
    assert (start["accuracy"], start["loss"]) == (1, pytest.approx(functional.cross_entropy(logits, labels).item()))


def test_classes_are_dealt_rightly_when_collation_sorts_its_batch():
    rows = [(torch.zeros(1), n * 7 % 4) for n in range(40)]
    store = DatasetStore(
        rows, lambda batch: default_collate(sorted(batch, key=lambda row: row[1])), None, BatchFormat({})
    )
    assert store.groups.tolist() == [label for _, label in rows]
