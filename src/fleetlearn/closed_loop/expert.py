"""The expert: SUMO's own driver, whose waypoints go through the same controller and checks as a model's."""

from collections import deque

import libsumo
import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.closed_loop.cars import Cars
from fleetlearn.closed_loop.streets import SumoStreets
from fleetlearn.tasks.driving.frames import WAYPOINTS
from fleetlearn.tasks.driving.view import to_car_frame
from fleetlearn.world.scene import FRAME_S, STEP_S, Scene
from fleetlearn.world.traffic import Traffic, boxes

_STEPS_APART = round(FRAME_S / STEP_S)


class Expert(SumoStreets):
    """Both the streets and the driver.

    SUMO drives a twin of each test car, and runs as far ahead as the waypoints reach. A test car lives in the
    scenes that SUMO has left behind, and its waypoints are where its twin went from there. It starts only with
    its twin, which SUMO holds back until there is a gap, since traffic brakes for nothing else.
    """

    def __init__(self, traffic: Traffic) -> None:
        super().__init__(traffic)
        self._arrived: set[str] = set()
        self._ahead = deque(self._look() for _ in range(WAYPOINTS * _STEPS_APART + 1))

    def admit(self, cars: Cars, waiting: list[int], active: Array, scene: Scene) -> list[int]:
        twinless = [car for car in waiting if car not in self._ids]
        self._held_back.update(super().admit(cars, twinless, active, self._ahead[-1][0]))
        return [car for car in waiting if car in self._ahead[0][1]]

    def step(self, cars: Cars, active: Array) -> Scene:
        self._ahead.popleft()
        self._ahead.append(self._look())
        scene = self._ahead[0][0]
        return cars.added_to(scene, active)

    def waypoints(self, cars: Cars, active: Array, views: Array) -> Array:
        places = np.empty((len(active), WAYPOINTS, 2))
        for row, car in zip(places, active.tolist(), strict=True):
            # A twin vanishes as its front reaches the end of the last road, which may be short of the course's.
            place, has_arrived = cars.poses[car, :2], self._ids[car] in self._arrived
            for number in range(WAYPOINTS):
                twins = self._ahead[(number + 1) * _STEPS_APART][1]
                place = row[number] = twins.get(car, cars.points[cars.last[car]] if has_arrived else place)
        return to_car_frame(places, cars.poses[active, None])

    def _look(self) -> tuple[Scene, dict[int, Array]]:
        self._advance()
        on_road = set(libsumo.vehicle.getIDList())
        twins = {car: sumo_id for car, sumo_id in self._ids.items() if sumo_id in on_road}
        self._arrived.update(set(libsumo.simulation.getArrivedIDList()).intersection(self._ids.values()))
        scene = self._sensors.scene(leaving_out=set(twins.values()))
        return scene, dict(zip(twins, boxes(list(twins.values()))[:, :2], strict=True))
