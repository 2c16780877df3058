"""One run: every node's method on the virtual clock, scored as it goes."""

import asyncio
import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

import numpy as np
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.learning.backends.job import Distortion
from fleetlearn.learning.distortion import augmented, motion_blur
from fleetlearn.learning.global_generators import preserve_generators, seed_generators
from fleetlearn.learning.learner import Learner
from fleetlearn.learning.problem import Problem
from fleetlearn.learning.samples import Holding, Samples
from fleetlearn.learning.settings import TrainingSettings
from fleetlearn.learning.trainer import FleetTrainer, PooledTrainer
from fleetlearn.learning.workers import Workers
from fleetlearn.node import Hardware, LinkError
from fleetlearn.protocol.messages import Tariff, pack
from fleetlearn.radio.model import Radio
from fleetlearn.runtime.equipment import CameraSettings, HardwareSettings
from fleetlearn.runtime.ledger import Ledger
from fleetlearn.runtime.measurements import Measurements
from fleetlearn.runtime.presence import stay
from fleetlearn.sim.air import Air
from fleetlearn.sim.cellular import Cellular
from fleetlearn.sim.clock import VirtualLoop
from fleetlearn.sim.compute import Compute
from fleetlearn.sim.fleet import NodeSpec, Services
from fleetlearn.sim.ideal import IdealLink
from fleetlearn.sim.neighbours import Neighbourhood
from fleetlearn.sim.node import SimNode
from fleetlearn.sim.scoring import Scorer
from fleetlearn.sim.settings import EvaluationSettings
from fleetlearn.sim.wires import Wires
from fleetlearn.streams import stream
from fleetlearn.world.movement import Movement

_PROGRESS_STEPS = 50
_CLEANUP_TIMEOUT_S = 600
"""The simulated time that a method's `finally` blocks may take after the end of the run."""


@dataclass(frozen=True)
class Setup:
    movement: Movement
    problem: Problem
    nodes: list[NodeSpec]
    """The vehicles, then the roadside units, and then any cloud."""
    radio: Radio
    training: TrainingSettings
    evaluation: EvaluationSettings
    seed: int
    own_tests: list[Array] | None = None
    hardware: HardwareSettings = field(default_factory=HardwareSettings)
    camera: CameraSettings = field(default_factory=CameraSettings)


class Simulation:
    """Make and run it inside the `Workers`' context."""

    runtime = "simulated"

    def __init__(self, setup: Setup, ledger_file: TextIO, log_file: TextIO, workers: Workers) -> None:
        self.setup = setup
        self.ledger = Ledger(ledger_file)
        self.measurements = Measurements(log_file)
        self.curve: list[dict[str, float]] = []
        self.node_scores: list[dict[str, float]] = []
        self.resumed_s: list[float] = []
        self.trainer = _trainer(setup, workers)
        self.tariff = _tariff(setup, self.trainer.schema.shared_size)
        self._scorer = Scorer(self.trainer, setup.own_tests)
        loop = self._loop = VirtualLoop()
        movement, radio, seed = setup.movement, setup.radio, setup.seed
        bandwidths_bps = [spec.bandwidth_bps for spec in setup.nodes]
        wires = Wires(loop, movement, radio.settings, self.ledger)
        neighbourhood = Neighbourhood(movement, radio, wires, bandwidths_bps, seed, loop.time)
        self._services = Services(
            loop,
            self.trainer,
            Compute(loop, self.trainer.pool),
            radio,
            self.tariff,
            movement.units.stop if len(setup.nodes) > movement.units.stop else None,
            self.measurements,
            self.ledger,
            seed,
            neighbourhood,
            Air(loop, movement, radio, neighbourhood, bandwidths_bps, self.ledger, seed),
            wires,
            Cellular(loop, movement, radio.settings, self.ledger),
            IdealLink(loop, self.trainer, self.tariff, self.ledger, self.measurements, radio, seed),
            movement,
            [_hardware(setup, node, self.tariff) for node in range(len(setup.nodes))],
        )
        self._nodes: list[SimNode] = []
        self._nodes += [SimNode(n, spec.method, self._services, self._nodes) for n, spec in enumerate(setup.nodes)]

    @property
    def time_s(self) -> float:
        return self._loop.time()

    def skip_to(self, time_s: float) -> None:
        """Begin at this time, with the state of a checkpoint."""
        self.resumed_s.append(time_s)
        self._loop.skip_to(time_s)
        self.trainer.skip_to(time_s)
        self._scorer.take_training()
        self._services.neighbourhood.charged_until_s = self.curve[-1]["time_s"]

    def run(self, progress: Callable[[float], None], scored: Callable[[dict[str, float]], None]) -> None:
        """`scored` gets each node's scores at each point of the curve."""
        self._scored = scored
        gc.freeze()  # or each full collection would walk all that the libraries and the fleet have made
        try:
            with preserve_generators():
                rng = stream(self.setup.seed, "global generators", len(self._nodes) + len(self.resumed_s))
                seed_generators(int(rng.integers(2**63)), str(self.trainer.device))
                self._loop.run(self._main(progress))
            gc.collect()  # so that a failed future in a reference cycle reports its exception
            self._loop.raise_stray_error(ignoring=LinkError)
            self.trainer.stop_workers()
        finally:
            gc.unfreeze()

    def _is_past(self, time_s: float) -> bool:
        return bool(self.resumed_s) and time_s <= self.resumed_s[-1]

    def state_dict(self, node: int) -> dict[str, Any]:
        return self.trainer.get_state_dict(node)

    async def _main(self, progress: Callable[[float], None]) -> None:
        duration_s = self.setup.movement.duration_s
        async with asyncio.TaskGroup() as group:
            lives = [group.create_task(self._live(number)) for number in range(len(self._nodes))]
            lives += [group.create_task(self._gather(n)) for n, spec in enumerate(self.setup.nodes) if spec.arriving]
            for time_s, is_scored in _stops(duration_s, self.setup.evaluation.every_s):
                if self._is_past(time_s):
                    continue
                await self._loop.sleep_until(time_s)
                await self._loop.settled()
                self._loop.raise_stray_error(ignoring=LinkError)
                self.trainer.advance(time_s)
                if is_scored:
                    self._add_point(time_s, self.setup.evaluation.samples)
                progress(min(0.99, time_s / duration_s))
            self._loop.max_time_s = duration_s + _CLEANUP_TIMEOUT_S
            for life in lives:
                life.cancel()
        scores = self._add_point(duration_s, None)  # transfers that were cut short are in the ledger by now
        self.node_scores = [dict(zip(self._scorer.names, row, strict=True)) for row in scores.tolist()]
        progress(1)

    async def _live(self, number: int) -> None:
        node, spec, movement = self._nodes[number], self.setup.nodes[number], self.setup.movement
        for visit, (first_s, last_s) in enumerate(movement.spans(number)):
            if self._is_past(last_s):
                continue
            await self._loop.sleep_until(first_s)
            if spec.method.pools_data and visit == 0 and number < movement.learners and not self._is_past(first_s):
                self._services.ideal.charge(number, None, pack(spec.data, self.tariff))
            leaves_s = last_s if last_s < movement.duration_s else None
            await stay(self._loop, node, spec.method, number < movement.learners, leaves_s)

    async def _gather(self, number: int) -> None:
        for time_s, samples in self.setup.nodes[number].arriving:
            if self._is_past(time_s):
                continue
            await self._loop.sleep_until(time_s)
            self.trainer.advance(time_s)
            self.trainer.learners[number].holding.add(samples)
            if self.setup.nodes[number].method.pools_data:
                self._services.ideal.charge(number, None, pack(samples, self.tariff))

    def _add_point(self, time_s: float, most_samples: int | None) -> Array:
        """Means are over the vehicles that have appeared so far, with the last models of those that have left."""
        movement = self.setup.movement
        appeared = np.unique(movement.stays[movement.stays[:, 1] <= time_s, 0]).tolist()
        appeared = appeared or list(range(movement.learners))
        scores = self._scorer.score(appeared, most_samples)
        for node, row in zip(appeared, scores.tolist(), strict=True):
            self._scored({"time_s": time_s, "node": node, **dict(zip(self._scorer.names, row, strict=True))})
        self._services.neighbourhood.charge(self.ledger)
        point = {"time_s": time_s, **dict(zip(self._scorer.names, scores.mean(0).tolist(), strict=True))}
        point |= {"bytes_sent": self.ledger.bytes_sent, "models_received": self.ledger.models_received}
        if self.ledger.energy_j is not None:
            point["energy_j"] = self.ledger.energy_j
        point |= self._scorer.diagnose(appeared)
        self.curve.append(point | {k: v for k, v in self.measurements.take_means().items() if k not in point})
        return scores


