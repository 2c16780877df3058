"""`Node`, in simulation: a learner with a radio."""

from collections.abc import Callable, Sequence
from typing import Any

from fleetlearn.node import LinkError, Method
from fleetlearn.protocol.blocks import first_part, heard_blocks
from fleetlearn.protocol.messages import pack
from fleetlearn.radio.beacon import Beacon
from fleetlearn.runtime.node import Power, TalkingNode
from fleetlearn.sim.fleet import Services
from fleetlearn.sim.ideal import IdealLink
from fleetlearn.sim.phone import SimPhone


class SimNode(TalkingNode):
    _phone: SimPhone

    def __init__(self, number: int, method: Method, services: Services, fleet: Sequence[SimNode]) -> None:
        super().__init__(number, number, services, services.hardware[number])
        self._services, self._method, self._fleet = services, method, fleet
        self._vector_device = services.trainer.device
        self._phone = SimPhone(self, method, services, lambda peer: fleet[peer]._phone, self._transmit)

    async def on_model[Found](self, job: Callable[[], Found]) -> Found:
        self._trainer.advance(self.time_s)
        return job()

    @property
    def speed_mps(self) -> float:
        return self._services.movement.speed_mps(self.number, self.time_s)

    def beacon(self) -> Beacon:
        self._count_call()
        return self._services.neighbourhood.beacon(self.number)

    def neighbours(self) -> Sequence[Beacon]:
        self._count_call()
        return self._services.neighbourhood.heard_by(self.number)

    @property
    def wired(self) -> Sequence[int]:
        self._count_call()
        return self._services.wires.peers(self.number)

    async def _send(self, peer: int, message: Any, partial: bool, power: Power | None) -> None:
        receiver = self._other(peer)
        await self._transmit(peer, message, partial, lambda arrived: receiver._post(self.number, arrived), power)

    async def silence(self) -> None:
        await self._services.air.silence(self.number)

    async def broadcast(self, message: Any, *, block: int | None = None) -> None:
        parcel, blocks = self._pack_blocks(message, block)
        for peer, heard in (await self._services.air.broadcast(self.number, parcel, blocks)).items():
            arrived = parcel.message if block is None else heard_blocks(parcel.message, block, heard)
            own_copy = pack(arrived, self._services.tariff)
            self._fleet[peer]._learn_of(own_copy)
            self._fleet[peer]._post(self.number, own_copy.message)

    async def average(self, weight: float, *, lossy: bool = False) -> bool:
        took_part = await self._ideal_link().average(self.number, weight, lossy)
        self._forget_losses()
        return took_part

    async def send_ideally(self, peer: int, message: Any) -> None:
        self._count_call()
        receiver, parcel = self._other(peer), self._pack(message, divisible=False)
        if not self._ideal_link().carry_lossily(self.number, peer, parcel):
            raise LinkError(f"the message to node {peer} was lost")
        receiver._learn_of(parcel)
        receiver._post(self.number, parcel.message)

    def _ideal_link(self) -> IdealLink:
        if not self._method.ideal:
            raise TypeError(f"{type(self._method).__name__} uses the ideal link, so it must declare `ideal = True`.")
        return self._services.ideal

    def _other(self, peer: int) -> SimNode:
        if peer == self.number or not 0 <= peer < len(self._fleet):
            raise ValueError(f"Node {self.number} cannot send to {peer}: that is not another node's number.")
        return self._fleet[peer]

    async def _transmit(
        self, peer: int, message: Any, partial: bool, deliver: Callable[[Any], None], power: Power | None = None
    ) -> None:
        parcel = self._pack(message, partial)
        del message
        share = await self._services.carry(self.number, peer, parcel, power)
        if share == 1:
            self._fleet[peer]._learn_of(parcel)
            deliver(parcel.message)
            return
        if partial and (part := first_part(parcel.message, share)):
            deliver(part)
        raise LinkError(f"the message to node {peer} did not arrive whole")
