"""Where a device is, in metres around the fleet's origin: at a fixed point, on a trace, or where gpsd says."""

import asyncio
import json
import logging
import math
from collections import deque
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError, suggestion
from fleetlearn.live.settings import PositionSettings
from fleetlearn.live.sockets import address
from fleetlearn.radio.beacon import PLAN_OFFSETS_S
from fleetlearn.world.movement import Movement, find_stays
from fleetlearn.world.trace import each_second, presence
from fleetlearn.world.traces.degrees import projection_around
from fleetlearn.world.traces.recording import open_trace

_WATCH = b'?WATCH={"enable":true,"json":true};\n'
_FIX_HOLDS_S, _SPEED_WINDOW_S, _RETRY_S, _SILENCE_S = 10, 5, 2, 30
_BASELINE_S = 1.5  # further back than the several reports of one measurement
_NOWHERE = np.full((len(PLAN_OFFSETS_S), 2), np.nan)

log = logging.getLogger(__name__)


class Position:
    """One that stands still."""

    def __init__(self, xy_m: Array = _NOWHERE[0]) -> None:
        self._xy_m = xy_m

    async def follow(self) -> None:
        """Keep it up to date."""

    def plan(self, second: int) -> Array:
        """As in a `Beacon`, and NaN while the position is unknown."""
        return np.tile(self._xy_m, (len(PLAN_OFFSETS_S), 1))

    def speed_mps(self, time_s: float) -> float:
        return 0.0


class Replayed(Position):
    def __init__(self, movement: Movement, node: int, repeats_s: float = math.inf) -> None:
        """It repeats by the clock, so nodes that replay one trace keep step wherever they start."""
        self._movement, self._node, self._repeats_s = movement, node, repeats_s

    def plan(self, second: int) -> Array:
        second = int(second % self._repeats_s)
        is_present = self._node in self._movement.present(second)[0]
        return self._movement.plan(self._node, second, PLAN_OFFSETS_S) if is_present else _NOWHERE.copy()

    def speed_mps(self, time_s: float) -> float:
        return self._movement.speed_mps(self._node, time_s % self._repeats_s)


class Gpsd(Position):
    def __init__(self, where: str, projection: str) -> None:
        from pyproj import Proj  # slow to import

        self._where, self._project = where, Proj(projection)
        self._fixes: deque[tuple[float, Array, Array]] = deque(maxlen=200)
        """Times of arrival, positions and velocities."""

    async def follow(self) -> None:
        has_warned = False
        while True:
            with suppress(OSError, ValueError):
                reader, writer = await asyncio.wait_for(asyncio.open_connection(*address(self._where)), _SILENCE_S)
                with closing(writer):
                    writer.write(_WATCH)
                    while line := await asyncio.wait_for(reader.readline(), _SILENCE_S):
                        if self.hear(line, asyncio.get_running_loop().time()):
                            has_warned = False
            if not has_warned:
                log.warning("position.gpsd: no fix comes from %s. It will be tried again.", self._where)
            has_warned = True
            await asyncio.sleep(_RETRY_S)

    def hear(self, line: bytes, time_s: float) -> bool:
        """Whether the line was a fix: a TPV report of mode 2 or 3."""
        with suppress(ValueError, TypeError, KeyError):
            report = json.loads(line)
            if report["class"] == "TPV" and report["mode"] >= 2:
                xy_m = np.array(self._project(float(report["lon"]), float(report["lat"])))
                if (abs(xy_m) < 1e8).all() and 0 <= report.get("speed", 0) < 1000:
                    self._fixes.append((time_s, xy_m, self._velocity(report, time_s, xy_m)))
                    return True
        return False

    def _velocity(self, report: dict[str, float], time_s: float, xy_m: Array) -> Array:
        """Any report may lack its speed, or its track in degrees from north. Earlier fixes then supply it."""
        earlier = [fix for fix in self._fixes if _BASELINE_S <= time_s - fix[0] <= _FIX_HOLDS_S]
        east, north = (xy_m - earlier[-1][1]) / (time_s - earlier[-1][0]) if earlier else (0, 0)
        if "track" not in report and not (east or north):
            return np.zeros(2)
        track = math.radians(report["track"]) if "track" in report else math.atan2(east, north)
        speed_mps = report.get("speed", math.hypot(east, north))
        return np.array([speed_mps * math.sin(track), speed_mps * math.cos(track)])

    def plan(self, second: int) -> Array:
        if not self._fixes or second > self._fixes[-1][0] + _FIX_HOLDS_S:
            return _NOWHERE.copy()
        time_s, xy_m, velocity = self._fixes[-1]
        return np.asarray(xy_m + (second - time_s + PLAN_OFFSETS_S)[:, None] * velocity)

    def speed_mps(self, time_s: float) -> float:
        speeds = [math.hypot(*velocity) for then_s, _, velocity in self._fixes if then_s >= time_s - _SPEED_WINDOW_S]
        return sum(speeds) / len(speeds) if speeds else 0.0


def projection_of(settings: PositionSettings) -> str:
    return projection_around(np.array(settings.origin[1:]), np.array(settings.origin[:1])) if settings.origin else ""


def position_of(settings: PositionSettings) -> Position:
    from pyproj import Proj  # slow to import

    projection = projection_of(settings)
    if settings.gpsd:
        return Gpsd(settings.gpsd, projection)
    if settings.lat_lon:
        return Position(np.array(Proj(projection)(settings.lat_lon[1], settings.lat_lon[0])))
    if not settings.trace:
        return Position(np.array(settings.xy_m or [0.0, 0.0]))
    recording = open_trace(Path(settings.trace), settings.columns, frame_rate_hz=settings.frame_rate_hz)
    names, seconds = recording.names.tolist(), math.ceil(recording.facts.length_s)
    name = settings.vehicle or (names[0] if len(names) == 1 else "")
    if name not in names:
        remedy = suggestion(name, names[:20])
        raise InputError(f"position.vehicle must name one of the vehicles of {settings.trace}. {remedy}")
    spans = presence(recording, 0, seconds)
    vehicle, second, xy_m = each_second(recording, spans[spans[:, 0] == names.index(name)], 0)
    if projection and recording.facts.projection:
        lon, lat = Proj(recording.facts.projection)(xy_m[:, 0], xy_m[:, 1], inverse=True)
        xy_m = np.column_stack(Proj(projection)(lon, lat))
    stays, in_a_stay = find_stays(np.zeros_like(vehicle), second, xy_m)
    return Replayed(Movement([name], stays, xy_m[in_a_stay], seconds), 0, seconds)
