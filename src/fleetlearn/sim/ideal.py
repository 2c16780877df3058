"""The ideal link: a server that every node reaches at once. Its bytes are still charged."""

import asyncio
import math

import torch

from fleetlearn.learning.trainer import FleetTrainer
from fleetlearn.protocol.messages import HEADER_BYTES, Parcel, Tariff
from fleetlearn.radio.model import Radio
from fleetlearn.runtime.ledger import Ledger
from fleetlearn.runtime.loop import resolve
from fleetlearn.runtime.measurements import Measurements
from fleetlearn.sim.clock import VirtualLoop
from fleetlearn.streams import stream


class IdealLink:
    def __init__(
        self,
        loop: VirtualLoop,
        trainer: FleetTrainer,
        tariff: Tariff,
        ledger: Ledger,
        measurements: Measurements,
        radio: Radio,
        seed: int,
    ) -> None:
        self._radio = radio
        self._random = [stream(seed, "ideal link", node) for node in range(len(trainer.learners))]
        self._loop, self._trainer, self._tariff = loop, trainer, tariff
        self._ledger, self._measurements = ledger, measurements
        self._model = Parcel(None, round(HEADER_BYTES + tariff.model_bytes), models=1)
        self._waiting: dict[int, tuple[float, asyncio.Future[None]]] = {}
        self._mean: torch.Tensor | None = None
        loop.when_idle(self._average)

    async def average(self, node: int, weight: float, lossy: bool) -> bool:
        if not 0 <= weight < math.inf:
            raise ValueError(f"The weight of an average must be finite and not negative, not {weight}.")
        if weight and not lossy:
            self.charge(node, None, self._model)
        elif weight and not self.carry_lossily(node, None, self._model):
            weight = 0
        self._waiting[node] = weight, self._loop.create_future()
        await self._waiting[node][1]
        return weight > 0

    def carry_lossily(self, sender: int, receiver: int | None, parcel: Parcel) -> bool:
        now_s = self._loop.time()
        arrived, sent_bytes = self._radio.draw_transfer(parcel.size_bytes, self._random[sender])
        self._ledger.enter(
            (now_s, now_s), sender, receiver, "ideal", parcel, sent_bytes, "delivered" if arrived else "lost"
        )
        return arrived

    def charge(self, sender: int | None, receiver: int | None, parcel: Parcel) -> None:
        now_s = self._loop.time()
        self._ledger.enter((now_s, now_s), sender, receiver, "ideal", parcel, parcel.size_bytes, "delivered")

    def _average(self) -> bool:
        if not self._waiting:
            return False
        waiting, self._waiting = self._waiting, {}
        nodes = sorted(node for node, (_, future) in waiting.items() if not future.done())
        if not nodes:
            return False
        self._trainer.advance(self._loop.time())
        uploads = {node: waiting[node][0] for node in nodes if waiting[node][0] > 0}
        self._take_mean(uploads)
        if (mean := self._mean) is not None:
            self._trainer.set_shared_weights(nodes, mean)
            for node in nodes:
                self.charge(None, node, self._model)
        for node in nodes:
            resolve(waiting[node][1], None)
        return True

    def _take_mean(self, uploads: dict[int, float]) -> None:
        if not uploads:
            return
        fractions = torch.tensor(list(uploads.values()), dtype=torch.float64)
        mean = self._trainer.compute_mean(list(uploads), (fractions / fractions.sum()).float())
        if mean.isfinite().all():
            self._mean = mean
            return
        # Looking for the faulty models only now saves a pass over all of them in every sound round.
        models = self._trainer.weights[:, self._trainer.schema.shared]
        sound = {node: weight for node, weight in uploads.items() if models[node].isfinite().all()}
        self._measurements.updates_refused += len(uploads) - len(sound)
        if len(sound) < len(uploads):
            self._take_mean(sound)
