"""Who holds the air: half-duplex radios, and the shares of a shared channel."""

import asyncio
import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from fleetlearn.runtime.loop import resolve
from fleetlearn.sim.clock import VirtualLoop
from fleetlearn.sim.neighbours import Neighbourhood

_SHARES_HOLD_S = 1.0
_LONGEST_STRETCH_S = 30.0


@dataclass(eq=False)
class Use:
    """One transfer's claim on some radios, and then on the air."""

    channel: Channel
    nodes: tuple[int, ...]
    is_broadcast: bool
    turn: int
    wake: asyncio.Future[None] | None = None
    listeners: list[int] = field(default_factory=list)
    """A broadcast also takes the radios in range that are free as it begins."""
    granted: bool = False

    async def __aenter__(self) -> Use:
        if not self.channel._grant(self):
            await self.channel._queue(self)
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.channel._release(self)

    def rouse(self) -> None:
        if self.wake:
            resolve(self.wake, None)


class Channel:
    """A transfer gets all its radios at once or none, so one that waits blocks nobody and cannot deadlock."""

    def __init__(self, loop: VirtualLoop, neighbourhood: Neighbourhood, shared: bool) -> None:
        self._loop, self._neighbourhood, self._shared = loop, neighbourhood, shared
        self._holder: dict[int, Use] = {}
        self._waiting: defaultdict[int, set[Use]] = defaultdict(set)
        self._polite: defaultdict[int, dict[int, asyncio.Future[None]]] = defaultdict(dict)
        self._turns = itertools.count()

    def is_free(self, node: int) -> bool:
        return node not in self._holder

    async def until_free(self, node: int) -> None:
        """Of those whose radios fall free together, the one that has waited longest goes on first."""
        turn = next(self._turns)
        while not self.is_free(node):
            woken = self._polite[node][turn] = self._loop.create_future()
            await woken

    def use(self, *nodes: int, is_broadcast: bool = False) -> Use:
        """With `async with`: wait for these nodes' radios, and keep them."""
        return Use(self, nodes, is_broadcast, next(self._turns))

    def share(self, use: Use) -> tuple[float, float]:
        """The transfer's share of the airtime, and for how long at most it may count on it."""
        if not self._shared:
            return 1.0, _LONGEST_STRETCH_S
        return 1 / (1 + len(self._rivals(use))), _SHARES_HOLD_S

    def wait(self, use: Use, until_s: float) -> asyncio.Future[None]:
        """Sleep until then, or until the transfer's share changes."""
        use.wake = self._loop.alarm(until_s)
        return use.wake

    async def _queue(self, use: Use) -> None:
        use.wake = self._loop.create_future()
        for node in use.nodes:
            self._waiting[node].add(use)
        try:
            await use.wake
        except asyncio.CancelledError:
            if use.granted:
                self._release(use)
            raise
        finally:
            for node in use.nodes:
                self._waiting[node].discard(use)

    def _grant(self, use: Use) -> bool:
        if not self._holder.keys().isdisjoint(use.nodes):
            return False
        if use.is_broadcast:
            use.listeners = list(filter(self.is_free, self._neighbourhood.in_range(use.nodes[0]).tolist()))
        use.granted = True
        for node in (*use.nodes, *use.listeners):
            self._holder[node] = use
        self._wake_rivals(use)
        return True

    def _release(self, use: Use) -> None:
        self._wake_rivals(use)
        freed = [*use.nodes, *use.listeners]
        for node in freed:
            del self._holder[node]
        if queued := {other for node in freed for other in self._waiting[node] if not other.granted}:
            for waiting in sorted(queued, key=lambda other: other.turn):
                if self._grant(waiting):
                    waiting.rouse()
        if self._polite:
            for _, woken in sorted(pair for node in freed for pair in self._polite.pop(node, {}).items()):
                self._loop.call_soon(resolve, woken, None)  # after the sender, which may have more to say

    def _rivals(self, use: Use) -> list[Use]:
        near = (other for node in use.nodes for other in self._neighbourhood.in_range(node).tolist())
        return [rival for rival in dict.fromkeys(map(self._holder.get, near)) if rival and rival is not use]

    def _wake_rivals(self, use: Use) -> None:
        for rival in self._rivals(use) if self._shared else ():
            rival.rouse()
