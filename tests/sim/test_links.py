"""Radio, wires and chats, as a method meets them."""

import asyncio
import dataclasses
from contextlib import suppress

import numpy as np
import pytest
import torch

from fleetlearn.methods import Gossip, Local, Sco
from fleetlearn.node import LinkError
from fleetlearn.radio.beacon import BEACON_BYTES
from tests.fleets import Script, Talk, moving, run, setup, simulate

TEN_SECONDS = {"model_mb": 38.75}  # at 31 Mbps


def sends(pairs, inbox=None, delay_s=0, **options):
    """A method in which each sender sends its model once, and every node collects what it gets."""

    async def script(node):
        if node.number in pairs:
            await asyncio.sleep(delay_s * node.number)
            with suppress(LinkError):
                await node.send(pairs[node.number], await node.weights(), **options)
        while inbox is not None:
            inbox.append((node.number, await node.receive()))

    return Script(script=script)


def ends_s(simulation):
    return [row["end_s"] for row in simulation.rows]


@pytest.mark.parametrize(
    ("movement", "outcome", "end_s"),
    [
        (moving(0, 100), "delivered", 10),
        (moving(0, lambda t: 380 + 30 * t), "out_of_range", 4),
        (moving(0, (100, (0, 6))), "left", 6),
        (moving((0, (0, 3)), 100), "left", 3),
        (moving(0, 100, duration_s=7), "cut", 7),
    ],
)
def test_a_transfer_ends_with_its_contact_and_is_charged_what_it_sent(movement, outcome, end_s):
    inbox = []
    (row,) = simulate(sends({0: 1}, inbox), movement, radio=TEN_SECONDS).rows
    assert (row["outcome"], len(inbox)) == (outcome, outcome == "delivered")
    assert row["end_s"] == pytest.approx(end_s, abs=0.06)
    assert row["sent_bytes"] == pytest.approx(row["end_s"] * 31e6 / 8, rel=1e-3)


def test_partial_delivery_hands_over_what_arrived():
    inbox = []
    simulate(sends({0: 1}, inbox, partial=True), moving(0, lambda t: 380 + 30 * t), radio=TEN_SECONDS)
    kept = inbox[0][1].message.kept
    assert kept.float().mean() == pytest.approx(0.4, abs=0.02)
    assert kept[: kept.sum()].all()


def test_the_slower_radio_sets_the_pace_and_a_busy_one_makes_others_wait():
    slow = {2: {"bandwidth_bps": 15.5e6}}
    simulation = simulate(sends({0: 1, 2: 1}), moving(0, 10, 20, duration_s=40), radio=TEN_SECONDS, nodes=slow)
    assert ends_s(simulation) == pytest.approx([10, 30], abs=0.01)


@pytest.mark.parametrize(
    ("shared", "apart_m", "expected"), [(False, 100, [10, 14]), (True, 100, [16, 20]), (True, 2000, [10, 14])]
)
def test_on_a_shared_channel_transfers_in_range_divide_the_airtime(shared, apart_m, expected):
    radio = TEN_SECONDS | {"shared_channel": shared}
    simulation = simulate(sends({0: 1, 2: 3}, delay_s=2), moving(0, 10, apart_m, apart_m + 10), radio=radio)
    assert ends_s(simulation) == pytest.approx(expected, abs=0.01)


def test_a_link_model_of_ones_own_sets_rate_and_loss():
    prepared = setup(sends({0: 1}), moving(0, 100), radio=TEN_SECONDS)
    radio = dataclasses.replace(prepared.radio, link_model=lambda a, b, t: (np.where(t < 4, 31e6, 15.5e6), 0 * t))
    assert ends_s(run(dataclasses.replace(prepared, radio=radio))) == pytest.approx([16], abs=0.06)


@pytest.mark.parametrize(("backhaul", "hops"), [("full", [(1, 4)]), ("ring", [(1, 5), (5, 4)])])
def test_wires_carry_a_message_the_short_way_and_charge_each_hop(backhaul, hops):
    inbox, movement = [], moving(0, roadside=[0, 1e4, 2e4, 3e4, 4e4])
    simulation = simulate(sends({1: 4}, inbox), movement, radio={"model_mb": 125, "backhaul": backhaul})
    assert [(row["sender"], row["receiver"]) for row in simulation.rows] == hops
    assert ends_s(simulation)[-1] == pytest.approx(len(hops), abs=1e-4)
    assert [(node, envelope.sender) for node, envelope in inbox] == [(4, 1)]
    assert simulation.ledger.bytes_sent == pytest.approx(125e6 * len(hops), abs=100)
    assert simulation.ledger.models_received == 1


