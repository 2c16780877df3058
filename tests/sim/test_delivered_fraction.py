"""A model that arrives in part counts as the fraction delivered."""

import asyncio
from contextlib import suppress

import pytest

import fleetlearn
from fleetlearn.experiment.folder import read_run
from fleetlearn.node import LinkError
from tests.fleets import Script, moving, simulate


def simulate_transfer(send, movement, **radio):
    """Return the ledger, the rows, and the fraction of entries in each message that node 0's `send` delivered."""
    fractions = []

    async def script(node):
        if node.number == 0:
            with suppress(LinkError, TimeoutError):
                await send(node, await node.weights())
        else:
            fractions.append(float((await node.receive()).message.kept.float().mean()))

    simulation = simulate(Script(script=script), movement, radio=radio)
    return simulation.ledger, simulation.rows, fractions


def test_broadcast_counts_the_fraction_that_each_listener_received():
    ledger, rows, fractions = simulate_transfer(
        lambda node, weights: node.broadcast(weights, block=1), moving(0, 10, 400), loss=[[10, 0], [400, 0.7]]
    )
    assert fractions == [1, pytest.approx(0.3, abs=0.1)]
    assert (ledger.models_sent, ledger.models_received) == (2, pytest.approx(sum(fractions)))
    assert ledger.model_outcomes == pytest.approx({"delivered": sum(fractions), "lost": 2 - sum(fractions)})
    total_bytes, *received_bytes = (row["payload_bytes"] for row in rows if row["link"] == "broadcast")
    assert received_bytes == pytest.approx([total_bytes * fraction for fraction in fractions], abs=1)


def test_cancelled_broadcast_counts_as_sent_and_not_received():
    ledger, _, fractions = simulate_transfer(
        lambda node, weights: asyncio.wait_for(node.broadcast(weights, block=1), 5), moving(0, 10, 20), model_mb=52
    )
    assert (fractions, ledger.models_received, ledger.model_outcomes) == ([], 0, {"cut": 2})


@pytest.mark.parametrize(("partial", "expected"), [(True, 5 / (8 * 52 / 31)), (False, 0)])
def test_interrupted_unicast_counts_the_prefix_only_if_it_is_delivered(partial, expected):
    ledger, _, fractions = simulate_transfer(
        lambda node, weights: node.send(1, weights, partial=partial), moving(0, lambda t: 100 * t), model_mb=52
    )
    assert (ledger.models_received, sum(fractions)) == pytest.approx((expected, expected), abs=0.015)
    assert ledger.model_outcomes["out_of_range"] == pytest.approx(1 - ledger.models_received)


def test_result_stores_a_fractional_count_and_keeps_an_integer_count(small):
    settings = small | {"radio.loss": [[0, 0.4]], "radio.model_mb": 0.2, "radio.retries": 20}
    convoy, gossip = (fleetlearn.run(method=method, set=settings, out=method) for method in ("convoy", "gossip"))
    assert convoy.models_received / convoy.models_sent == pytest.approx(0.6, abs=0.1)
    assert read_run(convoy.out).result.models_received == convoy.models_received == convoy.curve[-1]["models_received"]
    assert type(read_run(gossip.out).result.models_received) is int
