import dataclasses
import gzip
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fleetlearn
from fleetlearn.methods import Good, Gossip, Local
from fleetlearn.progress import silent
from fleetlearn.reproduction.good import domains
from fleetlearn.tasks.classify.task import read_dataset
from fleetlearn.world.outages import Outage
from tests.fleets import PER_NODE, Script, moving, problem, run, setup, simulate, store

KINDS = [0, 1, 0, 1, 1, 0]
TRUE_GROUPS = [[0, 2, 5], [1, 3, 4]]
FASHION = Path("/usr/share/datasets/fashion-mnist")


def units(count=6, duration_s=41, outages=()):
    return dataclasses.replace(moving(duration_s=duration_s, roadside=range(0, 2000 * count, 2000)), outages=outages)


def two_domains(build=None):
    task = problem(build)
    x = task.train.x.copy()
    x[: 6 * PER_NODE] += 6 * np.repeat(KINDS, PER_NODE)[:, None].astype(np.float32)
    return dataclasses.replace(task, train=store(x, task.train.groups))


def good(**settings):
    return Good(**{"round_s": 2, "regroup_every": 3, "most_distance": 0.3} | settings)


def models(simulation, start_s, end_s):
    rows = [row for row in simulation.rows if row["content"] == "model" and start_s <= row["start_s"] < end_s]
    return [(int(row["sender"]), int(row["receiver"])) for row in rows]


@pytest.mark.parametrize("groups", [2, "auto"])
@pytest.mark.parametrize("backhaul", ["full", "ring", [[0, 1], [1, 2], [1, 3], [3, 4], [3, 5]]])
def test_units_find_their_true_groups_on_any_wires(groups, backhaul):
    simulation = simulate(good(groups=groups), units(), task=two_domains(), radio={"backhaul": backhaul})
    assert simulation.measurements.groups() == TRUE_GROUPS
    assert {row["link"] for row in simulation.rows} == {"wire"}


def test_first_groups_are_random_and_even_and_the_same_on_every_unit():
    dealt = [simulate(good(groups=2), units(duration_s=1), seed=seed).measurements.groups() for seed in range(4)]
    assert all(list(map(len, groups)) == [3, 3] for groups in dealt)
    assert len(set(map(str, dealt))) > 1


def test_a_round_stays_in_the_group_and_scoring_is_in_the_ledger():
    simulation = simulate(good(), units(), task=two_domains())
    within = [(a, b) for group in TRUE_GROUPS for a in group for b in group if a != b]
    assert sorted(models(simulation, 8, 10)) == sorted(within)
    reference = Counter(models(simulation, 12, 14)) - Counter(within)
    assert sorted(reference) == [(2, other) for other in (0, 1, 3, 4, 5)]
    means_and_scores = [row for row in simulation.rows if row["content"] == "values" and 12 <= row["start_s"] < 14]
    assert len(means_and_scores) == 2 * 6 * 5


def test_on_a_ring_a_unit_sends_to_two_of_its_group_and_each_hop_is_charged():
    method = good(first_groups=[[0, 1, 2, 4], [3, 5]], regroup_every=99)
    simulation = simulate(method, units(duration_s=3), radio={"backhaul": "ring"})
    assert simulation.ledger.models_received == 4 * 2 + 2
    assert len(models(simulation, 2, 3)) == 2 * (1 + 1 + 2 + 2) + 2 * 2


def test_the_merge_is_the_score_weighted_mean():
    class Still(Good):
        async def run(self, node):
            await node.pause()
            await node.merge(torch.full_like(await node.weights(), 10.0**node.number), 1)
            await node.remember(group=[0, 1, 2], trust={0: 0.9, 1: 0.5, 2: 0.25})
            await super().run(node)

    weights = simulate(Still(round_s=2), units(3, duration_s=3)).trainer.weights[:, 0]
    assert weights.tolist() == pytest.approx([(1 + 5 + 25) / 1.75, (10 + 0.9 + 25) / 2.15, (100 + 0.9 + 5) / 2.4])


def test_in_one_group_a_stranger_is_trusted_less_than_a_peer():
    trust = simulate(good(groups=1, alpha=20), units(), task=two_domains()).trainer.learners[0].state["trust"]
    assert max(trust[unit] for unit in TRUE_GROUPS[1]) < min(trust[unit] for unit in TRUE_GROUPS[0])


