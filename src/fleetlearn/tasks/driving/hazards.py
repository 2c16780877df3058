"""Near misses, made up from logged frames.

The expert never lets anybody come close, so its logs don't say what to do once somebody has. Some frames
therefore get a pedestrian or a vehicle drawn on or beside the path that the car went on to take. Where that
blocks the path, the waypoints stop short of it. Points and directions here are complex: ahead + left * 1j.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.tasks.driving.view import Grid, draw
from fleetlearn.world.movement import TELEPORT_MPS
from fleetlearn.world.scene import FRAME_S

_STOPPING_S = 1.2  # the time constant of the approach to where the car stops
_HALF_PATH_M, _SOON_S = 1.4, 0.7


class Obstacles(NamedTuple):
    """Each is given against the path, as if that ran straight ahead."""

    left_m: Array
    directions: Array
    speeds_mps: Array
    blocking: Array


def _pedestrians(count: int, random: np.random.Generator) -> Obstacles:
    """Those who wait at the kerb or walk away block nothing, or the model would wait for them for ever."""
    left_m = random.uniform(-2.8, 2.8, count)
    directions = np.exp(1j * (random.choice([-0.5, 0.5], count) * np.pi + random.normal(0, 0.3, count)))
    speeds_mps = random.uniform(0.8, 1.6, count) * (random.random(count) < 0.7)
    nearest_m = np.minimum(np.abs(left_m), np.abs(left_m + speeds_mps * directions.imag * _SOON_S))
    return Obstacles(left_m, directions, speeds_mps, nearest_m < _HALF_PATH_M)


def _vehicles(count: int, random: np.random.Generator) -> Obstacles:
    """They queue in the lane, or cross it."""
    crosses = random.random(count) < 0.4
    left_m = random.uniform(-1, 1, count) * np.where(crosses, 1, 0.3)
    directions = np.exp(1j * crosses * random.uniform(-np.pi, np.pi, count))
    speeds_mps = np.where(crosses, random.uniform(0, 6, count), random.uniform(-1, 1, count).clip(0))
    return Obstacles(left_m, directions, speeds_mps, np.ones(count, bool))


class Kind(NamedTuple):
    make: Callable[[int, np.random.Generator], Obstacles]
    share: float
    """Of the frames."""
    along_m: tuple[float, float]
    """How far along the path it may be."""
    gap_m: float
    """Between its centre and the stopped car's."""
    size_m: tuple[float, float]
    seconds_ago: dict[str, float]
    """Its channels."""


_KINDS = (
    Kind(_pedestrians, 0.3, (2.5, 10), 5.5, (0.2, 0.5), {"pedestrians": 0, "pedestrians 1 s ago": 1}),
    Kind(_vehicles, 0.1, (4, 14), 8, (4.5, 1.8), {"vehicles": 0, "vehicles 0.5 s ago": 0.5, "vehicles 1 s ago": 1}),
)


def add_hazards(views: Array, grid: Grid, waypoints: Array, paths: Array, random: np.random.Generator) -> None:
    """Change some of the `views` and their `waypoints`. `paths` holds each car's places from now on, by frame."""
    points = paths[..., 0] + 1j * paths[..., 1]
    steps_m = np.abs(np.diff(points))
    driven_m = np.pad(steps_m.cumsum(1), ((0, 0), (1, 0)))
    kinds = np.searchsorted(np.cumsum([kind.share for kind in _KINDS]), random.random(len(paths)))
    times_s = FRAME_S * np.arange(1, waypoints.shape[1] + 1)
    for number, kind in enumerate(_KINDS):
        along_m = random.uniform(*kind.along_m, len(paths))
        gets_there = (driven_m[:, -1] > along_m) & (steps_m < TELEPORT_MPS * FRAME_S).all(1)
        rows = np.flatnonzero((kinds == number) & gets_there)
        obstacles = kind.make(len(rows), random)
        places, ways = (each[:, 0] for each in _at(points[rows], driven_m[rows], along_m[rows, None]))
        directions = ways * obstacles.directions
        for channel, ago_s in kind.seconds_ago.items():
            then = places + 1j * ways * obstacles.left_m - directions * obstacles.speeds_mps * ago_s
            sizes = np.tile(kind.size_m, (len(rows), 1))
            draw(views, grid, rows, channel, np.column_stack([then.real, then.imag, np.angle(directions), sizes]))

        rows = rows[obstacles.blocking]
        allowed_m = np.maximum(0, along_m[rows, None] - kind.gap_m) * (1 - np.exp(-times_s / _STOPPING_S))
        stopping, _ = _at(points[rows], driven_m[rows], np.minimum(driven_m[rows, 1 : len(times_s) + 1], allowed_m))
        waypoints[rows] = np.stack([stopping.real, stopping.imag], axis=-1)


def _at(points: Array, driven_m: Array, along_m: Array) -> tuple[Array, Array]:
    """The places so far along each path, and its directions there."""
    rows, step = np.arange(len(points))[:, None], (driven_m[:, None, 1:] < along_m[..., None]).sum(-1)
    ways = np.sign(points[rows, step + 1] - points[rows, step])
    return points[rows, step] + ways * (along_m - driven_m[rows, step]), ways
