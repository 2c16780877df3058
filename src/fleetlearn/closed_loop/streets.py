"""What test cars meet: nothing at all, or a running SUMO in which they are placed."""

import math
from collections import defaultdict
from typing import Protocol

import libsumo
import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.closed_loop.car import LENGTH_M
from fleetlearn.closed_loop.cars import Cars
from fleetlearn.closed_loop.course import Course
from fleetlearn.world.scene import STEP_S, Scene
from fleetlearn.world.sensing import Sensors
from fleetlearn.world.traffic import CAR_TYPE, Traffic

CARS_AT_ONCE = 25
"""More would disturb each other."""
SENSED_M = 40
"""Farther than a view reaches."""
_CLEAR_M, _CLEAR_S = 40, 3  # so that a car coming up behind a starting one can stop
_PATIENCE_S = 300
_NOBODY = np.empty((0, 5), np.float32)


class Streets(Protocol):
    def admit(self, cars: Cars, waiting: list[int], active: Array, scene: Scene) -> list[int]:
        """Start those of the waiting cars that there is room for, and say which."""

    def step(self, cars: Cars, active: Array) -> Scene:
        """Let a step pass, with the active cars where they now are."""

    def remove(self, car: int) -> None: ...


class EmptyStreets:
    """No traffic and no red lights. The cars don't see each other, so all drive at once."""

    def admit(self, cars: Cars, waiting: list[int], active: Array, scene: Scene) -> list[int]:
        return list(waiting)

    def step(self, cars: Cars, active: Array) -> Scene:
        return Scene(_NOBODY, _NOBODY, _NOBODY)

    def remove(self, car: int) -> None:
        pass


class SumoStreets:
    """SUMO's cars and people react to the test cars, but SUMO never steers or brakes one."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._sensors = traffic, Sensors(traffic.roads)
        self._ids: dict[int, str] = {}
        self._waited_s: defaultdict[int, float] = defaultdict(float)
        self._held_back: set[int] = set()
        """The cars that SUMO is to insert when it finds a gap."""

    def admit(self, cars: Cars, waiting: list[int], active: Array, scene: Scene) -> list[int]:
        """A car waits until nobody is near its start. Beside a queue that never ends, it takes a gap in its lane."""
        others = np.concatenate([scene.vehicles[:, :2], cars.poses[active, :2]])
        absent = [car for car in waiting if car not in self._ids] if len(self._ids) < CARS_AT_ONCE else []
        for car in absent[:CARS_AT_ONCE]:
            course = cars.courses[car]
            nearest_m = np.hypot(*(others - cars.poses[car, :2]).T).min(initial=np.inf)
            if nearest_m > max(_CLEAR_M, _CLEAR_S * course.limits_mps[0]):
                self._add(car, course)
                break
            self._waited_s[car] += STEP_S
            if self._waited_s[car] > _PATIENCE_S:
                self._add(car, course)
                self._held_back.add(car)
                break
        return [car for car in waiting if car in self._ids and car not in self._held_back]

    def step(self, cars: Cars, active: Array) -> Scene:
        for car, (x, y, heading) in zip(active.tolist(), cars.poses[active].tolist(), strict=True):
            x, y = x + LENGTH_M / 2 * math.cos(heading), y + LENGTH_M / 2 * math.sin(heading)
            libsumo.vehicle.moveToXY(self._ids[car], "", -1, x, y, 90 - math.degrees(heading), keepRoute=1)
        self._advance()
        around = cars.poses[active]
        around[:, 2] = SENSED_M + cars.speeds_mps[active]  # a view also shows what was there a second ago
        scene = self._sensors.scene(set(self._ids.values()), around)
        return cars.added_to(scene, active)

    def remove(self, car: int) -> None:
        sumo_id = self._ids.pop(car)
        if sumo_id in libsumo.vehicle.getLoadedIDList():  # unless it has run off its route's end
            libsumo.vehicle.remove(sumo_id)

    def _add(self, car: int, course: Course) -> None:
        sumo_id = self._ids[car] = f"fleetlearn.test{car}.{libsumo.simulation.getTime()}"
        libsumo.route.add(sumo_id, course.edges)
        position = str(course.start_m + LENGTH_M / 2)
        libsumo.vehicle.add(sumo_id, sumo_id, CAR_TYPE, departLane=str(course.lane), departPos=position)

    def _advance(self) -> None:
        self._traffic.advance(STEP_S)
        pending = libsumo.simulation.getPendingVehicles() if self._held_back else ()
        for car in [car for car in self._held_back if self._ids[car] not in pending]:
            self._held_back.remove(car)
            if self._ids[car] not in libsumo.simulation.getDepartedIDList():  # a scenario's max-depart-delay drops it
                self.remove(car)
