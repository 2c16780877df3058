"""Federated rounds at edge servers, which select vehicles and allocate their resources (Xiao et al.)."""

import asyncio
import itertools
import math
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor

from fleetlearn.allocation.policies import Policy
from fleetlearn.allocation.problem import Problem
from fleetlearn.defaults import MAX_BLUR_PX, WEIGHT
from fleetlearn.errors import InputError
from fleetlearn.methods.exchange import try_send
from fleetlearn.methods.roadside import nearest_unit
from fleetlearn.node import Envelope, Method, Node, next_round
from fleetlearn.radio.beacon import BEACON_PERIOD_S, Beacon
from fleetlearn.radio.model import distance_m

_REPLY_S = 0.5
_MOST_ROUNDS_AHEAD = 5
_UPLOAD_J_PER_BIT = 1.5e-6
_MOST_GAIN = 1.75  # from 2 up, servers that all make the same step would overshoot ever further
_PLANNED_SHARE = 0.7  # of a predicted stay: plans are inexact, and uploads wait for each other


class Invitation(NamedTuple):
    round: int
    model: Tensor


class Report(NamedTuple):
    speed_mps: float
    blur_px: float
    cycles_per_step: float
    link_state: float
    max_cpu_hz: float
    rounds_trained: int


class Order(NamedTuple):
    round: int
    steps: int
    cpu_hz: float
    power_w: float


class Edge(Method):
    """Roadside servers choose passing vehicles, set their frequency and power, and average their models."""

    roadside_units = 3

    select: int = Field(4, ge=1, le=1000, description="Vehicles that train in a round, where so many can")
    policy: str = Field(
        "optimal", description='"optimal", "vbs", "pbs", "random", "aos", "ros", "nos", or two as in "random+nos"'
    )
    solver: Literal["exact", "paper"] = Field("exact", description="What optimises")
    take_turns: bool = Field(
        True,
        description=f"Whether a vehicle that is over {_MOST_ROUNDS_AHEAD} rounds of training ahead of enough others "
        "waits, under optimal selection. False is the paper's",
    )
    share_time: bool = Field(
        True,
        description="Whether the selected vehicles share the cost of a second, since they spend it together. "
        "False is the paper's",
    )
    steps_per_iteration: float = Field(10, gt=0, le=1e6, description="Training steps in one local iteration")
    time_weight: float = Field(WEIGHT, ge=0, le=1e6, description="The cost of a second")
    energy_weight: float = Field(WEIGHT, ge=0, le=1e6, description="The cost of a joule")
    max_transmit_energy_j: float | None = Field(
        None, gt=0, le=1e9, description="The most for one upload. Unset, it is 1.5 for each megabit of the model"
    )
    max_blur_px: float = Field(MAX_BLUR_PX, ge=0, description="Vehicles whose camera blurs more are not selected")

    @field_validator("policy")
    @classmethod
    def _is_a_policy(cls, name: str) -> str:
        Policy.named(name)
        return name.lower()

    def model_post_init(self, _context: Any) -> None:
        if not self.time_weight + self.energy_weight:
            raise InputError("methods.edge: time_weight and energy_weight are both 0. Raise one.")

    async def run(self, node: Node) -> None:
        await node.pause()
        work: asyncio.Task[None] | None = None
        invited_by = None
        while True:
            letter = await node.receive()
            message, answer = letter.message, None
            if not isinstance(message, Invitation | Order):  # it is from a vehicle of another method
                continue
            is_free = work is None or work.done()
            is_its_server = nearest_unit(node) in (letter.sender, None)
            if is_free and is_its_server and isinstance(message, Invitation) and await node.merge(message.model, 1):
                invited_by, answer = letter.sender, self.report(node)
            elif is_free and isinstance(message, Order) and letter.sender == invited_by:
                work = asyncio.create_task(self.work(node, letter.sender, message))
                continue
            await try_send(node, letter.sender, (message.round, answer))

    def report(self, node: Node) -> Report | None:
        own, trained = node.hardware, node.state.get("rounds_trained", 0)
        blur_px = float(own.camera.blur_px(node.speed_mps))
        report = Report(node.speed_mps, blur_px, own.cycles_per_step, own.link_state, own.max_cpu_hz, trained)
        return report if len(node.data) else None

    async def work(self, node: Node, server: int, order: Order) -> None:
        await node.train(order.steps, cpu_hz=order.cpu_hz)
        await node.remember(rounds_trained=node.state.get("rounds_trained", 0) + 1)
        await try_send(node, server, (order.round, await node.weights()), order.power_w)

    async def serve(self, node: Node) -> None:
        for number in itertools.count():
            start = await node.weights()
            invitations = dict.fromkeys(
                (each.node for each in node.neighbours() if not each.is_roadside), Invitation(number, start)
            )
            orders, within_s = self.orders(node, number, await _ask(node, invitations, _REPLY_S, Report))
            models = await _ask(node, orders, within_s, Tensor)
            for vehicle in orders:
                node.record("updates_arrived", vehicle in models)
            if models:
                change = torch.stack(list(models.values())).mean(0)  # Eq. 7
                change[: node.trainable_entries] -= start[: node.trainable_entries]
                if await _apply(node, change):
                    await asyncio.gather(*(try_send(node, server, change) for server in node.wired))
            await _ask(node, {}, BEACON_PERIOD_S * (not orders), Tensor)
            await next_round(node, BEACON_PERIOD_S / 4)

    def orders(self, node: Node, number: int, reports: dict[int, Report]) -> tuple[dict[int, Order], float]:
        """What the chosen vehicles are to do, and how long to wait for them."""
        heard = [beacon for beacon in node.neighbours() if beacon.node in reports]
        if not heard:
            return {}, 0
        speed_mps, blur_px, cycles, link_state, max_cpu_hz, trained = np.array([reports[b.node] for b in heard]).T
        range_m = node.radio.settings.range_m
        stay_s = np.array([beacon.contact_s(node.beacon(), node.time_s, range_m) for beacon in heard])
        problem = Problem.of(
            self.steps_per_iteration * cycles,
            8 * node.model_bytes / link_state,
            _PLANNED_SHARE * stay_s,
            max_cpu_hz,
            self.max_transmit_energy_j or _UPLOAD_J_PER_BIT * 8 * node.model_bytes,
            self.time_weight / (self.select if self.share_time else 1),
            self.energy_weight,
        ).up_to_power((node.beacon().bandwidth_bps / link_state) ** 2)
        able = np.flatnonzero(
            (blur_px <= self.max_blur_px) & (problem.most_iterations() * self.steps_per_iteration >= 1)
        )
        policy, count = Policy.named(self.policy), min(self.select, len(able))
        if not count:
            return {}, 0
        if self.take_turns and policy.selection == "optimal":
            able = able[trained[able] <= np.sort(trained[able])[count - 1] + _MOST_ROUNDS_AHEAD]
        # On a network of roads, the vehicle nearest the entrance is that with the farthest still to go.
        position_m = np.array([-_ahead_m(beacon, stay) for beacon, stay in zip(heard, stay_s, strict=True)])
        places, found = policy.decide(problem[able], count, speed_mps[able], position_m[able], self.solver, node.random)

        chosen, steps = able[places], max(1, round(found.iterations * self.steps_per_iteration))
        node.record("local_steps", steps)
        computing_s = steps * cycles[chosen] / found.cpu_hz
        within_s = min(computing_s.max() + 2 * problem[chosen].upload_s(found.power_w).sum(), stay_s[chosen].max())
        settings = zip(chosen, found.cpu_hz.tolist(), found.power_w.tolist(), strict=True)
        return {heard[n].node: Order(number, steps, *own) for n, *own in settings}, within_s + _REPLY_S


