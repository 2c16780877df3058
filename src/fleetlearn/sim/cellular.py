"""The cellular link between each node and the cloud. It reaches everywhere, takes time and is charged."""

import asyncio
from collections import defaultdict

from fleetlearn.protocol.messages import Parcel
from fleetlearn.radio.settings import RadioSettings
from fleetlearn.runtime.ledger import Ledger, Outcome
from fleetlearn.sim.clock import VirtualLoop
from fleetlearn.world.movement import Movement


class Cellular:
    def __init__(self, loop: VirtualLoop, movement: Movement, settings: RadioSettings, ledger: Ledger) -> None:
        self._loop, self._movement, self._settings, self._ledger = loop, movement, settings, ledger
        self._links: defaultdict[tuple[int, int], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def transfer(self, sender: int, receiver: int, parcel: Parcel) -> bool:
        """The answer is whether it arrived. The cloud has the highest number."""
        settings, node = self._settings, min(sender, receiver)
        byte_rate = (settings.cellular_up_mbps if sender == node else settings.cellular_down_mbps) * 1e6 / 8
        async with self._links[sender, receiver]:
            start_s = self._loop.time()
            end_s = start_s + settings.cellular_delay_s + parcel.size_bytes / byte_rate
            leaves_s = self._movement.leaves_s(node, start_s)
            has_ended = False
            try:
                await self._loop.sleep_until(min(end_s, max(leaves_s, start_s + settings.cellular_delay_s)))
                has_ended = True
            finally:
                span_s = start_s, self._loop.time()
                sent_bytes = min(parcel.size_bytes, (min(span_s[1], leaves_s) - start_s) * byte_rate)
                outcome: Outcome = "left" if span_s[1] >= leaves_s else "delivered" if has_ended else "cut"
                self._ledger.enter(span_s, sender, receiver, "cellular", parcel, sent_bytes, outcome)
        return outcome == "delivered"
