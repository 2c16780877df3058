"""How a car turns waypoints into movement. It knows nothing of the road or of anybody on it."""

import math

import numpy as np
from numba import njit

from fleetlearn.arrays import Array
from fleetlearn.world.scene import FRAME_S, STEP_S

LENGTH_M, WIDTH_M = 4.5, 1.8
_ACCELERATION_MPS2, _BRAKING_MPS2 = 3.0, 8.0
_TIGHTEST_TURN_M = 4.0
_LEAST_LOOK_AHEAD_M, _LOOK_AHEAD_S = 2.5, 0.5
_STANDSTILL_MPS = 0.4


@njit(cache=True)
def move(poses: Array, speeds_mps: Array, waypoints: Array) -> tuple[Array, Array]:
    """The cars' poses and speeds one step later, given waypoints in metres ahead and to the left.

    The speed wanted is that which the first two waypoints imply, and steering is pure pursuit.
    """
    poses, speeds_mps, waypoints = poses.copy(), speeds_mps.copy(), np.where(np.isfinite(waypoints), waypoints, 0.0)
    for car, speed_mps in enumerate(speeds_mps):
        wanted_mps = (waypoints[car, 0, 0] + waypoints[car, 1, 0]) / (3 * FRAME_S)
        if wanted_mps < _STANDSTILL_MPS:  # or the smallest error would have a waiting car creep
            wanted_mps = 0.0
        speed_mps = min(max(wanted_mps, speed_mps - _BRAKING_MPS2 * STEP_S), speed_mps + _ACCELERATION_MPS2 * STEP_S)

        ahead, left = _aim(waypoints[car], max(_LEAST_LOOK_AHEAD_M, _LOOK_AHEAD_S * speed_mps))
        curvature = 2 * left / max(math.hypot(ahead, left), _LEAST_LOOK_AHEAD_M) ** 2
        step_m = speed_mps * STEP_S
        turn = step_m * min(max(curvature, -1 / _TIGHTEST_TURN_M), 1 / _TIGHTEST_TURN_M)
        x, y, heading = poses[car]
        poses[car] = (
            x + step_m * math.cos(heading + turn / 2),
            y + step_m * math.sin(heading + turn / 2),
            heading + turn,
        )
        speeds_mps[car] = speed_mps
    return poses, speeds_mps


@njit(cache=True)
def _aim(waypoints: Array, look_ahead_m: float) -> tuple[float, float]:
    """The point so far away on the line through the waypoints, or its end."""
    near = 0j
    for ahead, left in waypoints:
        far = complex(ahead, left)
        if abs(far) >= look_ahead_m:
            far = near + (far - near) * (look_ahead_m - abs(near)) / (abs(far) - abs(near))
            break
        near = far
    return far.real, far.imag


@njit(cache=True)
def touching(poses: Array, boxes: Array) -> Array:
    """Whether each car overlaps any of the boxes but its own: whether no side of either separates them."""
    result = np.zeros(len(poses), np.bool_)
    for car in range(len(poses)):
        x, y, heading = poses[car]
        for n in range(len(boxes)):
            east, north, length, width = boxes[n, 0] - x, boxes[n, 1] - y, boxes[n, 3], boxes[n, 4]
            if 0 < max(abs(east), abs(north)) < LENGTH_M + length:
                turned = boxes[n, 2] - heading
                result[car] |= _reaches(east, north, heading, LENGTH_M, WIDTH_M, turned, length, width) and _reaches(
                    east, north, boxes[n, 2], length, width, turned, LENGTH_M, WIDTH_M
                )
    return result


@njit(cache=True)
def _reaches(
    east: float,
    north: float,
    heading: float,
    length: float,
    width: float,
    turned: float,
    other_length: float,
    other_width: float,
) -> bool:
    """Whether the other box's shadows on this one's two axes both overlap its own."""
    along = east * math.cos(heading) + north * math.sin(heading)
    across = north * math.cos(heading) - east * math.sin(heading)
    cos, sin = abs(math.cos(turned)), abs(math.sin(turned))
    return (
        2 * abs(along) < length + other_length * cos + other_width * sin
        and 2 * abs(across) < width + other_length * sin + other_width * cos
    )
