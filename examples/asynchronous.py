"""Asynchronous federated learning (Xie, Koyejo and Gupta, 2019), with a cloud over the cellular link.

fleetlearn run edge --method examples/asynchronous.py:FedAsync
"""

import asyncio
from contextlib import suppress

from fleetlearn import LinkError, Method, Node


class FedAsync(Method):
    steps: int = 10
    share: float = 0.6

    async def run(self, node: Node) -> None:
        assert node.cloud is not None
        version = 0
        while True:
            await node.train(self.steps)
            with suppress(LinkError, TimeoutError):
                await node.send(node.cloud, (version, await node.weights()))
                version, model = (await asyncio.wait_for(node.receive(), 60)).message
                await node.merge(model, 1)

    async def cloud(self, node: Node) -> None:
        version = 0
        async with asyncio.TaskGroup() as replies:  # so that no node waits for another's download
            while True:
                letter = await node.receive()
                based_on, model = letter.message
                await node.merge(model, self.share / (1 + max(0, version - based_on)) ** 0.5)
                version += 1
                replies.create_task(self.reply(node, letter.sender, version))

    async def reply(self, node: Node, to: int, version: int) -> None:
        with suppress(LinkError):
            await node.send(to, (version, await node.weights()))
