"""What must hold under every method. Invariant 5 is in `tests/learning`, and 8 in `tests/experiment`."""

import dataclasses
import gc
import math
import os
import tracemalloc
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

from fleetlearn.learning.samples import Samples
from fleetlearn.learning.workers import Workers
from fleetlearn.methods import BUILT_IN
from fleetlearn.sim import air, node
from fleetlearn.sim.simulation import Simulation
from tests.fleets import PER_NODE, blobs, moving, problem, setup, simulate, store

RADIO = {"loss": "urban", "model_mb": 8, "sample_kb": 4}
SETTINGS = {"coreset_size": 12, "revisit_s": 3, "round_s": 5, "every_s": 3, "probability": 0.3}
SETTINGS |= {"time_weight": 50, "max_transmit_energy_j": 500}
REACH_EVERYONE = [name for name, kind in BUILT_IN.items() if kind.ideal and not kind.roadside_units]
TRAIN_WHEN_TOLD = ("edge",)
every_method = pytest.mark.parametrize("name", BUILT_IN)
chatting_methods = pytest.mark.parametrize("name", [name for name, kind in BUILT_IN.items() if "chat" in vars(kind)])


def method(name):
    return BUILT_IN[name](**{key: value for key, value in SETTINGS.items() if key in BUILT_IN[name].model_fields})


def traffic(duration_s=40):
    """Nine vehicles that meet and part, one of which leaves and returns, and one of which comes late."""
    weaving = [lambda t, n=n: 90 * n + 250 * math.sin(t / 9 + n) for n in range(7)]
    return moving(*weaving, (200, (0, 12), (21, duration_s)), (350, (15, duration_s)), duration_s=duration_s)


def with_samples_changed(task, ids):
    x = task.train.x.copy()
    x[ids] += 1
    return dataclasses.replace(task, train=store(x, task.train.groups))


@every_method
def test_1_the_test_set_has_no_effect_on_training(name):
    other = dataclasses.replace(problem(), test=store(*blobs(33, seed=5)))
    first, second = (simulate(method(name), traffic(), task=task, radio=RADIO) for task in (problem(), other))
    assert first.curve != second.curve
    assert torch.equal(first.trainer.weights, second.trainer.weights)


@every_method
def test_1_data_out_of_range_reaches_only_a_declared_ceiling(name):
    movement, task = moving(0, 100, 5000), problem()
    changed = with_samples_changed(task, np.arange(2 * PER_NODE, 3 * PER_NODE))
    first, second = (simulate(method(name), movement, task=each, radio=RADIO) for each in (task, changed))
    assert torch.equal(first.trainer.weights[:2], second.trainer.weights[:2]) != (name in REACH_EVERYONE)


@every_method
def test_1_the_true_future_has_no_effect_on_the_past(name):
    def ledger_until_20_s(later_speed_mps):
        movement = moving(0, 150, lambda t: 60 + 5 * t + later_speed_mps * max(0, t - 20), duration_s=40)
        rows = simulate(method(name), movement, radio=RADIO).rows
        return [row for row in rows if row["end_s"] < 20], rows

    (past, whole), (other_past, other_whole) = ledger_until_20_s(0), ledger_until_20_s(90)
    assert past == other_past
    assert (whole != other_whole) == (name != "local" and name not in REACH_EVERYONE)


@every_method
@pytest.mark.parametrize("shared_channel", [False, True])
def test_2_every_byte_takes_airtime_on_a_half_duplex_radio_and_is_in_the_ledger(name, shared_channel):
    simulation = simulate(method(name), traffic(), radio=RADIO | {"shared_channel": shared_channel})
    rows = simulation.rows
    assert sum(row["sent_bytes"] for row in rows) == simulation.ledger.bytes_sent == simulation.curve[-1]["bytes_sent"]
    assert bool(rows) == (name != "local")
    assert any(row["link"] == "ideal" for row in rows) == BUILT_IN[name].ideal

    spans = defaultdict(list)
    for row in (row for row in rows if row["link"] == "radio"):
        assert row["end_s"] - row["start_s"] >= 8 * (row["sent_bytes"] - 1) / 31e6 - 2e-6
        assert row["outcome"] != "delivered" or row["sent_bytes"] >= row["payload_bytes"]
        for radio in [row["sender"]] + [row["receiver"]] * (row["outcome"] != "unheard"):
            spans[radio].append((row["start_s"], row["end_s"]))
    assert all(a[1] <= b[0] + 2e-6 for own in spans.values() for a, b in pairwise(sorted(own)))

    started = Counter(
        (row["receiver"], math.floor(row["start_s"]))
        for row in rows
        if (row["content"], row["outcome"]) == ("answer", "delivered")
    )
    assert max(started.values(), default=1) == 1


@every_method
def test_2_no_node_trains_faster_than_it_can_or_while_absent(name):
    simulation = simulate(method(name), traffic(), radio=RADIO)
    steps, most = [learner.steps_taken for learner in simulation.trainer.learners[:9]], [40] * 7 + [31, 25]
    assert steps == most or (name in TRAIN_WHEN_TOLD and any(steps) and np.less_equal(steps, most).all())
    away = [row for row in simulation.rows if 12.2 < row["start_s"] < 21 and row["outcome"] == "delivered"]
    assert not any(7 in (row["sender"], row["receiver"]) for row in away)


