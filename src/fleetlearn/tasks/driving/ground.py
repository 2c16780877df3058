"""The road surface as a fine bitmap, drawn a tile at a time so that a map of any size fits in memory."""

import math
from functools import lru_cache

import numpy as np
from numba import njit
from PIL import Image, ImageDraw

from fleetlearn.arrays import Array
from fleetlearn.world.roads import Roads

ROAD, CENTRE_LINE = 1, 2
_PIXELS_PER_M = 4
_TILE_M = 512
_MARGIN_M = 40  # farther than a view reaches
_SIDE = (_TILE_M + 2 * _MARGIN_M) * _PIXELS_PER_M
_CENTRE_LINE_M = 1.0
_SEAM_M = 0.3  # or rounding would leave holes between lanes


class Ground:
    def __init__(self, roads: Roads) -> None:
        self._lanes = [(np.array(lane.getShape()), lane.getWidth()) for lane in roads.car_lanes()]
        self._bounds = np.array([(*shape.min(0), *shape.max(0)) for shape, _ in self._lanes])
        self._tile = lru_cache(maxsize=32)(self._draw)

    def under(self, poses: Array, side: int, pixel_m: float, corner_m: tuple[float, float]) -> Array:
        """The `ROAD` and `CENTRE_LINE` bits of a square at each pose, from its corner ahead and to the left."""
        bits = np.empty((len(poses), side, side), np.uint8)
        tiles = (poses[:, :2] // _TILE_M).astype(int)
        for tile in set(map(tuple, tiles.tolist())):
            _look_up(bits, poses, tiles, tile, self._tile(*tile), pixel_m, corner_m)
        return bits

    def _draw(self, column: int, row: int) -> Array:
        origin = np.array([column, row]) * _TILE_M - _MARGIN_M
        far = origin + _TILE_M + 2 * _MARGIN_M
        near = np.flatnonzero(((self._bounds[:, :2] < far + 5) & (self._bounds[:, 2:] > origin - 5)).all(1))
        image = Image.new("L", (_SIDE, _SIDE))
        pen = ImageDraw.Draw(image)
        for bits in (ROAD, ROAD | CENTRE_LINE):
            for shape, width_m in (self._lanes[n] for n in near):
                points = list(map(tuple, ((shape - origin) * _PIXELS_PER_M).tolist()))
                width = round((width_m + _SEAM_M if bits == ROAD else _CENTRE_LINE_M) * _PIXELS_PER_M)
                pen.line(points, bits, width, joint="curve")
        return np.asarray(image)


@njit(cache=True)
def _look_up(
    bits: Array,
    poses: Array,
    tiles: Array,
    tile: tuple[int, int],
    image: Array,
    pixel_m: float,
    corner_m: tuple[float, float],
) -> None:
    """Fill the squares of those poses that are on `tile`."""
    for n in range(len(poses)):
        if (tiles[n, 0], tiles[n, 1]) == tile:
            x = (poses[n, 0] - tile[0] * _TILE_M + _MARGIN_M) * _PIXELS_PER_M
            y = (poses[n, 1] - tile[1] * _TILE_M + _MARGIN_M) * _PIXELS_PER_M
            cos, sin = math.cos(poses[n, 2]) * _PIXELS_PER_M, math.sin(poses[n, 2]) * _PIXELS_PER_M
            for row in range(bits.shape[1]):
                ahead = corner_m[0] - row * pixel_m
                for column in range(bits.shape[2]):
                    left = corner_m[1] - column * pixel_m
                    bits[n, row, column] = image[
                        np.uint32(y + ahead * sin + left * cos), np.uint32(x + ahead * cos - left * sin)
                    ]
