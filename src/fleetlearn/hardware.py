"""What a node computes, transmits and sees with."""

from dataclasses import dataclass

from fleetlearn.allocation.camera import Camera


@dataclass(frozen=True)
class Hardware:
    max_cpu_hz: float
    """No higher than gives the scenario's `training.steps_per_second`."""
    cycles_per_step: float
    link_state: float
    """Its bits a second at a transmit power of 1 W. The rate goes with the power's square root."""
    camera: Camera
