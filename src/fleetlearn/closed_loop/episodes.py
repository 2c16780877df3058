"""The closed loop: see, choose waypoints, move, and be judged."""

from collections import deque
from collections.abc import Callable

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.closed_loop.car import move, touching
from fleetlearn.closed_loop.cars import PAST_STEPS, Cars
from fleetlearn.closed_loop.course import SPACING_M
from fleetlearn.closed_loop.drivers import Driver
from fleetlearn.closed_loop.scores import OUTCOMES
from fleetlearn.closed_loop.streets import Streets
from fleetlearn.tasks.driving.ground import Ground
from fleetlearn.tasks.driving.view import Grid, render
from fleetlearn.world.scene import STEP_S, Scene

OFF_ROUTE_M = 5.0
SLOWEST_MPS = 10 / 3.6
_ARRIVED_M = 3.0
_LOOKS_BACK = [0, 2, 4]  # in steps: now, 0.5 s ago and 1 s ago

Watcher = Callable[[Cars, Array, Array, Array, Scene], None]
"""Shown the active cars, their views and waypoints, and the scene, before each step."""


def drive_courses(
    cars: Cars,
    order: list[int],
    driver: Driver,
    streets: Streets,
    ground: Ground,
    grid: Grid,
    watch: Watcher,
    progress: Callable[[float], None],
) -> list[str]:
    """How each course ends. They start in `order`, as there is room."""
    outcomes = [""] * len(order)
    waiting, active = list(order), np.empty(0, int)
    scenes = deque([streets.step(cars, active) for _ in range(PAST_STEPS)][::-1], PAST_STEPS)
    while waiting or len(active):
        if len(active):
            history = [scenes[back] for back in _LOOKS_BACK]
            views = render(ground, grid, cars.poses[active], history, [cars.past[back, active] for back in _LOOKS_BACK])
            waypoints = driver.waypoints(cars, active, views)
            watch(cars, active, views, waypoints, scenes[0])
            off_m = cars.advance(active, *move(cars.poses[active], cars.speeds_mps[active], waypoints))
        scenes.appendleft(streets.step(cars, active))
        if len(active):
            verdicts = _verdicts(cars, active, off_m, scenes[0])
            for car, verdict in zip(active[verdicts >= 0].tolist(), verdicts[verdicts >= 0], strict=True):
                outcomes[car] = OUTCOMES[verdict]
                streets.remove(car)
                progress(1 - outcomes.count("") / len(outcomes))
            active = active[verdicts < 0]
        if admitted := streets.admit(cars, waiting, active, scenes[0]) if waiting else []:
            waiting = np.setdiff1d(waiting, admitted, assume_unique=True).tolist()
            active = np.append(active, admitted)
    return outcomes


def _verdicts(cars: Cars, active: Array, off_m: Array, scene: Scene) -> Array:
    """Each car's place in `OUTCOMES`, or -1 while it drives on. A collision counts whoever caused it."""
    poses = cars.poses[active]
    length_m = (cars.last[active] - cars.first[active]) * SPACING_M
    verdicts = np.full(len(active), -1)
    verdicts[(cars.last[active] - cars.place[active]) * SPACING_M <= _ARRIVED_M] = OUTCOMES.index("arrived")
    verdicts[cars.steps[active] * STEP_S > length_m / SLOWEST_MPS] = OUTCOMES.index("too_slow")
    verdicts[off_m > OFF_ROUTE_M] = OUTCOMES.index("off_route")
    verdicts[touching(poses, scene.pedestrians)] = OUTCOMES.index("hit_pedestrian")
    verdicts[touching(poses, scene.vehicles)] = OUTCOMES.index("hit_vehicle")
    return verdicts
