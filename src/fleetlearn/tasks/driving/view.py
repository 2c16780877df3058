"""The bird's-eye view: a square ahead of the car, one byte a pixel and one bit a channel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

from fleetlearn.arrays import Array
from fleetlearn.tasks.driving.ground import Ground
from fleetlearn.world.scene import Scene

CHANNELS = (
    "road",
    "centre lines",
    "vehicles",
    "vehicles 0.5 s ago",
    "vehicles 1 s ago",
    "pedestrians",
    "pedestrians 1 s ago",
    "stop lines",
)
_VEHICLES, _PEDESTRIANS, _STOP_LINES = map(CHANNELS.index, ("vehicles", "pedestrians", "stop lines"))
_ACROSS_M, _BEHIND_M = 32, 4
_LEAST_M = 1.45  # anything smaller, such as a pedestrian, is drawn this large, or it could fall between pixels
_FACING = 0.5  # the least cosine between a car's heading and that of a stop line that it sees


class Grid(NamedTuple):
    """A view's pixels. Row 0 is the farthest ahead, and column 0 the farthest left."""

    side: int

    @property
    def pixel_m(self) -> float:
        return _ACROSS_M / self.side

    @property
    def corner_m(self) -> tuple[float, float]:
        """How far the first pixel's centre is ahead of the car, and to its left."""
        return (self.side - 0.5) * self.pixel_m - _BEHIND_M, (self.side - 1) / 2 * self.pixel_m


SMALL, FULL_SIZE = Grid(32), Grid(192)


def to_car_frame(points: Array, poses: Array) -> Array:
    """Metres ahead of and to the left of cars at `poses` (x, y, heading). The two broadcast together."""
    east, north = points[..., 0] - poses[..., 0], points[..., 1] - poses[..., 1]
    cos, sin = np.cos(poses[..., 2]), np.sin(poses[..., 2])
    return np.stack([east * cos + north * sin, north * cos - east * sin], axis=-1)


def render(ground: Ground, grid: Grid, poses: Array, history: Sequence[Scene], own: Sequence[Array]) -> Array:
    """The views from `poses`.

    `history` holds the scenes now, 0.5 s ago and 1 s ago. `own` holds where each viewer's own car was in
    each: it is left out, or the model would learn to copy its last movement.
    """
    views = ground.under(poses, grid.side, grid.pixel_m, grid.corner_m)
    now, _, earliest = history
    layers = [*(scene.vehicles for scene in history), now.pedestrians, earliest.pedestrians, now.stop_lines]
    boxes = np.concatenate(layers, dtype=float)
    if len(boxes):
        channels = np.repeat(np.arange(_VEHICLES, len(CHANNELS)), [len(layer) for layer in layers])
        order = boxes[:, 0].argsort()
        _draw_near(views, poses, np.array(own), boxes[order], channels[order], grid.pixel_m, grid.corner_m)
    return views


def draw(views: Array, grid: Grid, rows: Array, channel: str, boxes: Array) -> None:
    """Add one box, given in the car's own frame, to each of these rows of `views`."""
    for row, box in zip(rows.tolist(), boxes.tolist(), strict=True):
        _stamp(views[row], CHANNELS.index(channel), tuple(box), grid.pixel_m, grid.corner_m)


@njit(cache=True)
def _draw_near(
    views: Array, poses: Array, own: Array, boxes: Array, channels: Array, pixel_m: float, corner_m: tuple[float, float]
) -> None:
    """`boxes` are in order of x."""
    xs, reach_m = boxes[:, 0].copy(), math.hypot(*corner_m) + boxes[:, 3].max()
    for viewer in range(len(poses)):
        x, y, heading = poses[viewer]
        cos, sin = math.cos(heading), math.sin(heading)
        for n in range(np.searchsorted(xs, x - reach_m), np.searchsorted(xs, x + reach_m)):
            east, north, turned, channel = xs[n] - x, boxes[n, 1] - y, boxes[n, 2] - heading, channels[n]
            if abs(north) > reach_m or (channel == _STOP_LINES and math.cos(turned) <= _FACING):
                continue
            if channel < _PEDESTRIANS:
                own_x, own_y = own[channel - _VEHICLES, viewer]
                if max(abs(xs[n] - own_x), abs(boxes[n, 1] - own_y)) < 0.01:
                    continue
            box = east * cos + north * sin, north * cos - east * sin, turned, boxes[n, 3], boxes[n, 4]
            _stamp(views[viewer], channel, box, pixel_m, corner_m)


@njit(cache=True)
def _stamp(view: Array, channel: int, box: tuple[float, ...], pixel_m: float, corner_m: tuple[float, float]) -> None:
    """Set the pixels whose centres lie in the box."""
    ahead, left, turned, length, width = box
    down_m, across_m = corner_m[0] - ahead, corner_m[1] - left
    half_length, half_width = max(length, _LEAST_M) / 2, max(width, _LEAST_M) / 2
    radius_m, cos, sin = math.hypot(half_length, half_width), math.cos(turned), math.sin(turned)
    for row in range(
        max(0, int((down_m - radius_m) / pixel_m)), min(len(view), int((down_m + radius_m) / pixel_m) + 1)
    ):
        first = max(0, int((across_m - radius_m) / pixel_m))
        for column in range(first, min(len(view), int((across_m + radius_m) / pixel_m) + 1)):
            forward, sideways = down_m - row * pixel_m, across_m - column * pixel_m
            if abs(forward * cos + sideways * sin) <= half_length and abs(sideways * cos - forward * sin) <= half_width:
                view[row, column] |= 1 << channel
