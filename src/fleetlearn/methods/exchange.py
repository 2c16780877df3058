"""Messages in numbered rounds, among nodes of which any may be down."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from fleetlearn.node import LinkError, Node


class Exchange:
    """One node's mail. What comes early is kept for its turn, and what comes after its round is dropped."""

    def __init__(self, node: Node) -> None:
        self.heard: set[int] = set()
        """Those who have sent it anything in a round, and so run the same method."""
        self._node = node
        self._early: defaultdict[tuple[int, str], dict[int, Any]] = defaultdict(dict)

    async def swap(
        self, number: int, subject: str, message: Any, to: Collection[int], wanted: Collection[int], until_s: float
    ) -> dict[int, Any]:
        """Send to some nodes, and collect what the `wanted` send on this subject in this round, until all have."""
        for old in [key for key in self._early if key[0] < number]:
            del self._early[old]
        arrived = self._early[number, subject]
        with suppress(TimeoutError):
            async with asyncio.timeout(until_s - self._node.time_s):
                await asyncio.gather(*(try_send(self._node, peer, (number, subject, message)) for peer in to))
        with suppress(TimeoutError):
            async with asyncio.timeout(max(0, until_s - self._node.time_s)):
                missing = set(wanted) - arrived.keys()
                while missing:
                    letter = await self._node.receive()
                    match letter.message:
                        case (int(its_round), str(its_subject), body) if number <= its_round <= number + 1:
                            self.heard.add(letter.sender)
                            self._early[its_round, its_subject][letter.sender] = body
                            missing -= arrived.keys() & {letter.sender}
        return {peer: arrived[peer] for peer in sorted(wanted) if peer in arrived}


async def try_send(node: Node, peer: int, message: Any, power_w: float | None = None) -> bool:
    """Whether it arrived."""
    try:
        await node.send(peer, message, power_w=power_w)
    except LinkError:
        return False
    return True
