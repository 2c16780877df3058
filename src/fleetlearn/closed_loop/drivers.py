"""Who gives a test car its waypoints."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import nn

from fleetlearn.arrays import Array
from fleetlearn.closed_loop.cars import Cars
from fleetlearn.closed_loop.course import GENTLE_MPS2, SPACING_M
from fleetlearn.tasks.driving.frames import WAYPOINTS, model_inputs
from fleetlearn.tasks.driving.model import WaypointModel
from fleetlearn.tasks.driving.view import to_car_frame
from fleetlearn.world.scene import FRAME_S

_BATCH = 128


class Driver(Protocol):
    def waypoints(self, cars: Cars, active: Array, views: Array) -> Array:
        """For each active car, in metres ahead and to the left."""


class ModelDriver:
    """Courses are dealt to the models in turn. A model gets a view, the speed and a command, and nothing else."""

    def __init__(self, models: Sequence[nn.Module], device: str = "cpu") -> None:
        self._device = device
        self._models, self._packed = [model.to(device) for model in models], isinstance(models[0], WaypointModel)

    def waypoints(self, cars: Cars, active: Array, views: Array) -> Array:
        result = np.empty((len(active), WAYPOINTS, 2))
        speeds_mps, commands = cars.speeds_mps[active].astype(np.float32), cars.command(active)
        dealt = active % len(self._models)
        with torch.inference_mode():
            for model in np.unique(dealt):
                own = np.flatnonzero(dealt == model)
                for rows in np.split(own, range(_BATCH, len(own), _BATCH)):
                    inputs = model_inputs(views[rows], speeds_mps[rows], commands[rows], self._packed)
                    result[rows] = self._models[model](*(each.to(self._device) for each in inputs)).numpy(force=True)
        return result


class BlindDriver:
    """Follows the route at the speed limit, and sees neither lights nor traffic."""

    def waypoints(self, cars: Cars, active: Array, views: Array) -> Array:
        place, speed_mps = cars.place[active].astype(float), cars.speeds_mps[active]
        places = []
        for _ in range(WAYPOINTS):
            limit_mps = cars.limits_mps[np.minimum(place.astype(int), cars.last[active])]
            speed_mps = np.minimum(limit_mps, speed_mps + GENTLE_MPS2 * FRAME_S)
            place = place + speed_mps * FRAME_S / SPACING_M
            places.append(np.minimum(place.round().astype(int), cars.last[active]))
        return to_car_frame(cars.points[np.column_stack(places)], cars.poses[active, None])
