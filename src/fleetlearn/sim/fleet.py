"""What a simulation is given, and the services that its nodes share."""

from collections.abc import Sequence
from dataclasses import dataclass

from fleetlearn.learning.samples import Samples
from fleetlearn.node import Hardware, Method
from fleetlearn.protocol.messages import Parcel
from fleetlearn.runtime.host import Host
from fleetlearn.runtime.node import Power
from fleetlearn.sim.air import Air
from fleetlearn.sim.cellular import Cellular
from fleetlearn.sim.clock import VirtualLoop
from fleetlearn.sim.ideal import IdealLink
from fleetlearn.sim.neighbours import Neighbourhood
from fleetlearn.sim.wires import Wires
from fleetlearn.world.movement import Movement


@dataclass(frozen=True)
class NodeSpec:
    method: Method
    data: Samples
    steps_per_second: float
    bandwidth_bps: float
    arriving: Sequence[tuple[float, Samples]] = ()
    """Samples that it gathers on the way, in order of time."""
    storage: int | None = None
    """The most samples that it can hold."""
    group: str = ""


@dataclass(frozen=True)
class Services(Host):
    loop: VirtualLoop
    neighbourhood: Neighbourhood
    air: Air
    wires: Wires
    cellular: Cellular
    ideal: IdealLink
    movement: Movement
    hardware: list[Hardware]

    async def carry(self, sender: int, receiver: int, parcel: Parcel, power: Power | None) -> float:
        """By the link that joins the two. The answer is the share of the parcel that arrived."""
        if self.cloud in (sender, receiver):
            return float(await self.cellular.transfer(sender, receiver, parcel))
        if self.wires.connect(sender, receiver):
            return float(await self.wires.transfer(sender, receiver, parcel))
        return await self.air.transfer(sender, receiver, parcel, power=power)

    async def signal(self, sender: int, receiver: int, parcel: Parcel, content: str) -> bool:
        """A call, or the reply to one."""
        way = self.wires.transfer if self.wires.connect(sender, receiver) else self.air.call
        return await way(sender, receiver, parcel, content)
