"""A node's model, data and training: the half of `Node` that needs no radio."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fleetlearn.allocation.problem import CAPACITANCE
from fleetlearn.arrays import Array
from fleetlearn.learning import evaluation
from fleetlearn.learning.batch import Batch
from fleetlearn.learning.compression import Sparse, top_k, top_k_share
from fleetlearn.learning.fdbd import Features
from fleetlearn.learning.fleet_models import FleetModels, ModelWork
from fleetlearn.learning.loss import normalise_weights
from fleetlearn.learning.samples import Samples
from fleetlearn.node import Hardware
from fleetlearn.protocol.messages import Parcel
from fleetlearn.runtime.host import Host
from fleetlearn.runtime.ledger import Outcome
from fleetlearn.streams import stream


class LearningNode(ABC):
    _vector_device = "cpu"
    """Where the method gets its copies of the weights. A real node's go on the wire."""

    def __init__(self, number: int, row: int, host: Host, hardware: Hardware) -> None:
        """`row` is its place in the host's trainer."""
        self.number = number
        self.random = stream(host.seed, "method", number)
        self.model_bytes = host.tariff.model_bytes
        self.hardware = hardware
        self._host, self._row = host, row
        self._trainer = host.trainer
        self._schema = host.trainer.schema
        self.trainable_entries = self._schema.shared_size - self._schema.shared_statistics
        self._learner = host.trainer.learners[row]
        self.fleet_seed = int(stream(host.seed, "fleet").integers(2**63))
        self.step_s = 1 / self._learner.steps_per_second
        self._vector: Tensor = host.trainer.weights[row]
        self._shared: Tensor = self._vector[self._schema.shared]
        self._own_losses_at: tuple[float, dict[int, list[float]]] = 0.0, {}

    @property
    def time_s(self) -> float:
        return self._host.loop.time()

    @abstractmethod
    async def on_model[Found](self, job: Callable[[], Found]) -> Found:
        """Do a job on its model or its learner, once every step that is due has been taken, and between steps."""

    async def weights(self) -> Tensor:
        return await self.on_model(lambda: self._shared.to(self._vector_device, copy=True))

    async def compress(self, keep_fraction: float) -> Tensor | Sparse:
        if not 0 < keep_fraction <= 1:
            raise ValueError(f"A keep fraction is above 0 and at most 1, not {keep_fraction}.")
        arguments = await self.weights(), keep_fraction, self._schema.shared_statistics
        return await self._host.compute.submit(ModelWork(self._trainer, _compress_vector, self._row, arguments))

    def compressed_bytes(self, keep_fractions: Array) -> Array:
        schema = self._schema
        return self.model_bytes * top_k_share(keep_fractions, schema.shared_size, schema.shared_statistics)

    async def merge(self, theirs: Tensor | Sparse, share: float) -> bool:
        return await self.on_model(partial(self._merge, theirs, share))

    def _merge(self, theirs: Tensor | Sparse, share: float) -> bool:
        whole = self._completed(theirs)
        if whole is None or not math.isfinite(share) or not torch.stack(whole.aminmax()).isfinite().all():
            self._host.measurements.updates_refused += 1
            return False
        self._shared.copy_(whole) if share == 1 else self._shared.lerp_(whole, share)
        self._forget_losses()
        return True

    async def evaluate(self, samples: Samples, weights: Tensor | Sparse | None = None) -> Batch:
        self._check_known(samples)
        vector = await self.on_model(partial(self._model_with, weights))
        losses, loss_weights = await (self._own_losses if weights is None else self._losses)(vector, samples.ids)
        groups = torch.from_numpy(self._trainer.problem.train.groups[samples.ids])
        shares = normalise_weights(torch.from_numpy(samples.weights * loss_weights.numpy())).float()
        return Batch(losses, groups, shares, vector[self._schema.shared_trainable].to(self._vector_device), self.state)

    async def features(self, samples: Samples, weights: Tensor | Sparse | None = None) -> Features:
        self._check_known(samples)
        vector = await self.on_model(partial(self._model_with, weights))
        return await self._apply(evaluation.compute_features, vector, samples.ids)

    @property
    def data(self) -> Samples:
        return self._learner.holding.samples

    async def absorb(self, samples: Samples, weight: float = 1.0) -> Samples:
        if not 0 < weight < math.inf:
            raise ValueError(f"A sample's weight must be finite and above 0, not {weight}.")
        self._check_known(samples)
        return await self.on_model(partial(self._learner.holding.add, Samples.of(samples.ids, weight)))

    async def set_aside(self, samples: Samples) -> None:
        self._check_known(samples)
        await self.on_model(partial(self._learner.holding.remove, samples.ids))

    async def pause(self) -> None:
        await self._allow(0)

    async def resume(self) -> None:
        await self._allow(math.inf)

    async def _allow(self, steps: float) -> None:
        await self.on_model(partial(setattr, self._learner, "steps_allowed", steps))

    async def train(self, steps: int, *, cpu_hz: float | None = None) -> None:
        if cpu_hz is not None and not cpu_hz > 0:
            raise ValueError(f"A frequency must be above 0, not {cpu_hz}.")
        learner = self._learner
        await self._allow(max(0, steps))
        if cpu_hz is not None:
            await self._compute(max(0, steps) * self.hardware.cycles_per_step, min(cpu_hz, self.hardware.max_cpu_hz))
        else:
            await self._host.loop.sleep_until((learner.ticks_by(self.time_s) + steps) / learner.steps_per_second)
        await self.pause()

    async def _compute(self, cycles: float, cpu_hz: float) -> None:
        """Spend the time and the energy of Eq. 9 and 10. The steps themselves fall on the first ticks of that time."""
        start_s = self.time_s
        outcome: Outcome = "cut"
        try:
            await self._host.loop.sleep_until(start_s + cycles / cpu_hz)
            outcome = "delivered"
        finally:
            energy_j, span_s = CAPACITANCE * cpu_hz**3 * (self.time_s - start_s), (start_s, self.time_s)
            self._host.ledger.enter(
                span_s, self.number, None, "cpu", Parcel(None, 0), 0, outcome, content="training", energy_j=energy_j
            )

    @property
    def learning_rate(self) -> float:
        return self._trainer.learning_rate(self._learner, self._learner.ticks_by(self.time_s))

    async def set_learning_rate(self, learning_rate: float) -> None:
        await self.on_model(partial(setattr, self._learner, "learning_rate", float(learning_rate)))

    @property
    def state(self) -> Mapping[str, Any]:
        return MappingProxyType(self._learner.state)

    async def remember(self, **values: Any) -> None:
        await self.on_model(partial(self._learner.state.update, values))

    def record(self, name: str, value: float) -> None:
        self._host.measurements.record(name, float(value))

    def log(self, **values: Any) -> None:
        self._host.measurements.log(self.time_s, self.number, values)

    def _model_with(self, weights: Tensor | Sparse | None) -> Tensor:
        vector = self._vector.clone()
        if weights is not None:
            whole = self._completed(weights)
            vector[self._schema.shared] = math.nan if whole is None else whole
        return vector

    async def _apply[Found](self, work: Callable[..., Found], vector: Tensor, ids: Array) -> Found:
        return await self._host.compute.submit(ModelWork(self._trainer, work, self._row, (vector, ids), len(ids)))

    async def _losses(self, vector: Tensor, ids: Array) -> Tensor:
        return await self._apply(evaluation.compute_losses, vector, ids)

    async def _own_losses(self, vector: Tensor, ids: Array) -> Tensor:
        """A method may ask about a sample several times at one instant; it is evaluated once."""
        if self._own_losses_at[0] != self.time_s:
            self._own_losses_at = self.time_s, {}
        known, wanted = self._own_losses_at[1], ids.tolist()
        if missing := [sample for sample in wanted if sample not in known]:
            known.update(zip(missing, (await self._losses(vector, np.array(missing))).T.tolist(), strict=True))
        return torch.from_numpy(np.array([known[sample] for sample in wanted], np.float32).reshape(-1, 2).T.copy())

    def _forget_losses(self) -> None:
        self._own_losses_at = self.time_s, {}

    def _completed(self, theirs: object) -> Tensor | None:
        """A whole model, with the own values where `theirs` has none; None if it is not this model at all."""
        values = theirs.values if isinstance(theirs, Sparse) else theirs
        if not isinstance(values, Tensor) or values.shape != self._shared.shape or not values.is_floating_point():
            return None
        values = values.detach().to(self._shared)
        return (
            torch.where(theirs.kept.to(values.device), values, self._shared) if isinstance(theirs, Sparse) else values
        )

    def _check_known(self, samples: Samples) -> None:
        """A store may hold others' samples too, so a node must not use any number that it merely guesses."""
        others = samples.ids[~self._learner.holding.holds(samples.ids)]
        if not self._learner.holding.former.holds(others).all():
            raise ValueError(f"Node {self.number} neither holds nor has received some of these samples.")


def _compress_vector(
    _models: FleetModels, _node: int, vector: Tensor, fraction: float, statistics: int
) -> Tensor | Sparse:
    return top_k(vector, fraction, statistics)
