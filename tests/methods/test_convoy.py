import asyncio
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fleetlearn.learning.quantisation import Quantised
from fleetlearn.methods import CachedDfl, Convoy, Gossip, Local
from tests.fleets import PER_NODE, Script, moving, simulate

RADIO = {"model_mb": 8, "loss": "urban"}


@given(st.integers(2, 8), st.integers(1, 700), st.integers(0, 3))
def test_a_quantised_entry_is_within_one_step_and_takes_its_bits(bits, size, exact):
    random = np.random.default_rng(size)
    vector = torch.from_numpy(random.normal(size=size + exact).astype(np.float32))
    quantised = Quantised.of(vector, bits, random, exact)
    steps = torch.cat(
        [(part.abs().max() / (2 ** (bits - 1) - 1)).expand(len(part)) for part in vector[:size].split(256)]
    )
    assert ((quantised.vector() - vector)[:size].abs() <= 1.0001 * steps).all()
    assert torch.equal(quantised.vector()[size:], vector[size:])
    assert quantised.codes.nbytes == math.ceil(size * bits / 8)


def test_rounding_has_no_bias_and_parts_that_do_not_fit_give_nothing():
    vector, random = torch.tensor([1, 0.3, -0.8, 0]), np.random.default_rng(0)
    mean = torch.stack([Quantised.of(vector, 2, random).vector() for _ in range(4000)]).mean(0)
    torch.testing.assert_close(mean, vector, atol=0.03, rtol=0)
    sound = Quantised.of(vector, 8, random)
    faults = [
        {"entries": 10**12},
        {"bits": 64},
        {"codes": vector},
        {"scales": None},
        {"kept": torch.ones(3, dtype=bool)},
    ]
    assert [sound._replace(**fault).vector() for fault in faults] == [None] * 5


def test_each_listener_hears_its_own_share_of_the_packets_and_only_those_samples_count():
    heard = {}

    async def script(node):
        if node.number == 0:
            await node.broadcast((7, Quantised.of(torch.ones(300_000), 8, node.random)), block=1400)
            await node.broadcast(node.data, block=1)
        else:
            (label, model), samples = [(await node.receive()).message for _ in range(2)]
            heard[node.number] = label, 1 if model.kept is None else float(model.kept.float().mean()), len(samples)
            await node.absorb(samples)

    simulation = simulate(Script(script=script), moving(0, 10, 400), radio={"loss": [[10, 0], [400, 0.3]]})
    assert heard[1] == (7, 1, PER_NODE)
    assert heard[2][1] == pytest.approx(0.7, abs=0.1) and 15 < heard[2][2] < 38
    assert simulation.ledger.samples_shared == PER_NODE + heard[2][2]


def test_those_who_wait_for_silence_speak_in_the_order_that_they_came():
    turns = []

    async def script(node):
        await asyncio.sleep([0, 0.3, 0.1, 0.2][node.number])
        await node.silence()
        turns.append((node.number, round(node.time_s)))
        await node.broadcast(await node.weights())

    simulate(Script(script=script), moving(0, 10, 20, 30), radio={"model_mb": 1, "bandwidth_mbps": 8})
    assert turns == [(0, 0), (2, 1), (3, 2), (1, 3)]


def test_convoy_agrees_better_than_gossip_on_a_fraction_of_the_bytes_and_shares_no_sample():
    movement = moving(*range(0, 480, 40), duration_s=60)
    convoy, gossip = (simulate(method, movement, radio=RADIO | {"model_mb": 20}) for method in (Convoy(), Gossip()))
    assert convoy.curve[-1]["disagreement"] < gossip.curve[-1]["disagreement"]
    assert convoy.ledger.bytes_sent < gossip.ledger.bytes_sent / 5
    assert convoy.ledger.samples_shared == 0


def test_with_the_setting_it_shares_its_own_samples_once_with_each_audience_and_no_others():
    simulation = simulate(Convoy(share_samples=True, samples_each=25), moving(0, 400, 800, duration_s=60))
    first, middle, _ = (learner.holding.samples.ids // PER_NODE for learner in simulation.trainer.learners)
    assert set(first) == {0, 1} and set(middle) == {0, 1, 2}
    assert np.count_nonzero(first == 1) == 25


def test_a_latecomer_takes_a_trained_model_and_does_not_spoil_it():
    movement = moving(0, (50, (100, 120)), duration_s=120)
    alone, weighed, equal = (
        simulate(method, movement).trainer.weights for method in (Local(), Convoy(), Convoy(by_experience=False))
    )
    assert ((weighed - alone[0]).norm(dim=1) < 0.3 * (equal - alone[0]).norm(dim=1)).all()


def test_roadside_units_relay_between_vehicles_that_never_meet():
    def disagreement(**units):
        return simulate(Convoy(), moving(0, 5000, duration_s=120, **units)).curve[-1]["disagreement"]

    assert disagreement(roadside=[100, 5100]) < 0.7 * disagreement()


def test_cached_dfl_carries_a_model_to_one_that_its_owner_never_meets_and_averages_by_data():
    class Still(CachedDfl):
        async def run(self, node):
            await node.pause()
            await node.merge(torch.full_like(await node.weights(), 10.0**node.number), 1)
            await super().run(node)

    ferry = moving(0, (lambda t: 0 if t < 10 else 5000, (0, 8), (12, 21)), 5000, duration_s=21)
    weights = simulate(Still(round_s=20), ferry).trainer.weights[:, 0]
    assert weights.tolist() == pytest.approx([11 / 2, 111 / 3, 111 / 3])
    assert simulate(Still(round_s=20, most_rounds=0.75), ferry).trainer.weights[2, 0] == pytest.approx(55)


@pytest.mark.parametrize(("vehicles", "speaks"), [(2, True), (3, False)])
def test_a_unit_leaves_the_air_to_vehicles_that_have_company(vehicles, speaks):
    rows = simulate(Convoy(), moving(*range(vehicles), duration_s=40, roadside=[50])).rows
    assert any(row["sender"] == vehicles and row["link"] == "broadcast" for row in rows) == speaks