@chatting_methods
def test_2_when_every_packet_is_lost_nothing_is_learnt_from_others(name):
    deaf = simulate(method(name), traffic(), radio=RADIO | {"loss": [[0, 1]]})
    alone = simulate(method(name), traffic(), radio=RADIO | {"range_m": 1e-6})
    heard = simulate(method(name), traffic(), radio=RADIO)
    assert torch.equal(deaf.trainer.weights, alone.trainer.weights)
    assert not torch.equal(deaf.trainer.weights, heard.trainer.weights)
    assert {"delivered", "lost"} <= {row["outcome"] for row in heard.rows}


@chatting_methods
def test_3_what_arrives_is_what_the_sender_had_when_it_began(name, monkeypatch):
    def frozen(message):
        return repr(message.values.tolist() if hasattr(message, "kept") else message)

    compared, transmit = [], node.SimNode._transmit

    async def watched(self, peer, message, partial, deliver, *power):
        before = frozen(message)

        def check(arrived):
            compared.append((frozen(arrived), before, arrived is message and not isinstance(message, float | None)))
            deliver(arrived)

        await transmit(self, peer, message, partial, check, *power)

    monkeypatch.setattr(node.SimNode, "_transmit", watched)
    simulate(method(name), traffic(), radio=RADIO)
    assert compared
    assert all(arrived == before and not is_same_object for arrived, before, is_same_object in compared)


@every_method
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_4_numbers_depend_on_the_seed_and_not_on_the_workers(name, dropout):
    def outcome(jobs, seed=0):
        task = problem(lambda: nn.Sequential(nn.Linear(6, 16), nn.Dropout(dropout), nn.ReLU(), nn.Linear(16, 3)))
        torch.manual_seed(jobs)
        simulation = simulate(method(name), traffic(), task=task, radio=RADIO, jobs=jobs, seed=seed)
        return simulation.trainer.weights.tolist(), simulation.curve, simulation.rows

    assert outcome(jobs=1) == outcome(jobs=3) != outcome(jobs=1, seed=1)


@every_method
def test_6_statistics_merge_but_counters_private_and_frozen_tensors_do_not(name):
    def build():
        return nn.Sequential(nn.Linear(6, 8).requires_grad_(False), nn.BatchNorm1d(8), nn.Linear(8, 3))

    task = problem(build, private=("2.*",))
    options = {"task": task, "nodes": {1: {"steps_per_second": 2}}}
    simulation, alone = (simulate(each, moving(0, 50), **options) for each in (method(name), method("local")))
    state, state_alone = simulation.state_dict(0), alone.state_dict(0)

    assert simulation.tariff.model_bytes == 4 * 4 * 8
    steps = [learner.steps_taken for learner in simulation.trainer.learners[:2]]
    assert [int(simulation.state_dict(n)["1.num_batches_tracked"]) for n in (0, 1)] == steps
    assert steps[0] > 0 and (steps == [30, 60] or name in TRAIN_WHEN_TOLD)
    assert torch.equal(state["0.weight"], task.model[0].weight)
    assert torch.equal(state["1.running_mean"], state_alone["1.running_mean"]) == (name == "local")
    assert torch.equal(state["2.weight"], simulation.state_dict(1)["2.weight"]) == (name == "centralised")


@pytest.mark.parametrize("name", [name for name, kind in BUILT_IN.items() if not kind.pools_data])
def test_6_a_diverged_model_does_not_spread(name):
    prepared = setup(method(name), moving(0, 50, 100), radio=RADIO)
    with Workers(1) as workers, open(os.devnull, "w") as ledger:  # noqa: PTH123
        simulation = Simulation(prepared, ledger, ledger, workers)
        simulation.trainer.weights[2] = math.nan
        simulation.run(lambda _done: None, lambda _row: None)
    assert simulation.trainer.weights[:2].isfinite().all()
    assert name not in ("gossip", "fedavg") or simulation.measurements.updates_refused


@every_method
def test_7_memory_is_flat_and_a_sample_is_held_once(name):
    def heap(done):
        if done in (0.5, 0.98):
            gc.collect()
            tensors = sum(type(item) in (torch.Tensor, Samples, air._Transfer) for item in gc.get_objects())
            marks.append((tracemalloc.get_traced_memory()[0], tensors))

    marks = []
    prepared = setup(method(name), moving(0, 50, 100, 150, duration_s=100), radio={"loss": "urban"})
    with Workers(1) as workers, open(os.devnull, "w", buffering=1) as ledger:  # noqa: PTH123
        simulation = Simulation(prepared, ledger, ledger, workers)
        tracemalloc.start()
        try:
            simulation.run(heap, lambda _row: None)
        finally:
            tracemalloc.stop()
    (early_bytes, early_objects), (late_bytes, late_objects) = marks
    assert late_bytes - early_bytes < 60_000
    assert late_objects - early_objects < 30
    for learner in simulation.trainer.learners:
        assert len(np.unique(learner.holding.samples.ids)) == len(learner.holding.samples) <= 4 * PER_NODE
