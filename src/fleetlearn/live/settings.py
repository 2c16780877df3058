"""A node's config file."""

import math
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from fleetlearn.errors import InputError
from fleetlearn.learning.settings import TrainingSettings
from fleetlearn.live.sockets import address
from fleetlearn.radio.settings import RadioSettings
from fleetlearn.runtime.equipment import CameraSettings, HardwareSettings
from fleetlearn.settings import Settings

PORT = 7420
NONE = "none"
MAX_SAMPLE_VALUES = 10_000_000


def _is_address(text: str) -> str:
    address(text)
    return text


def _is_on_earth(place: list[float]) -> list[float]:
    if len(place) != 2 or abs(place[0]) > 90 or abs(place[1]) > 180:
        raise ValueError("Give [latitude, longitude] in decimal degrees")
    return place


def _is_shape(shape: list[int]) -> list[int]:
    if not 1 <= len(shape) <= 3 or min(shape) < 1 or math.prod(shape) > MAX_SAMPLE_VALUES:
        raise ValueError(f"Give [features] or [height, width, channels], of at most {MAX_SAMPLE_VALUES:,} values")
    return shape


_Address = Annotated[str, AfterValidator(_is_address)]
_AddressOrNone = Annotated[str, AfterValidator(lambda text: text if text == NONE else _is_address(text))]
_Degrees = Annotated[list[float], AfterValidator(_is_on_earth)]
_Metres = Annotated[list[Annotated[float, Field(ge=-1e8, le=1e8)]], Field(min_length=2, max_length=2)]


class NetworkSettings(Settings):
    interface: str | None = Field(None, description="The interface on which to find neighbours, and to listen for them")
    listen: _AddressOrNone | None = Field(
        None,
        description=f'"host:port" to take connections on, or "none" to only make them. Unset, it is port {PORT} of '
        "the interface, or of loopback without one",
    )
    peers: Annotated[list[_Address], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)] = Field(
        [], max_length=1024, description='Each "host:port" to keep connecting to'
    )
    beacon_port: int = Field(PORT, ge=1, le=65_535, description="UDP port of the open beacons; the same on all nodes")
    metrics: _AddressOrNone = Field("127.0.0.1:9420", description='Where /metrics and /health are served, or "none"')
    patience_s: float = Field(10, ge=2, le=3600, description="Silence or standstill after which a peer is dropped")
    max_message_mb: float | None = Field(
        None, gt=0, le=100_000, description="The largest message that is read. Unset, it is 64 more than two models"
    )


class PositionSettings(Settings):
    gpsd: _Address | None = Field(None, description='Where gpsd is, usually "127.0.0.1:2947"')
    lat_lon: _Degrees | None = Field(None, description="A fixed point, in degrees")
    xy_m: _Metres | None = Field(None, description="A fixed point, in metres. With no position at all, it is [0, 0]")
    trace: str | None = Field(None, description="A trace to replay, over and over")
    vehicle: str | None = Field(None, description="Whose part of the trace")
    columns: str | list[str] | None = Field(None, description="As a scenario's world.columns")
    frame_rate_hz: float | None = Field(None, ge=1e-3, le=1e5, description="As a scenario's world.frame_rate_hz")
    origin: _Degrees | None = Field(
        None, description="[latitude, longitude] of a place within about 100 km; the same on all nodes"
    )

    def check(self) -> None:
        given = [key for key in ("gpsd", "lat_lon", "xy_m", "trace") if getattr(self, key)]
        if len(given) > 1:
            raise InputError(f"position.{given[0]} and position.{given[1]} are both set. Keep one.")
        if (self.gpsd or self.lat_lon) and not self.origin:
            raise InputError(f"position.{given[0]} needs position.origin. Give all nodes one [latitude, longitude].")


class DeviceTaskSettings(Settings):
    data: str = Field("data", description="A folder that is watched for .npz files and for images in class folders")
    shape: Annotated[list[int], AfterValidator(_is_shape)] = Field(
        [1], description="Of one sample: [features] or [height, width, channels]"
    )
    pixels: bool = Field(False, description="Whether samples are kept as 8-bit pixels")
    classes: list[str] = Field(["0", "1"], min_length=2, max_length=10_000, description="Their names, in order")
    model: str | None = Field(None, description='"mlp", "cnn" or "file.py:build", as in a scenario')
    weights: str | None = Field(None, description="A .safetensors file of the weights to start from")
    private: list[str] = Field([], description="Patterns of tensors that are never sent")
    storage: int | None = Field(
        None,
        ge=16,
        le=10_000_000,
        description="The most samples to train on; the oldest make way. Unset, it is 100,000 or what fits in 250 MB",
    )


class PublishSettings(Settings):
    every_s: float = Field(
        60, ge=0.1, le=86_400, description="Time between checks of the model, and saves of the state"
    )
    tolerance: float = Field(0, ge=0, description="Share by which its loss may exceed the published model's")
    min_accuracy: float = Field(0, ge=0, le=1, description="Accuracy below which no model is published")


class NodeConfig(Settings):
    method: str = Field("gossip", description='A name from `fleetlearn methods`, or "file.py:ClassName"')
    share_samples: bool = Field(False, description="Whether raw samples may leave this node")
    seed: int = Field(0, ge=0, lt=2**63, description="The same on all nodes")
    folder: str = Field("state", description="Where the node keeps its state and records, and publishes its model")
    threads: int = Field(1, ge=1, le=256, description="Cores for training")
    network: NetworkSettings = NetworkSettings()
    position: PositionSettings = PositionSettings()
    task: DeviceTaskSettings = DeviceTaskSettings()
    publish: PublishSettings = PublishSettings()
    training: TrainingSettings = TrainingSettings()
    radio: RadioSettings = RadioSettings()
    hardware: HardwareSettings = HardwareSettings()
    camera: CameraSettings = CameraSettings()
    methods: dict[str, dict[str, Any]] = Field(default_factory=dict)