def _stops(duration_s: float, every_s: float) -> Iterator[tuple[float, bool]]:
    """The times at which to score or just show progress. The last is the end, which is scored apart."""
    count = math.ceil(duration_s / every_s - 1e-9)
    between = math.ceil(_PROGRESS_STEPS / count)
    for point in range(count):
        start_s, stop_s = point * every_s, min((point + 1) * every_s, duration_s)
        for step in range(between):
            yield round(start_s + (stop_s - start_s) * step / between, 9), step == 0
    yield duration_s, False


def _trainer(setup: Setup, workers: Workers) -> FleetTrainer:
    pooled = all(spec.method.pools_data for spec in setup.nodes)
    pool = Holding(Samples.join([spec.data for spec in setup.nodes])) if pooled else None
    learners = [
        Learner(
            pool if pool and number < setup.movement.learners else Holding(spec.data, spec.storage),
            spec.method,
            spec.steps_per_second,
            setup.training.rate,
            stream(setup.seed, "batches", number),
            stream(setup.seed, "dropout", number),
            steps_allowed=0,
            distort=_distortion(setup, number),
        )
        for number, spec in enumerate(setup.nodes)
    ]
    kind = PooledTrainer if pooled else FleetTrainer
    return kind(setup.problem, learners, setup.training, setup.movement.duration_s, workers)


def _distortion(setup: Setup, node: int) -> Distortion | None:
    scale, kinds = setup.camera.image_scale, setup.training.augment
    if not (scale or kinds):
        return None
    camera = setup.camera.camera()

    def distort(images: Tensor, time_s: float, seed: int) -> Tensor:
        if scale:
            images = motion_blur(images, scale * float(camera.blur_px(setup.movement.speed_mps(node, time_s))))
        return augmented(images, kinds, seed) if kinds else images

    return distort


def _hardware(setup: Setup, node: int, tariff: Tariff) -> Hardware:
    step_bits, rate = setup.training.batch_size * 8 * tariff.sample_bytes, setup.nodes[node].steps_per_second
    return setup.hardware.draw(stream(setup.seed, "hardware", node), step_bits, rate, setup.camera.camera())


def _tariff(setup: Setup, model_entries: int) -> Tariff:
    settings = setup.radio.settings
    model_bytes = settings.model_mb * 1e6 if settings.model_mb else 4 * model_entries
    sample_bytes = settings.sample_kb * 1e3 if settings.sample_kb else setup.problem.train.sample_bytes
    return Tariff(model_entries, model_bytes, sample_bytes)