@pytest.mark.parametrize("start_s", [13, 12.000_01, 12.000_02])
def test_units_that_fail_are_not_waited_for_and_rejoin_their_group(start_s):
    outages = [Outage(units=[2, 3], start_s=start_s, end_s=27)]  # unit 2 has the reference at 12 s
    simulation = simulate(good(), units(outages=outages), task=two_domains())
    assert set(models(simulation, 20, 22)) == {(0, 5), (5, 0), (1, 4), (4, 1)}
    assert [learner.steps_taken for learner in simulation.trainer.learners[1:3]] == [41, 14 + math.floor(start_s)]
    assert simulation.measurements.groups() == TRUE_GROUPS
    assert {(2, 0), (0, 2), (3, 4)} <= set(models(simulation, 38, 40))


def test_a_unit_that_never_returns_is_listed_with_its_last_group():
    simulation = simulate(good(), units(outages=[Outage(units=[0], start_s=9)]), task=two_domains())
    assert simulation.measurements.groups() == TRUE_GROUPS


def test_a_unit_without_data_holds_nobody_up():
    prepared = setup(good(), units(7), task=two_domains())
    prepared.nodes[6] = dataclasses.replace(prepared.nodes[6], data=prepared.nodes[6].data[:0])
    simulation = run(prepared)
    assert [entry["group"] for entry in simulation.log if entry["node"] == 0 and "group" in entry][-1] == [0, 2, 5]


def test_a_unit_of_another_method_is_passed_over_as_the_reference():
    simulation = simulate(
        good(), units(7, duration_s=33), task=two_domains(), nodes={1: {"method": Local()}, 6: {"method": Local()}}
    )
    scored = [int(entry["time_s"] / 2) for entry in simulation.log if entry["node"] == 0 and "scores" in entry]
    assert scored == [4, 6, 9, 12, 15]  # the first turn is unit 1's
    assert simulation.measurements.groups() == [[0, 2, 5], [3, 4]]


@pytest.mark.parametrize("unit", [4, -1])
def test_first_groups_name_only_nodes_that_learn(small, unit):
    with pytest.raises(fleetlearn.InputError, match=f"first_groups: there is no node {unit}"):
        fleetlearn.run(method="good", set=small | {"methods.good.first_groups": [[0, 1], [2, unit]]})


def test_a_model_that_fdbd_cannot_read_is_refused_at_the_start():
    with pytest.raises(fleetlearn.InputError, match="without a softmax"):
        simulate(good(), units(duration_s=1), task=problem(lambda: nn.Sequential(nn.Linear(6, 3), nn.LogSoftmax(1))))


def test_a_message_goes_round_a_broken_wire_and_fails_with_one_that_breaks_under_it():
    outcomes = []

    async def script(node):
        for time_s in (0, 5, 9.5, 12) if node.number == 0 else ():
            await fleetlearn.next_round(node, time_s or 1)
            try:
                await node.send(1, await node.weights())
                outcomes.append(node.wired)
            except fleetlearn.LinkError:
                outcomes.append((node.wired, "lost"))

    outages = [Outage(links=[[1, 0]], start_s=4), Outage(links=[[0, 3]], start_s=10)]
    radio = {"backhaul": "ring", "model_mb": 1, "backhaul_mbps": 8}
    simulation = simulate(Script(script=script), units(4, 20, outages), radio=radio)
    assert outcomes == [[1, 2, 3], [1, 2, 3], ([], "lost"), ([], "lost")]
    assert models(simulation, 0, 9) == [(0, 1), (0, 3), (3, 2), (2, 1)]
    assert [(row["outcome"], row["sent_bytes"]) for row in simulation.rows[4:]] == [("left", 500_000), ("left", 0)]


def test_gossip_among_units_follows_the_wires():
    simulation = simulate(Gossip(), units(), radio={"backhaul": "ring"})
    assert {(b - a) % 6 for a, b in models(simulation, 0, 41)} == {1, 5}


@pytest.mark.skipif(not FASHION.is_dir(), reason="Debian's dataset-fashion-mnist is not installed")
def test_on_real_images_good_finds_the_domains_and_beats_fedavg_and_local(shared):
    def idx(name, header):
        return np.frombuffer(gzip.decompress((FASHION / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8, -1, header)

    np.savez("fashion.npz", x=idx("images-idx3", 16).reshape(-1, 28, 28), y=idx("labels-idx1", 8))
    sets = [read_dataset(str(path), 32, silent) for path in (shared / "images/gtsrb.npz", "fashion.npz")]
    np.savez("both.npz", **domains.deal(sets, (4, 2), 200, seed=0))
    settings = domains.settings(Path("both.npz"), (4, 2)) | {"duration": 121, "evaluation.every_s": 121}
    settings["methods.good.regroup_every"] = 2
    ours, *others = fleetlearn.compare("roadside", "good,fedavg,local", set=settings)
    assert ours.groups == [[0, 1, 2, 3], [4, 5]]
    assert ours.accuracy > max(other.accuracy for other in others)
