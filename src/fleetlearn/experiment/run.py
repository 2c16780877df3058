"""One method on one seed's traffic and data, from the simulation to its folder."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import tomli_w

from fleetlearn.errors import InputError
from fleetlearn.experiment import folder
from fleetlearn.experiment.dependencies import Dependencies, FileState
from fleetlearn.experiment.dependency_collector import DependencyCollector, record_preparation
from fleetlearn.experiment.drafts import CHECKPOINT, DRAFT, drafting
from fleetlearn.experiment.isolation import isolate_state
from fleetlearn.experiment.outcome import node_rows, result_of
from fleetlearn.experiment.places import places
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.results import weights_file
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.experiment.versions import describe_version_changes, list_names
from fleetlearn.learning.pytree import count_bytes
from fleetlearn.learning.workers import Workers
from fleetlearn.progress import Progress
from fleetlearn.provenance.hooks import record_accesses
from fleetlearn.radio.loss import loss_table
from fleetlearn.sim import checkpoint
from fleetlearn.sim.simulation import Setup, Simulation
from fleetlearn.tasks.build import prepare_task
from fleetlearn.tasks.task import DealtTask
from fleetlearn.weight_files import MAX_REPEATED_CONSTANT_BYTES, serialise_weights
from fleetlearn.world.build import build_movement
from fleetlearn.world.movement import Movement

_STREAMED = (folder.LEDGER, folder.LOG, folder.NODE_METRICS)
_MOST_TIME_SAVING = 0.05

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoints:
    every_s: float = math.inf
    """Of real time."""
    resume: bool = False


def prepare(scenario: Scenario, seed: int, progress: Progress) -> tuple[Movement, DealtTask]:
    """What all methods share."""
    loss_table(scenario.radio.loss)
    # What a user's task computes must not depend on the cores either.
    with Workers(1), record_preparation(scenario, seed):
        deal = prepare_task(scenario.task, scenario.world, seed, progress)
        movement = build_movement(scenario.world, scenario.duration, seed, progress)
        return movement, deal(movement)


def execute(
    run: Planned,
    setup: Setup,
    class_names: Sequence[str],
    checkpoints: Checkpoints,
    workers: Workers,
    progress: Callable[[float], None],
    runtime: type[Simulation] = Simulation,
) -> None:
    saved = _earlier_checkpoint(run, checkpoints.resume)
    started = time.perf_counter() - (saved["wall_s"] if saved else 0)
    with drafting(run.folder, keep=bool(saved)) as draft, record_accesses() as recording:
        resumed = Dependencies(**saved["dependencies"]) if "dependencies" in saved else None
        collector = DependencyCollector(run, recording, runtime is not Simulation, resumed)
        if saved and (legacy := setup.problem.legacy) and checkpoint.is_of_legacy_problem(draft / CHECKPOINT):
            setup, class_names = replace(setup, problem=legacy.problem), legacy.class_names
        with ExitStack() as stack:
            files = {
                name: stack.enter_context((draft / name).open("a", newline="", encoding="utf-8")) for name in _STREAMED
            }
            stack.enter_context(isolate_state(spec.method for spec in setup.nodes))
            simulation = runtime(setup, files[folder.LEDGER], files[folder.LOG], workers)
            if saved:
                for name, size in saved["sizes"].items():
                    files[name].seek(files[name].truncate(size))
                checkpoint.restore(simulation, draft / CHECKPOINT)
            keeper = _Keeper(run, simulation, files, checkpoints.every_s, started, collector)
            simulation.run(partial(keeper.after_a_stretch, progress), folder.row_writer(files[folder.NODE_METRICS]))
        _write_weights(draft, simulation)
        write_scenario(draft, run, setup.movement.vehicles)
        (draft / folder.PLACES).write_text(json.dumps(places(run.scenario, setup.movement)), encoding="utf-8")
        folder.write_table(draft / folder.METRICS, simulation.curve)
        folder.write_table(draft / folder.NODES, node_rows(simulation))
        if class_names:
            folder.write_table(
                draft / folder.CLASSES, [{"class": n, "name": name} for n, name in enumerate(class_names)]
            )
        result = result_of(simulation, run, time.perf_counter() - started)
        dependencies, versions = collector.collect()
        (draft / folder.VERSIONS).write_text(json.dumps(versions, indent=1), encoding="utf-8")
        folder.write_result(draft, result, run.identity, vars(dependencies))


def _write_weights(draft: Path, simulation: Simulation) -> None:
    first_file, constants = weights_file(draft, 0), simulation.trainer.schema.get_constants()
    first_file.parent.mkdir(exist_ok=True)
    first_file.write_bytes(serialise_weights(first := simulation.state_dict(0)))
    is_repeated = count_bytes(constants) <= MAX_REPEATED_CONSTANT_BYTES
    for node in range(1, len(simulation.setup.nodes)):
        state = simulation.state_dict(node)
        omitted = [] if is_repeated else [name for name in constants if state.get(name) is first.get(name)]
        weights_file(draft, node).write_bytes(serialise_weights(state, omitted, first_file.name))


def write_scenario(draft: Path, run: Planned, vehicles: int) -> None:
    resolved: dict[str, Any] = run.scenario.model_dump(exclude_none=True) | {"methods": run.entry.settings()}
    resolved["method"] = run.entry.given if isinstance(run.entry.given, str) else run.entry.name
    if vehicles:
        resolved["world"]["vehicles"] = vehicles
    (draft / folder.SCENARIO).write_text(tomli_w.dumps(resolved), encoding="utf-8")


def _earlier_checkpoint(run: Planned, resume: bool) -> dict[str, Any]:
    path = run.folder / DRAFT / CHECKPOINT
    if not path.exists():
        return {}
    if not resume:
        log.warning("%s starts again, so that its numbers are those of an unbroken run. --resume goes on.", run.label)
        return {}
    notes: dict[str, Any] = checkpoint.notes(path)
    is_same_run, changes = notes["run"] == _signature(run), describe_version_changes(notes.get("versions", {}))
    if record := notes.get("dependencies"):
        input_keys = () if is_same_run else record["inputs"]
        changes += FileState(run.output_directory).find_changes(Dependencies(**record), run.get_anchors(), input_keys)
    if changes:
        raise InputError(
            f"--resume: changed since the checkpoint in {run.folder} was saved: {list_names(changes)}. "
            "Restore that, or leave out --resume to start the run again."
        )
    if not is_same_run:
        raise InputError(
            f"--resume: {run.folder} was begun with another scenario, input file, method or seed. "
            "Give the same as then, with files in place of Python objects, or leave out --resume to start again."
        )
    return notes


def _signature(run: Planned) -> list[object]:
    return [run.identity.scenario, run.identity.method, run.seed]


class _Keeper:
    """Saves a long run's checkpoints, seldom enough to cost little."""

    def __init__(
        self,
        run: Planned,
        simulation: Simulation,
        files: Mapping[str, TextIO],
        every_s: float,
        started: float,
        collector: DependencyCollector,
    ) -> None:
        self._run, self._simulation, self._files, self._collector = run, simulation, files, collector
        self._every_s, self._started, self._due = every_s, started, time.perf_counter() + every_s

    def after_a_stretch(self, progress: Callable[[float], None], done: float) -> None:
        self._save_if_due(done)
        progress(done)

    def _save_if_due(self, done: float) -> None:
        if (now := time.perf_counter()) < self._due or not 0 < done < 0.99:
            return
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        sizes = {name: file.tell() for name, file in self._files.items()}
        notes = {"run": _signature(self._run), "sizes": sizes, "wall_s": now - self._started}
        dependencies, versions = self._collector.collect()
        notes |= {"dependencies": vars(dependencies), "versions": versions}
        try:
            checkpoint.save(self._simulation, self._run.folder / DRAFT / CHECKPOINT, notes)
        except TypeError as error:
            log.warning("%s cannot be resumed, for what its method remembers. %s", self._run.label, error)
            self._every_s = math.inf
        self._due = now + max(self._every_s, (time.perf_counter() - now) / _MOST_TIME_SAVING)
