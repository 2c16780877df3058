"""Convoy: nodes take turns to broadcast a coarse model, and every listener moves toward whatever it heard."""

import asyncio

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fleetlearn.learning.compression import Sparse
from fleetlearn.learning.quantisation import Quantised
from fleetlearn.learning.samples import Samples
from fleetlearn.methods.exchange import try_send
from fleetlearn.node import Envelope, Method, Node
from fleetlearn.radio.beacon import BEACON_PERIOD_S

_LABEL_BYTES, _NEW_AUDIENCE, _SERVED_FOR_S, _MOST_TO_RELAY_TO = 8, 0.25, 900, 2
_MAX_EXPERIENCE = 1_000_000
"""In steps. Local and claimed experience both saturate here, so a false claim cannot stop later merges."""


class Convoy(Method):
    """Take turns to broadcast the model at a few bits a weight, and move toward every packet of it that is heard."""

    needs_units = False

    share: float = Field(0.3, gt=0, lt=1, description="Weight given to a model that is as well trained as the own")
    bits: int = Field(6, ge=2, le=8, description="For each weight that is sent")
    air_share: float = Field(0.8, gt=0, le=10, description="Share of the time that a neighbourhood aims to talk")
    every_s: float = Field(10, gt=0, description="The least time between a node's turns")
    catch_up: bool = Field(True, description="Whether a model is credited with the steps taken while it was on air")
    by_experience: bool = Field(True, description="Whether a model counts for more if it has had more training")
    in_packets: bool = Field(True, description="Whether each packet is of use alone; otherwise all must arrive")
    share_samples: bool = Field(False, description="Whether nodes also broadcast their own raw samples")
    samples_each: int = Field(1000, ge=1, le=100_000, description="The most that it then offers to each new audience")

    async def run(self, node: Node) -> None:
        await asyncio.gather(self.listen(node), self.speak(node), self.grow(node), self.offer_samples(node))

    async def serve(self, node: Node) -> None:
        """A roadside unit relays: it keeps what it hears, and tells those who come later and its wired peers."""
        await asyncio.gather(self.listen(node), self.speak(node, is_relay=True))

    async def grow(self, node: Node) -> None:
        """A model's experience is the number of steps behind it, whoever took them."""
        while True:
            await asyncio.sleep(self.every_s / 2)
            if len(node.data):
                await node.remember(experience=_get_experience(node) + self.every_s / 2 / node.step_s)

    async def speak(self, node: Node, is_relay: bool = False) -> None:
        units_learn = node.beacon().is_roadside and not is_relay
        airtime_s, last_s = node.model_bytes * self.bits / 4 / node.beacon().bandwidth_bps, node.time_s
        patience = node.random.random()
        while True:
            await asyncio.sleep(BEACON_PERIOD_S * (0.5 + node.random.random()))
            heard, wired = node.neighbours(), node.wired
            rivals = sum(not beacon.is_roadside or units_learn for beacon in heard)
            turn_s = max(self.every_s, (rivals + 1) * airtime_s / self.air_share)
            if is_relay and not 0 < rivals <= _MOST_TO_RELAY_TO:
                heard = []  # vehicles that have company hear fresher models from each other
            if not (heard or wired) or not node.state.get("experience") or node.time_s - last_s < patience * turn_s:
                continue
            await node.silence()
            last_s, patience = node.time_s, 1
            weights = await node.weights()
            model = Quantised.of(weights, self.bits, node.random, len(weights) - node.trainable_entries)
            message = round(_get_experience(node)), model
            if heard:
                await node.broadcast(message, block=self.block(node, message) if self.in_packets else None)
            if wired:
                await try_send(node, int(node.random.choice(wired)), message)

    def block(self, node: Node, message: tuple[int, Quantised]) -> int:
        """As many entries as fit in one packet."""
        entry_bytes = node.size_of(message) / message[1].entries
        return max(1, int((node.radio.settings.packet_bytes - _LABEL_BYTES) / entry_bytes))

    async def offer_samples(self, node: Node) -> None:
        """Some of its own, whenever enough neighbours have had none of late. It passes on none that it has received."""
        served_s: dict[int, float] = {}
        while self.share_samples:
            await asyncio.sleep(BEACON_PERIOD_S * (0.5 + node.random.random()))
            audience = {beacon.node for beacon in node.neighbours() if not beacon.is_roadside}
            served_s = {peer: then_s for peer, then_s in served_s.items() if node.time_s - then_s < _SERVED_FOR_S}
            if audience and len(audience - served_s.keys()) >= _NEW_AUDIENCE * len(audience):
                own = node.data[~np.isin(node.data.ids, node.state.get("received", ()))]
                if len(own):
                    served_s |= dict.fromkeys(audience, node.time_s)
                    await node.broadcast(own[node.random.permutation(len(own))[: self.samples_each]], block=1)

    async def listen(self, node: Node) -> None:
        before, before_s = await node.weights(), node.time_s
        while True:
            match await node.receive():
                case Envelope(_, Samples() as samples) if self.share_samples:
                    new = await node.absorb(samples)
                    received = np.append(node.state.get("received", new.ids[:0]), new.ids)
                    await node.remember(received=received[np.isin(received, node.data.ids)])
                case Envelope(_, (int(experience), Quantised() as model)) if experience > 0:
                    airtime_s = 8 * node.size_of(model._replace(kept=None)) / node.beacon().bandwidth_bps
                    # The sender has trained on since it began, much as this node has.
                    missed = (await node.weights() - before) * min(1, airtime_s / max(node.time_s - before_s, 1e-9))
                    missed[node.trainable_entries :] = 0
                    await self.merge(node, model.vector(), missed * self.catch_up, experience)
                    before, before_s = await node.weights(), node.time_s

    async def merge(self, node: Node, theirs: Tensor | Sparse | None, missed: Tensor, experience: int) -> None:
        own, experience = _get_experience(node), min(experience, _MAX_EXPERIENCE)
        odds = self.share / (1 - self.share) * ((experience / max(own, 1)) ** 2 if self.by_experience else 1)
        share = odds / (1 + odds)
        values = theirs.values if isinstance(theirs, Sparse) else theirs
        if values is None or values.shape != missed.shape:
            values = torch.empty(0)  # which the node refuses, and counts
        else:
            values += missed
        kept = theirs.kept if isinstance(theirs, Sparse) else None
        if await node.merge(values if kept is None else Sparse(values, kept), share):
            arrived = 1 if kept is None else np.count_nonzero(kept.numpy()) / len(kept)
            await node.remember(experience=own + share * arrived * (experience - own))


def _get_experience(node: Node) -> float:
    return float(min(node.state.get("experience", 0), _MAX_EXPERIENCE))
