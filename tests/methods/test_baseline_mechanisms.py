"""Each baseline's own mechanism acts at the LbChat paper's model size and radio rate."""

import numpy as np
import pytest
import torch

from fleetlearn.methods import CachedDfl, DflDds, Local, RsuL
from tests.fleets import moving, simulate

RADIO = {"model_mb": 52}
MODEL_AIRTIME_S = 8 * 52 / 31


def create_paused_method(cls, **settings):
    """Return a method whose nodes do not train, and start with every weight at 10 ** node.number."""

    class Paused(cls):
        async def run(self, node):
            await node.pause()
            await node.merge(torch.full_like(await node.weights(), 10.0**node.number), 1)
            await super().run(node)

    return Paused(**settings)


def get_model_rows(simulation):
    return [row for row in simulation.rows if row["content"] == "model" and row["outcome"] == "delivered"]


def get_cached_owners(simulation, node_id):
    return {cached.owner for cached in simulation.trainer.learners[node_id].state["cache"]}


def create_relay_movement(second_contact_s):
    """Node 1 meets node 0 and then node 2, which is never in range of node 0."""
    return moving(0, (lambda t: 0 if t < 35 else 5000, (0, 32), (40, 40 + second_contact_s)), 5000, duration_s=121)


@pytest.mark.parametrize(
    ("model_mb", "bandwidth_mbps", "expected"), [(52, 31, 111 / 3), (5, 3, 111 / 3), (0.1, 31, 48 / 3)]
)
def test_cached_dfl_averages_a_relayed_model_at_default_settings(model_mb, bandwidth_mbps, expected):
    radio = {"model_mb": model_mb, "bandwidth_mbps": bandwidth_mbps}
    simulation = simulate(create_paused_method(CachedDfl), create_relay_movement(50), radio=radio)
    assert get_cached_owners(simulation, 2) == {0, 1}
    assert any(point.get("relayed_fraction") for point in simulation.curve)
    assert simulation.trainer.weights[2, 0] == pytest.approx(expected)


def test_cached_dfl_starts_no_relay_that_exceeds_an_explicit_budget():
    simulation = simulate(CachedDfl(budget_s=30), create_relay_movement(50), radio=RADIO)
    assert get_cached_owners(simulation, 2) == {1}
    assert simulation.ledger.models_sent == 4


def test_cached_dfl_does_not_relay_a_model_that_expires_before_the_next_average():
    simulation = simulate(CachedDfl(most_rounds=1.5), create_relay_movement(50), radio=RADIO)
    assert simulation.ledger.models_sent == 4


@pytest.mark.parametrize("round_s", [4, 15, 60])
def test_dfl_dds_credits_a_peer_with_its_actual_contribution_to_the_weights(round_s):
    class SingleChat(DflDds):
        def priority(self, node, peer):
            return "sources" not in node.state

        def sources(self, node):
            return {node.number: (100.0, 40)}

    method = create_paused_method(SingleChat, round_s=round_s)
    simulation = simulate(method, moving(0, 50, duration_s=40), radio=RADIO)
    peer_contribution = (simulation.trainer.weights[0] - 1) / (10 - 1)
    sources = simulation.trainer.learners[0].state["sources"]
    assert peer_contribution.max() == pytest.approx(0.5, abs=1e-3)
    assert (peer_contribution.min() > 0) == (round_s == 60)
    assert sources[1][0] / 100 == pytest.approx(float(peer_contribution.mean()), abs=1e-4)
    assert sources[0][0] + sources[1][0] == pytest.approx(100, abs=1e-3)


def test_rsu_l_serves_every_vehicle_in_turn_at_the_radio_rate():
    movement = moving(10, 20, 30, 40, duration_s=120, roadside=[0])
    simulation = simulate(create_paused_method(RsuL), movement, radio=RADIO)
    rows = get_model_rows(simulation)
    expected_transfers = [pair for vehicle in range(4) for pair in ((vehicle, 4), (4, vehicle))]
    assert [(row["sender"], row["receiver"]) for row in rows] == expected_transfers
    assert [row["end_s"] - row["start_s"] for row in rows] == pytest.approx([MODEL_AIRTIME_S] * 8, abs=0.01)
    assert simulation.trainer.weights[:, 0].tolist() == pytest.approx([1, 5.5, 52.75, 526.375, 526.375])
    assert "ideal" not in simulation.ledger.bytes_by_link


def test_rsu_l_keeps_the_steps_that_a_vehicle_takes_during_the_transfers():
    movement = moving(10, duration_s=29, roadside=[0])
    served, isolated = (simulate(method, movement, radio=RADIO) for method in (RsuL(), Local()))
    assert len(get_model_rows(served)) == 2
    np.testing.assert_allclose(served.trainer.weights[0], isolated.trainer.weights[0], atol=1e-5)


def test_rsu_l_loses_an_upload_when_the_vehicle_leaves_range():
    movement = moving(lambda t: 300 + 30 * t, duration_s=30, roadside=[0])
    simulation = simulate(RsuL(), movement, radio=RADIO)
    assert simulation.ledger.model_outcomes == {"out_of_range": 1}
