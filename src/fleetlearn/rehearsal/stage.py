"""The scenario as one rehearsed node meets it: where it is, whom it reaches, and what the conductor lets through."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.live.position import Replayed
from fleetlearn.live.surroundings import Surroundings
from fleetlearn.protocol.messages import Parcel
from fleetlearn.rehearsal.cues import Cues
from fleetlearn.runtime.host import Host
from fleetlearn.runtime.node import Power
from fleetlearn.sim.neighbours import Neighbourhood
from fleetlearn.sim.simulation import Setup
from fleetlearn.sim.wires import Wires

LEAD_S = 1e-6
"""Links change and beacons go out this long before each second, so that a method finds them there on the second."""


class Stage(Surroundings):
    time_waits = True

    def __init__(self, setup: Setup, number: int, host: Host, cues: Cues) -> None:
        super().__init__(Replayed(setup.movement, number))
        self._movement, self._number, self._cloud, self._cues = setup.movement, number, host.cloud, cues
        self._wires = Wires(host.loop, setup.movement, setup.radio.settings, host.ledger)
        bandwidths_bps = [spec.bandwidth_bps for spec in setup.nodes]
        self._neighbourhood = Neighbourhood(
            setup.movement, setup.radio, self._wires, bandwidths_bps, setup.seed, lambda: host.loop.time() + 2 * LEAD_S
        )
        self._nodes, self._has_listened = len(setup.nodes), False

    def linked(self, second: int) -> set[int]:
        """Those to whom it has a connection in the second that is beginning. Each of them says the same of it."""
        me, present = self._number, self._movement.present(second)[0].tolist()
        if me == self._cloud:
            return set(present)
        if me not in present:
            return set()
        wired = {other for other in present if other != me and self._wires.connect(me, other)}
        return {*self._neighbourhood.in_range(me).tolist(), *wired, *([] if self._cloud is None else [self._cloud])}

    def heard(self, connected: Collection[int]) -> Collection[int]:
        if not self._has_listened:
            self._has_listened = True
            self._cues.say("listens")
        return [beacon.node for beacon in self._neighbourhood.heard_by(self._number) if beacon.node in connected]

    def wired(self, connected_units: list[int]) -> list[int]:
        return self._wires.peers(self._number)

    async def silence(self) -> None:
        await self._cues.ask("silence", Parcel(None, 0))

    async def admit(self, peer: int, parcel: Parcel, content: str | None = None, power: Power | None = None) -> float:
        if not 0 <= peer < self._nodes:
            raise ValueError(f"Node {self._number} cannot send to {peer}: that is not another node's number.")
        return float(await self._cues.ask("send", parcel, peer, content, power))

    async def audience(self, parcel: Parcel, blocks: int, connected: Collection[int]) -> dict[int, Array]:
        return {
            int(peer): np.array(heard) for peer, heard in (await self._cues.ask("broadcast", parcel, blocks)).items()
        }


class ScenarioShelf:
    """Every process has the scenario's store, which may be any task's, so a sample travels as its number there."""

    def contents(self, ids: Array) -> tuple[Tensor, ...]:
        return (torch.tensor(ids),)

    def take_in(self, *contents: Tensor) -> Array:
        return contents[0].numpy()
