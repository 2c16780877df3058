"""Decentralised Powerloss (Dinani et al.), as the LbChat paper describes DP."""

import asyncio
import math

from pydantic import Field

from fleetlearn.learning.samples import Samples
from fleetlearn.methods.fitting import swap_to_fit
from fleetlearn.node import Link, Method, Node


class Powerloss(Method):
    """Swap models, compressed to fit the contact, and weigh each by its loss on a local validation set."""

    validation_share: float = Field(0.1, gt=0, lt=1, description="Share of a node's data that it validates on")
    budget_s: float = Field(30, gt=0, description="Time planned, at most, for swapping models in one chat")

    async def run(self, node: Node) -> None:
        await self.validation(node)
        await super().run(node)

    async def validation(self, node: Node) -> Samples:
        """Set aside once, as soon as the node has data."""
        if not len(node.state.get("validation", ())):
            count = math.ceil(self.validation_share * len(node.data))
            await node.remember(validation=node.data[node.random.permutation(len(node.data))[:count]])
            if count < len(node.data):
                await node.set_aside(node.state["validation"])
        samples: Samples = node.state["validation"]
        return samples

    async def chat(self, node: Node, link: Link) -> None:
        model = await swap_to_fit(node, link, self.budget_s)
        validation = await self.validation(node)
        batches = await asyncio.gather(*(node.evaluate(validation, each) for each in (None, model)))
        own, theirs = (self.worth(float(batch.mean())) for batch in batches)
        await node.merge(model, theirs / (own + theirs) if own + theirs else 0.5)

    @staticmethod
    def worth(loss: float) -> float:
        """Near `-log(loss)` for small losses, but positive and falling for all."""
        return math.log1p(1 / max(loss, 1e-12))
