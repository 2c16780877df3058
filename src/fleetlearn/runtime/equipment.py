"""The `[hardware]` and `[camera]` tables of a scenario: what each vehicle computes, transmits and sees with."""

from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from fleetlearn.allocation.camera import Camera
from fleetlearn.hardware import Hardware
from fleetlearn.settings import Settings


def _rising(ends: list[float]) -> list[float]:
    if len(ends) != 2 or not 1e-6 <= ends[0] <= ends[1] <= 1e12:
        raise ValueError("Give one number above 0, or two as [least, most]")
    return ends


Range = Annotated[
    list[float],
    BeforeValidator(lambda value: [value, value] if isinstance(value, int | float) else value),
    AfterValidator(_rising),
]


class HardwareSettings(Settings):
    max_cpu_ghz: Range = Field([1, 2.5], description="The range from which each vehicle's top frequency is drawn")
    cycles_per_bit: Range = Field([900, 1600], description="Likewise, its cycles to train on one bit of a sample")
    link_state: Range = Field([3e6, 5e6], description="Likewise, its bits a second at a transmit power of 1 W")

    def draw(self, random: np.random.Generator, step_bits: float, steps_per_second: float, camera: Camera) -> Hardware:
        """That of one vehicle, which trains on so many bits in a step."""
        ghz, cycles, link = (
            random.uniform(low, high) for low, high in (self.max_cpu_ghz, self.cycles_per_bit, self.link_state)
        )
        return Hardware(min(1e9 * ghz, step_bits * cycles * steps_per_second), step_bits * cycles, link, camera)


class CameraSettings(Settings):
    exposure_s: float = Field(Camera.exposure_s, gt=0, le=10, description="Time for which the shutter is open")
    focal_length_mm: float = Field(Camera.focal_length_mm, gt=0, le=1e4, description="Of the lens")
    pixel_mm: float = Field(Camera.pixel_mm, ge=1e-6, le=10, description="Width of one of the sensor's pixels")
    distance_m: float = Field(Camera.distance_m, ge=0.01, le=1e5, description="From the camera to what it sees")
    angle_deg: float = Field(Camera.angle_deg, ge=0, le=90, description="Between the motion and the image plane")
    start_px: float = Field(Camera.start_px, ge=-1e6, le=1e6, description="Where the object is in the image at first")
    image_scale: float = Field(
        0,
        ge=0,
        le=100,
        description="classify: pixels of a training image for each of the sensor's. Images are blurred by so much "
        "of the camera's blur at their vehicle's speed; at 0, not at all",
    )

    def camera(self) -> Camera:
        return Camera(**self.model_dump(exclude={"image_scale"}))
