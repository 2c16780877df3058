"""A scenario's world, from the cache when it has been recorded before."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from fleetlearn.cache import cached
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress
from fleetlearn.world.maps import open_map
from fleetlearn.world.movement import Movement, Routes, find_stays
from fleetlearn.world.roadside import roadside_units
from fleetlearn.world.settings import VEHICLES_ON_A_MAP, WorldSettings
from fleetlearn.world.sumo_process import TrafficSpec, record
from fleetlearn.world.trace import trace_movement
from fleetlearn.world.traces.recording import open_trace

MAX_VEHICLE_SECONDS = 20_000_000


def build_movement(world: WorldSettings, duration_s: float, seed: int, progress: Progress) -> Movement:
    recording = open_trace(Path(world.trace), world.columns, progress, world.frame_rate_hz) if world.trace else None
    roadside, names = roadside_units(world, recording)
    if world.learners == "rsus":
        movement = Movement([], np.empty((0, 3), int), np.empty((0, 2)), duration_s)
    elif recording:
        movement = trace_movement(recording, world, duration_s)
    else:
        movement = _map_movement(world, duration_s, seed, progress)
    return dataclasses.replace(movement, roadside=roadside, unit_names=names, outages=world.outages)


def passing_traffic(world: WorldSettings, duration_s: float, seed: int, progress: Progress) -> Movement:
    """What roadside units watch: a trace's vehicles, or a map's `cars`."""
    if world.trace:
        recording = open_trace(Path(world.trace), world.columns, progress, world.frame_rate_hz)
        return trace_movement(recording, world, duration_s)
    if not world.cars:
        raise InputError("world.cars is 0, so the roadside units see nothing. Raise it.")
    return _map_movement(world.model_copy(update={"vehicles": world.cars, "cars": 0}), duration_s, seed, progress)


def _map_movement(world: WorldSettings, duration_s: float, seed: int, progress: Progress) -> Movement:
    vehicles, seconds = world.vehicles or VEHICLES_ON_A_MAP, math.ceil(duration_s)
    if vehicles * (seconds + world.start_s) > MAX_VEHICLE_SECONDS:
        raise InputError(
            f"world.vehicles x (world.start_s + duration) is above {MAX_VEHICLE_SECONDS:,}. Lower one of them."
        )
    roads = open_map(world.map)
    spec = TrafficSpec.of(roads, world, vehicles, seed, "traffic")
    arrays = cached(
        "movement",
        [spec.cache_key(roads), seconds],
        lambda: record("movement", roads, spec, seconds, progress),
    )
    rows = arrays["rows"][np.argsort(arrays["rows"][:, 0], kind="stable")]
    stays, in_a_stay = find_stays(rows[:, 0].astype(int), rows[:, 1].astype(int), rows[:, 2:4])
    if (entered := len(np.unique(stays[:, 0]))) < vehicles:
        raise InputError(
            f"world.vehicles: only {entered} of {vehicles} vehicles found room on {roads.name}. "
            "Lower world.vehicles or world.cars."
        )
    rows = rows[in_a_stay]
    routes = Routes(arrays["route_points"], rows[:, 4:])
    return Movement([f"vehicle{n}" for n in range(vehicles)], stays, rows[:, 2:4], duration_s, routes)
