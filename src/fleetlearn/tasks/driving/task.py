"""The `driving` task."""

from collections.abc import Callable

import numpy as np
from torch import nn

from fleetlearn.arrays import Array
from fleetlearn.cache import cached
from fleetlearn.errors import InputError
from fleetlearn.learning.problem import Problem
from fleetlearn.progress import Progress
from fleetlearn.tasks.driving.frames import WAYPOINTS, FrameStore, blank_store, log_frames, seconds_needed
from fleetlearn.tasks.driving.full_size import FullSizeModel
from fleetlearn.tasks.driving.ground import Ground
from fleetlearn.tasks.driving.model import WaypointModel, waypoint_error_m
from fleetlearn.tasks.driving.view import CHANNELS, FULL_SIZE, SMALL, Grid
from fleetlearn.tasks.settings import FULL_SIZE_MODEL, TaskSettings
from fleetlearn.tasks.task import MAX_DATA_BYTES, DealtTask, initial_model, users_model
from fleetlearn.world.maps import open_map
from fleetlearn.world.movement import Movement
from fleetlearn.world.roads import Roads
from fleetlearn.world.scene import COMMANDS, FRAME_S, unpack_scenes
from fleetlearn.world.settings import WorldSettings
from fleetlearn.world.sumo_process import TrafficSpec, record


def driving_task(
    settings: TaskSettings, world: WorldSettings, seed: int, progress: Progress
) -> Callable[[Movement], DealtTask]:
    model = initial_model(lambda: waypoint_model(settings), seed)

    packed = isinstance(model, WaypointModel)

    def deal(movement: Movement) -> DealtTask:
        frames = _frames(world, view_grid(settings), movement.vehicles, settings.drive_s, seed, progress)
        owners = frames["owners"]
        first_test = np.count_nonzero(owners >= 0)  # frames are in order of time
        holdings = [np.flatnonzero(owners[:first_test] == vehicle) for vehicle in range(movement.vehicles)]
        if not all(map(len, holdings)) or first_test == len(owners):
            raise InputError(
                f"world.map: some of the {movement.vehicles} vehicles found no room on {world.map} to log a "
                "drive. Lower world.vehicles or world.cars, or raise task.drive_s."
            )
        views, speeds_mps, commands, waypoints = (frames[n] for n in ("views", "speeds_mps", "commands", "waypoints"))
        train, test = (
            FrameStore(views[part], speeds_mps[part], commands[part], waypoints[part], packed)
            for part in (slice(first_test), slice(first_test, None))
        )
        return DealtTask(Problem(model, train, test, waypoint_error_m, private=tuple(settings.private)), holdings)

    return deal


def view_grid(settings: TaskSettings) -> Grid:
    return FULL_SIZE if settings.model == FULL_SIZE_MODEL else SMALL


def waypoint_model(settings: TaskSettings) -> nn.Module:
    if settings.model is None:
        return WaypointModel()
    if settings.model == FULL_SIZE_MODEL:
        return FullSizeModel()
    return users_model(
        settings.model, ((len(CHANNELS), SMALL.side, SMALL.side), len(COMMANDS)), blank_store(SMALL), (WAYPOINTS, 2)
    )


def _frames(
    world: WorldSettings, grid: Grid, vehicles: int, drive_s: int, seed: int, progress: Progress
) -> dict[str, Array]:
    if vehicles * drive_s / FRAME_S * grid.side**2 > MAX_DATA_BYTES:
        raise InputError(
            f"task.drive_s: the frames of {vehicles} vehicles would take more than {MAX_DATA_BYTES // 10**9} GB. "
            "Lower it or world.vehicles."
        )
    roads = open_map(world.map)
    spec = TrafficSpec.of(roads, world, vehicles, seed, "drives")

    def make() -> dict[str, Array]:
        recording = record("scenes", roads, spec, seconds_needed(drive_s), progress)
        ground = Ground(Roads(roads.network))
        return log_frames(
            ground, grid, unpack_scenes(recording), recording["drivers"], vehicles, drive_s, seed, progress
        )

    return cached("frames", [spec.cache_key(roads), drive_s, grid], make)
