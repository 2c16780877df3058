"""One drive, kept for the report to play back."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image
from scipy.spatial import cKDTree

from fleetlearn.arrays import Array
from fleetlearn.closed_loop.cars import Cars
from fleetlearn.tasks.driving.view import CHANNELS
from fleetlearn.world.roads import Roads
from fleetlearn.world.scene import FRAME_S, STEP_S, Scene

_SEEN_M = 60
# From the bottom layer to the top.
_COLOURS = {
    "road": (70, 70, 70),
    "centre lines": (115, 115, 115),
    "vehicles 1 s ago": (25, 70, 110),
    "vehicles 0.5 s ago": (40, 115, 170),
    "vehicles": (86, 180, 233),
    "pedestrians 1 s ago": (140, 130, 40),
    "pedestrians": (240, 228, 66),
    "stop lines": (230, 80, 20),
}


class Replay:
    """Watches the car on the first course."""

    def __init__(self) -> None:
        self._frames: list[dict[str, Any]] = []
        self._views: list[Array] = []

    def watch(self, cars: Cars, active: Array, views: Array, waypoints: Array, scene: Scene) -> None:
        if active.min() > 0 or cars.steps[0] % round(FRAME_S / STEP_S):
            return
        row, pose = active.argmin(), cars.poses[0]
        near = {
            name: _rounded(boxes[np.abs(boxes[:, :2] - pose[:2]).max(1) < _SEEN_M])
            for name, boxes in scene._asdict().items()
        }
        own = {"speed_mps": round(cars.speeds_mps[0], 1), "command": int(cars.command(active[row : row + 1])[0])}
        self._frames.append({"pose": _rounded(pose), "waypoints": _rounded(waypoints[row]), **own, **near})
        self._views.append(views[row])

    def stored(self, cars: Cars, roads: Roads, outcome: str) -> dict[str, Any]:
        route = cars.courses[0].points[::4]
        beside_route = cKDTree(route)
        lanes = [
            {"shape": _rounded(np.array(lane.getShape())), "width": lane.getWidth()}
            for lane in roads.car_lanes()
            if beside_route.query(lane.getShape())[0].min() < 2 * _SEEN_M
        ]
        return {
            "outcome": outcome,
            "route": _rounded(route),
            "lanes": lanes,
            "frames": self._frames,
            "views": self._png(),
        }

    def _png(self) -> str:
        """The views, one under another."""
        palette = np.zeros((256, 3), np.uint8)
        for name, colour in _COLOURS.items():
            palette[np.arange(256) >> CHANNELS.index(name) & 1 > 0] = colour
        file = io.BytesIO()
        Image.fromarray(palette[np.concatenate(self._views)]).save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()


def _rounded(values: Array) -> Any:
    return np.nan_to_num(values.astype(float)).round(2).tolist()
