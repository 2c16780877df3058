"""Sharing coresets only: the part of LbChat that moves data (Zheng, Liu, Ye and Yang, sections III-A, B and D)."""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from fleetlearn.learning.batch import Batch
from fleetlearn.learning.coreset import layered_coreset, weighted_sample
from fleetlearn.learning.samples import Samples
from fleetlearn.node import Link, Method, Node
from fleetlearn.radio.beacon import Beacon


class Sco(Method):
    """Swap coresets with neighbours and train on them; never send a model."""

    share_samples: ClassVar[bool] = True

    coreset_size: int = Field(150, ge=1, le=100_000, description="Samples in a coreset")
    rebuild_s: float = Field(30, ge=0, description="Age at which a coreset is built afresh from the node's data")
    rebuild_pool: int = Field(4, ge=1, description="A rebuild scores a random sample of this many times coreset_size")
    revisit_s: float = Field(60, ge=0, description="Time before a node calls the same neighbour again")
    least_chance: float = Field(
        0.5, ge=0, le=1, description="Least predicted chance of completion that is worth a call"
    )
    norm_penalty: float = Field(1e-4, ge=0, description="Loss added for each unit of the weights' L2 norm")
    balance_penalty: float = Field(
        0.01, ge=0, description="Loss added for uneven losses among driving commands or classes"
    )

    async def chat(self, node: Node, link: Link) -> None:
        mine = await self.coreset(node)
        joint = mine + await node.absorb(await link.swap(mine))
        await self.reduce(node, joint)

    def loss(self, batch: Batch) -> Tensor:
        """Eq. 6."""
        loss = batch.mean()
        if self.norm_penalty:
            loss = loss + self.norm_penalty * torch.linalg.vector_norm(batch.weights, dim=-1)
        if self.balance_penalty:
            loss = loss + self.balance_penalty * batch.imbalance()
        return loss

    def priority(self, node: Node, peer: Beacon) -> float:
        """Eq. 5: prefer a contact that is short but sufficient, and likely to carry the exchange."""
        if node.since_chat_s(peer.node) < self.revisit_s:
            return 0
        own = node.beacon()
        bandwidth_bps = min(own.bandwidth_bps, peer.bandwidth_bps)
        size_bytes = self.exchange_bytes(node, bandwidth_bps)
        needed_s = 8 * size_bytes / bandwidth_bps
        contact_s = own.contact_s(peer, node.time_s, node.radio.settings.range_m)
        if contact_s < needed_s:
            return 0
        within_s = min(contact_s, 2 * needed_s)
        chance = node.radio.completion_chance(
            own.planned, peer.planned, node.time_s, within_s, bandwidth_bps, size_bytes
        )
        return needed_s / contact_s * chance * bandwidth_bps if chance >= self.least_chance else 0

    def exchange_bytes(self, node: Node, bandwidth_bps: float) -> float:
        """What a whole chat is expected to move, both ways."""
        return 2 * node.size_of(node.data[: self.coreset_size])

    async def coreset(self, node: Node) -> Samples:
        """The node's coreset, rebuilt by Algorithm 1 when the model has moved on."""
        if "coreset" not in node.state or node.time_s >= node.state["built_s"] + self.rebuild_s:
            await self.reduce(node, weighted_sample(node.data, self.rebuild_pool * self.coreset_size, node.random))
            await node.remember(built_s=node.time_s)
        coreset: Samples = node.state["coreset"]
        return coreset

    async def reduce(self, node: Node, samples: Samples) -> None:
        """Make the node's coreset a summary of `samples`: the second half of merge-and-reduce."""
        if len(samples) > self.coreset_size:
            losses = (await node.evaluate(samples)).losses.numpy()
            samples = layered_coreset(samples, losses, self.coreset_size, node.random)
        await node.remember(coreset=samples)
