"""Closed-loop scores of stored runs."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from fleetlearn.closed_loop.scores import DRIVERS, TASKS, DriveScore
from fleetlearn.defaults import DENSITY, DRIVER, ROUTE_SEED, ROUTES
from fleetlearn.errors import InputError, suggestion
from fleetlearn.experiment.folder import SCENARIO, StoredRun
from fleetlearn.experiment.paths import input_files
from fleetlearn.experiment.results import weights_file
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.experiment.validation import validated
from fleetlearn.files import digest, replacing
from fleetlearn.progress import Progress
from fleetlearn.world.maps import open_map
from fleetlearn.world.sumo_process import TrafficSpec, in_child

MAX_ROUTES, MAX_DENSITY = 10_000, 10
# Each task in traffic has a process, which first drives some of the empty ones.
_EMPTY_TASKS_WITH = {"normal": ["empty"], "dense": ["straight", "one_turn"]}


@dataclasses.dataclass(frozen=True)
class DrivingTest:
    driver: str = DRIVER
    routes: int = ROUTES
    route_seed: int = ROUTE_SEED
    density: float = DENSITY

    def __post_init__(self) -> None:
        if self.driver not in DRIVERS:
            raise InputError(f"--driver: {self.driver} is not a driver. {suggestion(self.driver, DRIVERS)}")
        if not (1 <= self.routes <= MAX_ROUTES and self.route_seed >= 0 and 0 < self.density <= MAX_DENSITY):
            raise InputError(
                f"Give --routes from 1 to {MAX_ROUTES:,}, --route-seed from 0 "
                f"and a positive --density up to {MAX_DENSITY}."
            )

    @property
    def is_yardstick(self) -> bool:
        return self.driver != "models"

    def file(self, folder: Path) -> Path:
        """Where a run keeps its score."""
        return folder / f"drive-{self.driver}-{self.routes}routes-seed{self.route_seed}-{self.density:g}x.json"


def drive_run(run: StoredRun, test: DrivingTest, progress: Progress) -> DriveScore:
    """Drive the five tasks on the run's map, and keep the score in its folder."""
    result = run.result
    scenario = validated(Scenario, run.scenario, lambda _key: f"{result.out / SCENARIO}: ")
    if scenario.task.name != "driving":
        raise InputError(f"{result.out} holds classifiers, which cannot drive. Give a run of the driving task.")
    input_files(scenario, only=("world.map", "task.model"))
    roads = open_map(scenario.world.map)
    weights = [] if test.is_yardstick else _weights(run, test.routes)
    name = test.driver if test.is_yardstick else f"{result.method}, seed {result.seed}"

    def drive(task: str) -> Any:
        spec = TrafficSpec.of(roads, scenario.world, result.nodes, test.route_seed, f"{task} test")
        job = {
            "spec": dataclasses.asdict(spec.scaled(test.density if task == "dense" else 1)),
            "task": task,
            "empty_tasks": _EMPTY_TASKS_WITH[task],
            "routes": test.routes,
            "driver": test.driver,
            "weights": list(map(str, weights)),
            "task_settings": scenario.task.model_dump(),
            "device": scenario.training.device,
            "seed": result.seed,
        }
        with in_child(
            "fleetlearn.closed_loop.worker", job, roads, partial(progress, f"{name}: {task} traffic")
        ) as folder:
            return json.loads((folder / "results.json").read_text())

    with ThreadPoolExecutor() as pool:
        normal, dense = pool.map(drive, _EMPTY_TASKS_WITH)
    outcomes = normal["outcomes"] | dense["outcomes"]
    score = DriveScore(
        driver=test.driver,
        method=result.method,
        seed=result.seed,
        route_seed=test.route_seed,
        density=test.density,
        outcomes={task: outcomes[task] for task in TASKS},
        replay=normal["replay"],
    )
    with replacing(test.file(result.out)) as draft:
        draft.write_text(score.model_dump_json(), encoding="utf-8")
    return score


def _weights(run: StoredRun, routes: int) -> list[Path]:
    files = [weights_file(run.result.out, node) for node in range(min(run.result.nodes, routes))]
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing. Restore it, or make the run again.")
    return files[:1] if len(set(map(digest, files))) == 1 else files
