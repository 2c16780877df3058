"""Where a live node is, and what its links let through. A rehearsal puts a scenario in the real world's place."""

from collections.abc import Collection

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.live.position import Position
from fleetlearn.protocol.messages import Parcel
from fleetlearn.runtime.node import Power


class Surroundings:
    """The real ones, which delay and lose messages without any help."""

    time_waits = False
    """Whether the clock stands still while the node computes, so that it never has to skip a step."""

    def __init__(self, position: Position) -> None:
        self.position = position

    def heard(self, connected: Collection[int]) -> Collection[int]:
        """Those whose latest beacons count."""
        return connected

    async def admit(self, peer: int, parcel: Parcel, content: str | None = None, power: Power | None = None) -> float:
        """Wait until the parcel may be sent. The answer is the share of it that may."""
        return 1.0

    async def audience(self, parcel: Parcel, blocks: int, connected: Collection[int]) -> dict[int, Array]:
        """Likewise for a broadcast: who is to get it, and which of its blocks."""
        return dict.fromkeys(connected, np.ones(blocks, bool))

    async def silence(self) -> None:
        """Wait until the radio is free. A real one listens before it talks by itself."""

    def wired(self, connected_units: list[int]) -> list[int]:
        return connected_units
