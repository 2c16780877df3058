"""Three tiers: vehicles swap models with roadside units, and the units with a cloud.

fleetlearn run edge --method examples/hierarchy.py:Hierarchy
"""

import asyncio
from contextlib import suppress

from fleetlearn import LinkError, Method, Node, next_round


class Hierarchy(Method):
    roadside_units = 4

    vehicle_s: float = 5
    cloud_s: float = 30
    share: float = 0.3

    async def run(self, node: Node) -> None:
        while True:
            await asyncio.sleep(self.vehicle_s)
            if units := [beacon.node for beacon in node.neighbours() if beacon.is_roadside]:
                with suppress(LinkError, TimeoutError):
                    await node.send(int(node.random.choice(units)), await node.weights())
                    await node.merge((await asyncio.wait_for(node.receive(), self.vehicle_s)).message, 1)

    async def serve(self, node: Node) -> None:
        await asyncio.gather(self.answer(node), self.upload(node))

    async def cloud(self, node: Node) -> None:
        await self.answer(node)

    async def upload(self, node: Node) -> None:
        assert node.cloud is not None
        while True:
            await next_round(node, self.cloud_s)
            with suppress(LinkError):
                await node.send(node.cloud, await node.weights())

    async def answer(self, node: Node) -> None:
        """Mix in each model from the tier below, and return the result."""
        while True:
            letter = await node.receive()
            await node.merge(letter.message, self.share if "visited" in node.state else 1)
            await node.remember(visited=True)
            if letter.sender != node.cloud:
                with suppress(LinkError):
                    await node.send(letter.sender, await node.weights())