def test_a_broadcast_is_charged_once_and_each_listener_hears_its_own_blocks():
    heard = {}

    async def script(node):
        if node.number == 0:
            await node.broadcast(torch.ones(375_000), block=375)  # a block to a packet
        else:
            heard[node.number] = (await node.receive()).message.kept.float().mean().item()

    simulation = simulate(Script(script=script), moving(0, 40, 450, 600), radio={"loss": "urban"})
    assert heard == pytest.approx({1: 1, 2: 1 - 0.248}, abs=0.04)
    assert simulation.ledger.bytes_sent == pytest.approx(1.5e6, abs=100)


@pytest.mark.parametrize(
    ("slowed", "seconds"),
    [({"nodes": {2: {"bandwidth_bps": 2e6}}}, 4), ({"radio": {"link_model": "link.py:slow"}}, 8)],
)
def test_a_broadcast_slows_down_for_slow_radios_and_links(slowed, seconds, tmp_path):
    (tmp_path / "link.py").write_text("def slow(a, b, times_s):\n    return 1e6, 0\n")
    heard = {}

    async def script(node):
        if node.number == 0:
            await node.broadcast(await node.weights())
        else:
            await node.receive()
            heard[node.number] = node.time_s

    radio = {"model_mb": 1, "loss": "none"} | slowed.get("radio", {})
    simulate(Script(script=script), moving(0, 10, 20), radio=radio, nodes=slowed.get("nodes", {}))
    assert heard == pytest.approx({1: seconds, 2: seconds}, abs=0.01)


def test_beacons_are_heard_in_range_lost_by_distance_and_charged_in_aggregate():
    heard = []

    async def script(node):
        while node.number == 0:
            heard.extend(beacon.node for beacon in node.neighbours())
            await asyncio.sleep(1)

    movement = moving(0, 40, 450, 501, (40, (100, 200)), duration_s=400)
    simulation = simulate(Script(script=script), movement, radio={"loss": "highway"})
    assert np.bincount(heard).tolist() == [0, 400, pytest.approx(0.35 * 400, abs=30), 0, 100]
    assert simulation.ledger.bytes_sent == BEACON_BYTES * (4 * 400 + 100) == 184 * 1700


def test_each_side_of_a_chat_sees_the_other_and_no_node_is_in_two():
    open_chats, pairs = set(), []

    async def talk(node, link):
        assert node.number not in open_chats
        open_chats.add(node.number)
        pairs.append((await link.swap((node.number, link.is_caller)), (link.peer.node, not link.is_caller)))
        await asyncio.sleep(0.7)
        open_chats.remove(node.number)

    simulation = simulate(Talk(talk=talk), moving(0, 10, 20, 30, 40))
    assert len(pairs) == 2 * simulation.measurements.chats > 40
    assert all(told == expected for told, expected in pairs)
    assert "busy" in {row["content"] for row in simulation.rows}


@pytest.mark.parametrize(("peer_waits", "after_s"), [(True, 5), (False, 0)])
def test_a_chat_ends_when_the_peer_is_silent_or_hangs_up(peer_waits, after_s):
    waits_s = []

    async def talk(node, link):
        started_s = node.time_s
        if link.is_caller or peer_waits:
            with pytest.raises(LinkError):
                await link.receive()
            waits_s.append(node.time_s - started_s)

    simulate(Talk(talk=talk), moving(0, 10))
    assert len(waits_s) > 5
    assert waits_s == pytest.approx([after_s] * len(waits_s), abs=1e-6)


def test_nodes_chat_only_with_those_that_run_their_method():
    others = {2: {"method": Local()}, 3: {"method": Sco()}}
    rows = simulate(Gossip(), moving(0, 10, 20, 30), nodes=others).rows
    talking = {row["sender"] for row in rows if row["content"] in ("model", "samples")}
    assert talking == {0, 1}


@pytest.mark.parametrize("shared_channel", [False, True])
def test_broadcasts_that_begin_together_take_turns_and_all_hear_each(shared_channel):
    heard = []

    async def script(node):
        await node.broadcast(await node.weights())
        while True:
            heard.append(((await node.receive()).sender, node.number))

    radio = {"model_mb": 3.875, "shared_channel": shared_channel}
    simulation = simulate(Script(script=script), moving(*range(0, 60, 10)), radio=radio)
    assert sorted(heard) == [(a, b) for a in range(6) for b in range(6) if a != b]
    assert max(ends_s(simulation)) == pytest.approx(6, abs=0.01)


def test_a_node_that_waits_to_send_can_still_receive():
    simulation = simulate(sends({0: 3, 1: 3, 2: 1}), moving(0, 10, 20, 30), radio=TEN_SECONDS)
    assert {row["sender"]: round(row["end_s"]) for row in simulation.rows} == {0: 10, 2: 10, 1: 20}


def test_neighbours_that_take_no_calls_or_run_another_method_do_not_starve_a_node():
    class LowestFirst(Gossip):
        def priority(self, node, peer):
            return 1 / (1 + peer.node)

    others = {node: {"method": Local() if node < 3 else Sco()} for node in range(6)}
    rows = simulate(LowestFirst(), moving(*range(8)), nodes=others).rows
    assert sum(row["content"] == "model" for row in rows) > 40