async def _apply(node: Node, change: Tensor) -> bool:
    """One server's round, as every wired server takes it in: a step of the weights, and statistics to average."""
    servers, own, weights = 1 + len(node.wired), await node.weights(), slice(node.trainable_entries)
    changed = own.lerp(change, 1 / servers)
    # At the square root of their number, the sum of the servers' steps is as noisy as one server's alone.
    changed[weights] = own[weights] + min(math.sqrt(servers), _MOST_GAIN) / servers * change[weights]
    return await node.merge(changed, 1)


def _ahead_m(beacon: Beacon, stay_s: float) -> float:
    way = beacon.planned(beacon.time_s + np.linspace(0, stay_s, 20))
    return float(distance_m(way[1:], way[:-1]).sum())


async def _ask(node: Node, letters: dict[int, Any], within_s: float, kind: type) -> dict[int, Any]:
    """Send each vehicle its letter, and collect the answers of this kind. Other servers' changes are made."""
    waiting = {vehicle for vehicle, letter in letters.items() if await try_send(node, vehicle, letter)}
    answers = {}
    with suppress(TimeoutError):
        async with asyncio.timeout(within_s):
            while waiting or not letters:
                match await node.receive():
                    case Envelope(sender, Tensor() as change) if sender in node.wired:
                        await _apply(node, change)
                    case Envelope(sender, (int(number), answer)) if (
                        sender in waiting and number == letters[sender].round
                    ):
                        waiting.remove(sender)
                        if isinstance(answer, kind):
                            answers[sender] = answer
    return answers
