"""The child process that drives some of the tasks, at most one of them in traffic."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fleetlearn.closed_loop.cars import Cars
from fleetlearn.closed_loop.course import courses
from fleetlearn.closed_loop.drivers import BlindDriver, Driver, ModelDriver
from fleetlearn.closed_loop.episodes import SLOWEST_MPS, drive_courses
from fleetlearn.closed_loop.expert import Expert
from fleetlearn.closed_loop.replay import Replay
from fleetlearn.closed_loop.scores import TASKS
from fleetlearn.closed_loop.streets import CARS_AT_ONCE, EmptyStreets, Streets, SumoStreets
from fleetlearn.errors import InputError
from fleetlearn.learning.device import chosen_device
from fleetlearn.learning.workers import keep_freed_memory
from fleetlearn.tasks.driving.ground import Ground
from fleetlearn.tasks.driving.task import view_grid, waypoint_model
from fleetlearn.tasks.settings import TaskSettings
from fleetlearn.tasks.task import initial_model
from fleetlearn.weight_files import read_weights
from fleetlearn.world.roads import Roads
from fleetlearn.world.sumo_process import TrafficSpec, serve, tell_progress
from fleetlearn.world.traffic import Traffic


def _drive(job: dict[str, Any], folder: Path) -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    spec = TrafficSpec(**job["spec"])
    roads = Roads(Path(spec.network))
    settings = TaskSettings(**job["task_settings"])
    ground, driver = Ground(roads), _driver(job, settings)
    # Each model's courses start together, so that few models are at work at a time.
    order = np.argsort(np.arange(job["routes"]) % max(1, len(job["weights"])), kind="stable").tolist()
    results: dict[str, Any] = {"outcomes": {}}
    for task in [*job["empty_tasks"], job["task"]]:
        in_traffic, replay = task == job["task"], Replay()
        cars = Cars(courses(roads, TASKS[task], job["routes"], spec.seed))
        streets: Streets = EmptyStreets()
        if in_traffic:
            budgets_s = [course.length_m / SLOWEST_MPS for course in cars.courses]
            traffic = Traffic(roads, spec, sum(budgets_s) / CARS_AT_ONCE + 2 * max(budgets_s), folder)
            streets = Expert(traffic) if job["driver"] == "expert" else SumoStreets(traffic)
        progress = tell_progress if in_traffic else lambda _done: None
        watch = replay.watch if task == "normal" else lambda *_seen: None
        outcomes = drive_courses(
            cars,
            order,
            streets if isinstance(streets, Expert) else driver,
            streets,
            ground,
            view_grid(settings),
            watch,
            progress,
        )
        results["outcomes"][task] = outcomes
        if task == "normal":
            results["replay"] = replay.stored(cars, roads, outcomes[0])
    (folder / "results.json").write_text(json.dumps(results))


def _driver(job: dict[str, Any], settings: TaskSettings) -> Driver:
    if job["driver"] in ("expert", "blind"):
        return BlindDriver()  # on an empty road with green lights, the expert just keeps to the limit
    models = []
    for file in job["weights"] or [None]:
        model = initial_model(lambda: waypoint_model(settings), job["seed"]).eval()
        try:
            model.load_state_dict(read_weights(file) if file else model.state_dict())
        except RuntimeError as error:
            raise InputError(f"{file} does not fit task.model. Restore the model that was trained.") from error
        models.append(model)
    return ModelDriver(models, chosen_device("cpu" if job["device"] == "cpu" else "auto"))


if __name__ == "__main__":
    serve(_drive)
