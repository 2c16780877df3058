"""Cached-DFL (Wang, Xiong, Cao, Li and Liu, AAAI 2025): nodes carry each other's models, and average their cache."""

import asyncio
import math
from typing import NamedTuple

from pydantic import Field
from torch import Tensor

from fleetlearn.methods.fitting import room_bytes
from fleetlearn.node import Link, Method, Node, next_round
from fleetlearn.radio.beacon import Beacon
from fleetlearn.radio.model import distance_m


class Cached(NamedTuple):
    owner: int
    time_s: float
    samples: int
    weights: Tensor


class CachedDfl(Method):
    """Pass on the own model and others' from a cache, and each round average with all that are cached."""

    round_s: float = Field(60, gt=0, description="Time between averages")
    cache_size: int = Field(10, ge=1, le=1000, description="Models of others that a node keeps: the newest")
    most_rounds: float = Field(3, gt=0, description="Age, in rounds, at which a cached model is dropped")
    budget_s: float | None = Field(
        None, gt=0, description="Maximum planned duration of a chat that relays models. Unset, it is the contact's"
    )

    async def run(self, node: Node) -> None:
        await asyncio.gather(super().run(node), self.average(node))

    def priority(self, node: Node, peer: Beacon) -> float:
        """The nearest first, since a whole model seldom survives a far link; and each once in a round."""
        apart_m = float(distance_m(node.beacon().plan[0], peer.plan[0]))
        return 0 if node.since_chat_s(peer.node) < self.round_s else 1 / (1 + apart_m)

    async def average(self, node: Node) -> None:
        while True:
            await next_round(node, self.round_s)
            total = len(node.data)
            for cached in self.cache(node):
                if cached.samples and await node.merge(cached.weights, cached.samples / (total + cached.samples)):
                    total += cached.samples

    def cache(self, node: Node) -> list[Cached]:
        return [
            each
            for each in node.state.get("cache", ())
            if abs(node.time_s - each.time_s) <= self.most_rounds * self.round_s
        ]

    async def chat(self, node: Node, link: Link) -> None:
        """Swap local models, and then cached ones until none is missing, none fits or a transfer fails."""
        deadline_s = node.time_s + (self.budget_s or math.inf)
        await self.swap_models(node, link, Cached(node.number, node.time_s, len(node.data), await node.weights()))
        for _ in range(self.cache_size):
            peer_versions = dict(await link.swap([(cached.owner, cached.time_s) for cached in self.cache(node)]))
            offer = self.select_offer(node, link.peer, peer_versions)
            # A long chat outlasts the plan in the beacon that came with the call.
            link.peer = next((beacon for beacon in node.neighbours() if beacon.node == link.peer.node), link.peer)
            capacity_bytes = room_bytes(node, link, max(0, deadline_s - node.time_s))
            peer_has_offer, peer_capacity_bytes = await link.swap((offer is not None, capacity_bytes))
            model_count = (offer is not None) + peer_has_offer
            if not 0 < model_count * node.model_bytes <= min(capacity_bytes, peer_capacity_bytes):
                return
            await self.swap_models(node, link, offer)

    def select_offer(self, node: Node, peer: Beacon, peer_versions: dict[int, float]) -> Cached | None:
        """Return the newest cached model that `peer` lacks and that will not expire before its next average."""
        arrival_s = node.time_s + 8 * node.model_bytes / min(node.beacon().bandwidth_bps, peer.bandwidth_bps)
        min_time_s = (math.ceil(arrival_s / self.round_s) - self.most_rounds) * self.round_s
        missing = (
            cached
            for cached in self.cache(node)
            if cached.owner != peer.node and peer_versions.get(cached.owner, -math.inf) < cached.time_s >= min_time_s
        )
        return next(missing, None)

    async def swap_models(self, node: Node, link: Link, offer: Cached | None) -> None:
        """Send `offer` and cache the peer's. The cache holds one model for each owner, newest first."""
        if (message := await link.swap(offer)) is not None:
            received = Cached(*message)
            node.record("relayed_fraction", received.owner != link.peer.node)
            oldest_first = sorted([received, *self.cache(node)], key=lambda cached: cached.time_s)
            cache = sorted(
                {cached.owner: cached for cached in oldest_first}.values(), key=lambda cached: -cached.time_s
            )
            await node.remember(cache=cache[: self.cache_size])
