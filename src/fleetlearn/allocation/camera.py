"""How much a moving camera blurs."""

import math
from dataclasses import dataclass

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError


@dataclass(frozen=True)
class Camera:
    """The defaults are those of the paper's Table II."""

    exposure_s: float = 1 / 200
    focal_length_mm: float = 10
    pixel_mm: float = 0.011
    distance_m: float = 5
    angle_deg: float = 0
    """Between the motion and the image plane."""
    start_px: float = 0
    """Where the object is in the image as the exposure begins."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not math.isfinite(value) or (value <= 0 and name not in ("angle_deg", "start_px")):
                raise InputError(f"The camera's {name} is {value:g}. Give a finite number, and a size above 0.")

    def blur_px(self, speed_mps: Array | float) -> Array:
        """Eq. 3."""
        cos, sin = math.cos(math.radians(self.angle_deg)), math.sin(math.radians(self.angle_deg))
        moved_m = np.multiply(speed_mps, self.exposure_s)
        across_px = self.focal_length_mm / self.pixel_mm * cos - self.start_px * sin
        return np.asarray(np.abs(moved_m * across_px / (moved_m * sin + self.distance_m)))
