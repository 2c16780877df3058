"""Learning through roadside units, as the LbChat paper describes RSU-L."""

from pydantic import Field

from fleetlearn.node import Link, Method, Node
from fleetlearn.radio.beacon import Beacon
from fleetlearn.radio.model import distance_m

_MAX_WAIT_S = 1e6
"""Replaces the infinite wait of a vehicle that was never served, so that distance can break ties."""


class RsuL(Method):
    """Each roadside unit mixes a passing vehicle's model into its own, and returns the result."""

    roadside_units = 4

    share: float = Field(0.5, gt=0, le=1, description="Weight that a unit gives the vehicle's model")
    every_s: float = Field(2, ge=0, description="Minimum time between the starts of an RSU's chats with one vehicle")

    async def serve(self, node: Node) -> None:
        await node.chat_with_neighbours()

    def priority(self, node: Node, peer: Beacon) -> float:
        """Only RSUs call: the least recently served vehicle first, and the nearest among equals."""
        beacon, wait_s = node.beacon(), node.since_chat_s(peer.node)
        if not beacon.is_roadside or peer.is_roadside or wait_s < self.every_s:
            return 0
        return min(wait_s, _MAX_WAIT_S) + 1 / (1 + float(distance_m(beacon.plan[0], peer.plan[0])))

    async def chat(self, node: Node, link: Link) -> None:
        await (self.aggregate_model if link.is_caller else self.upload_model)(node, link)

    async def aggregate_model(self, node: Node, link: Link) -> None:
        """The RSU's side. The first upload replaces its untrained model."""
        if await node.merge(await link.receive(), self.share if "visited" in node.state else 1):
            await node.remember(visited=True)
        await link.send(await node.weights())

    async def upload_model(self, node: Node, link: Link) -> None:
        """The vehicle's side. It adopts the aggregate, and reapplies the local update made during the transfers."""
        uploaded = await node.weights()
        await link.send(uploaded)
        aggregate = await link.receive()
        local_update = (await node.weights() - uploaded).nan_to_num(0, 0, 0)
        local_update[node.trainable_entries :] = 0  # A difference could make a running variance negative.
        if await node.merge(aggregate, 1):
            await node.merge(await node.weights() + local_update, 1)
