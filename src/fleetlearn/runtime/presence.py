"""A node's method, for as long as the node is there."""

import asyncio
from collections.abc import Awaitable, Callable

from fleetlearn.node import Method, Node
from fleetlearn.runtime.loop import Loop


async def stay(loop: Loop, node: Node, method: Method, learns: bool, leaves_s: float | None) -> None:
    """Train and do its part of the method until it leaves. The tasks that the method started end with it."""
    work: Callable[[Node], Awaitable[None]] = method.run if learns else method.serve
    await node.resume()
    try:
        async with loop.family(), asyncio.timeout_at(leaves_s) as presence:
            await (method.cloud if node.number == node.cloud else work)(node)
            await loop.create_future()
    except TimeoutError:
        if not presence.expired():
            raise
    await node.pause()
