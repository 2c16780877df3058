import csv
import dataclasses

import numpy as np
import pytest
import torch

import fleetlearn
from fleetlearn import InputError, Method
from fleetlearn.learning.distortion import augmented
from fleetlearn.learning.samples import Holding, Samples
from fleetlearn.methods import BUILT_IN
from fleetlearn.tasks.noise import with_wrong_labels
from tests.fleets import moving, problem, run, setup


def table(result, name):
    return list(csv.DictReader((result.out / name).read_text().splitlines()))


def test_each_group_has_its_own_speed_bandwidth_data_and_method(small):
    groups = {
        "slow": {"nodes": [0], "steps_per_second": 0.25, "bandwidth_mbps": 1, "data_share": 0.5},
        "apart": {"nodes": [3], "method": "local"},
    }
    result = fleetlearn.run(method="gossip", set=small | {"groups": groups, "radio.model_mb": 0.1})
    nodes, ledger = table(result, "nodes.csv"), table(result, "ledger.csv")
    assert [(row["group"], row["steps"], row["own_samples"]) for row in nodes[:2]] == [
        ("slow", "5", "30"),
        ("others", "20", "60"),
    ]
    assert result.by_group["others"]["loss"] == pytest.approx((float(nodes[1]["loss"]) + float(nodes[2]["loss"])) / 2)
    models = [row for row in ledger if (row["content"], row["outcome"]) == ("model", "delivered")]
    is_slow = {
        (float(row["end_s"]) - float(row["start_s"]) > 0.79, "0" in (row["sender"], row["receiver"])) for row in models
    }
    assert is_slow == {(True, True), (False, False)}
    assert not any("3" in (row["sender"], row["receiver"]) for row in models)


def test_label_noise_harms_only_its_group_when_all_learn_alone(small):
    clean, noisy = (
        fleetlearn.run(method="local", set=small | {"groups.some": {"share": 0.5, "label_noise": noise}}).by_group
        for noise in (0, 1)
    )
    assert noisy["others"] == clean["others"]
    assert noisy["some"]["accuracy"] < 0.34 < clean["some"]["accuracy"]


def test_a_wrong_label_is_another_class_and_stays():
    task, ids = problem(), np.arange(0, 640, 2)
    noisy = with_wrong_labels(task, ids, np.random.default_rng(0))
    labels = noisy.train.batch(np.arange(640))[1]
    assert np.flatnonzero(labels != task.train.batch(np.arange(640))[1]).tolist() == ids.tolist()
    assert torch.equal(labels, noisy.train.batch(np.arange(640))[1]) and labels.max() == 2


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": {"share": 0.8}, "b": {"share": 0.8}}, "groups.b.share"),
        ({"a": {"nodes": [4]}}, "not from 0 to 3"),
        ({"a": {"label_noise": 0.1}}, "either a share"),
        ({"a": {"share": 1, "noise": 0.1}}, "groups.a.noise is not a setting"),
        ({"a": {"share": 0.5, "method": "centralised"}}, "one model for all"),
        ({"a": {"share": 0.5, "method": "edge"}}, "needs servers"),
    ],
)
def test_groups_that_cannot_be_are_refused(groups, message, small):
    with pytest.raises(InputError, match=message):
        fleetlearn.run(set=small | {"groups": groups})


def test_data_arrives_evenly_up_to_the_storage(small):
    class Counts(Method):
        async def run(self, node):
            for time_s in (0.5, 5.5, 19.5):
                await fleetlearn.next_round(node, time_s)
                held.add((time_s, len(node.data)))

    held = set()
    fleetlearn.run(method=Counts, set=small | {"task.initial_share": 1 / 3, "task.storage": 45})
    assert held == {(0.5, 20), (5.5, 30), (19.5, 45)}


@pytest.mark.parametrize("method", BUILT_IN)
def test_every_method_learns_from_nothing_within_a_small_storage(method, small):
    result = fleetlearn.run(method=method, set=small | {"task.initial_share": 0, "task.storage": 10})
    assert result.loss < result.curve[0]["loss"]
    assert method == "centralised" or {int(row["final_samples"]) <= 10 for row in table(result, "nodes.csv")} == {True}


def test_the_oldest_samples_make_way():
    holding = Holding(Samples.of(np.array([9, 1, 5])), capacity=4)
    holding.add(Samples.of(np.array([7, 5, 3, 2])))
    assert holding.samples.ids.tolist() == [2, 3, 5, 7]
    assert holding.former.samples.ids.tolist() == [1, 9]


def test_augmented_images_are_mirrored_or_shifted_copies():
    image, random = torch.arange(128.0).view(1, 2, 8, 8), np.random.default_rng(0)
    flipped, shifted = (augmented(image.repeat(200, 1, 1, 1), [kind], random) for kind in ("flip", "shift"))
    assert torch.equal(flipped.unique(dim=0), torch.cat([image, image.flip(3)]))
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1), mode="replicate")
    wanted = torch.cat([padded[..., top : top + 8, left : left + 8] for top in range(3) for left in range(3)])
    assert torch.equal(shifted.unique(dim=0), wanted.unique(dim=0))


def test_the_cellular_link_takes_its_time_each_way_and_fails_when_the_vehicle_leaves():
    class Echo(Method):
        async def run(self, node):
            await fleetlearn.next_round(node, 0.01 + 0.01 * node.number)
            await node.send(node.cloud, await node.weights())

        async def cloud(self, node):
            for _ in range(2):
                letter = await node.receive()
                try:
                    await node.send(letter.sender, letter.message)
                except fleetlearn.LinkError:
                    lost.append(letter.sender)

    lost, radio = [], {"model_mb": 1, "cellular_up_mbps": 4, "cellular_down_mbps": 8, "cellular_delay_s": 0.1}
    prepared = setup(Echo(), moving(0, (90_000, (0, 4))), radio=radio)
    prepared.nodes.append(dataclasses.replace(prepared.nodes[0], data=prepared.nodes[0].data[:0]))
    rows = [(row["receiver"], round(row["end_s"], 1), row["outcome"]) for row in run(prepared).rows]
    assert rows == [(2, 2.1, "delivered"), (2, 2.1, "delivered"), (0, 3.2, "delivered"), (1, 4, "left")]
    assert lost == [1]
