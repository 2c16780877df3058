"""The frames that vehicles log: what they saw, and where they went next."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.learning.problem import Columns, ModelBatch
from fleetlearn.progress import Progress
from fleetlearn.streams import stream
from fleetlearn.tasks.driving.ground import Ground
from fleetlearn.tasks.driving.hazards import add_hazards
from fleetlearn.tasks.driving.view import Grid, render, to_car_frame
from fleetlearn.world.movement import TELEPORT_MPS
from fleetlearn.world.scene import COMMANDS, FRAME_S, Scene

WAYPOINTS = 5
_HISTORY, _PATH_FRAMES = 2, 40
# A vehicle keeps as many frames as it logged, but some moments twice and some not at all.
_JUNCTION_ODDS, _WAITING_ODDS = 2, 0.5
_TEST_S, _TEST_GAP_S, _TEST_FRAMES = 180, 20, 4096
# Most training frames are seen from a displaced pose with a wrong speed, so that the model learns to recover.
_DISTURBED_SHARE = 0.75
_SIDEWAYS_M, _TURN_RAD, _SPEED_MPS = 1.0, np.radians(20), 5.0
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little").astype(np.float32)


@dataclass(frozen=True)
class FrameStore:
    views: Array
    speeds_mps: Array
    groups: Array
    """The commands."""
    waypoints: Array
    packed: bool = False
    """Whether the model takes a view as it is stored, instead of as planes."""

    @property
    def sample_bytes(self) -> int:
        return int(self.views[0].size) + 4 + 1 + 8 * WAYPOINTS

    def batch(self, ids: Array, seed: int | None = None) -> tuple[tuple[Tensor, ...], Tensor]:
        inputs = model_inputs(self.views[ids], self.speeds_mps[ids], self.groups[ids], self.packed)
        return inputs, torch.from_numpy(self.waypoints[ids])

    def get_columns(self) -> Columns:
        arrays = self.views, self.speeds_mps, self.groups, self.waypoints
        return Columns(tuple(map(torch.from_numpy, arrays)), self._decode_frames)

    def _decode_frames(self, views: Tensor, speeds_mps: Tensor, commands: Tensor, waypoints: Tensor) -> ModelBatch:
        return (views if self.packed else unpack_bits(views).permute(0, 3, 1, 2), speeds_mps, commands), waypoints


def unpack_bits(views: Tensor) -> Tensor:
    """Return each byte's bits as a new last dimension of floats. On a CPU, a lookup table is faster."""
    return (views[..., None] >> torch.arange(8, dtype=torch.uint8, device=views.device) & 1).float()


def model_inputs(views: Array, speeds_mps: Array, commands: Array, packed: bool) -> tuple[Tensor, ...]:
    seen = views if packed else _BITS.take(views, axis=0, mode="clip").transpose(0, 3, 1, 2)
    return torch.from_numpy(seen), torch.from_numpy(speeds_mps), torch.from_numpy(commands)


def blank_store(grid: Grid) -> FrameStore:
    zero = np.zeros(1, np.float32)
    view = np.zeros((1, grid.side, grid.side), np.uint8)
    return FrameStore(view, zero, zero.astype(np.int64), np.zeros((1, WAYPOINTS, 2)))


def seconds_needed(drive_s: int) -> int:
    return drive_s + _TEST_GAP_S + _TEST_S


def log_frames(
    ground: Ground,
    grid: Grid,
    scenes: list[Scene],
    drivers: Array,
    vehicles: int,
    drive_s: int,
    seed: int,
    progress: Progress,
) -> dict[str, Array]:
    """Training frames from the first `drive_s` of each learning vehicle, and undisturbed test frames from later on.

    `drivers` holds each roaming car's x, y, heading, speed and command in each scene. A test frame's
    `owners` entry is -1.
    """
    random = stream(seed, "frames")
    moment, car, logged = _chosen(drivers, vehicles, drive_s, random)
    x, y, heading, speed_mps, command = drivers[moment, car].T
    disturbed = logged & (random.random(len(car)) < _DISTURBED_SHARE)
    sideways, turn, speed_error = random.uniform(-1, 1, (3, len(car))) * disturbed
    sideways *= _SIDEWAYS_M
    poses = np.column_stack(
        [x - sideways * np.sin(heading), y + sideways * np.cos(heading), heading + turn * _TURN_RAD]
    )

    views = np.empty((len(car), grid.side, grid.side), np.uint8)
    moments, starts = np.unique(moment, return_index=True)
    for now, start, stop in zip(moments, starts, np.append(starts, len(car))[1:], strict=True):
        past = range(now, now - _HISTORY - 1, -1)
        own = [drivers[then, car[start:stop], :2] for then in past]
        views[start:stop] = render(ground, grid, poses[start:stop], [scenes[then] for then in past], own)
        progress("drawing frames", stop / len(car))
    later = np.minimum(moment[:, None] + np.arange(_PATH_FRAMES), len(drivers) - 1)
    paths = to_car_frame(drivers[later, car[:, None], :2], poses[:, None])
    waypoints, training = paths[:, 1 : WAYPOINTS + 1].copy(), slice(np.count_nonzero(logged))
    add_hazards(views[training], grid, waypoints[training], paths[training], random)
    return {
        "views": views,
        "speeds_mps": np.maximum(0, speed_mps + speed_error * _SPEED_MPS).astype(np.float32),
        "commands": command.astype(np.int64),
        "waypoints": waypoints.astype(np.float32),
        "owners": np.where(logged, car, -1),
    }


def _chosen(drivers: Array, vehicles: int, drive_s: int, random: np.random.Generator) -> tuple[Array, Array, Array]:
    """Each frame's moment and car, in order of time, and whether it is for training."""
    steps_m = np.linalg.norm(np.diff(drivers[..., :2], axis=0), axis=2)
    unbroken = np.lib.stride_tricks.sliding_window_view(steps_m < TELEPORT_MPS * FRAME_S, _HISTORY + WAYPOINTS, 0)
    moment, car = np.nonzero(unbroken.all(2))
    logged = (moment * FRAME_S < drive_s) & (car < vehicles)
    tests = random.permutation(np.flatnonzero(moment * FRAME_S >= drive_s + _TEST_GAP_S))[:_TEST_FRAMES]
    moment = moment + _HISTORY

    waits = np.linalg.norm(drivers[moment + WAYPOINTS, car, :2] - drivers[moment, car, :2], axis=1) < 0.5
    at_junction = drivers[moment, car, 4] != COMMANDS.index("follow")
    odds = np.where(waits, _WAITING_ODDS, 1) * np.where(at_junction, _JUNCTION_ODDS, 1)
    by_car = np.flatnonzero(logged)[np.argsort(car[logged], kind="stable")]
    drawn = [tests]
    for own in filter(len, np.split(by_car, np.flatnonzero(np.diff(car[by_car])) + 1)):
        marks = (random.random() + np.arange(len(own))) * odds[own].mean()
        drawn.append(own.take(odds[own].cumsum().searchsorted(marks), mode="clip"))
    chosen = np.sort(np.concatenate(drawn))
    return moment[chosen], car[chosen], logged[chosen]
