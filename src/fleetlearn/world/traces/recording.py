"""A trace of any format, cleaned and cached."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.cache import cached
from fleetlearn.content import opening_text
from fleetlearn.errors import InputError
from fleetlearn.files import digest
from fleetlearn.progress import Progress, silent
from fleetlearn.world.movement import TELEPORT_MPS
from fleetlearn.world.traces.cleaning import clean, legs
from fleetlearn.world.traces.directory import list_trace_files
from fleetlearn.world.traces.fcd import read_fcd
from fleetlearn.world.traces.fixes import MAX_NAME_LENGTH, Fixes, tally
from fleetlearn.world.traces.ns2 import MOVEMENT, read_ns2
from fleetlearn.world.xml import root_name

_CRAWL_MPS = 0.05


@dataclass(frozen=True)
class Facts:
    format: str
    projection: str
    """The PROJ definition that made metres of the file's degrees. Empty if it has metres."""
    vehicles: int
    duration_s: float
    """From the first fix to the last; in ns-2, from the first order to the last."""
    length_s: float
    """From time 0 to the end of the last leg, which is what a run can use."""
    period_s: float
    """The usual time between fixes, or 0 where paths are exact."""
    median_speed_mps: float
    moving_speed_mps: float
    gaps: int
    teleports: int
    dropped: dict[str, int]
    notes: list[str]

    def notices(self) -> list[str]:
        return [f"Left out: {tally(self.dropped)}."] * bool(self.dropped) + self.notes


@dataclass(frozen=True)
class Recording:
    """Fixes in metres, sorted by vehicle and time. Time 0 is when the first leg begins."""

    path: Path
    facts: Facts
    names: Array
    vehicle: Array
    time_s: Array
    x: Array
    y: Array
    is_leg: Array
    """Whether the vehicle drove from each fix to the next. Otherwise it is absent after it."""


def open_trace(
    path: Path,
    columns: str | list[str] | None = None,
    progress: Progress = silent,
    frame_rate_hz: float | None = None,
) -> Recording:
    key = [digest(path), path.name, columns, frame_rate_hz]
    arrays = cached("recording", key, lambda: _record(path, _read(path, columns, frame_rate_hz, progress), progress))
    return Recording(path, Facts(**json.loads(arrays.pop("facts").item())), **arrays)


def _read(path: Path, columns: str | list[str] | None, frame_rate_hz: float | None, progress: Progress) -> Fixes:
    files, _ = list_trace_files(path)
    text = opening_text(files[0]) if files else ""
    is_xml, is_ns2 = text.startswith("<"), MOVEMENT.search(text) or "$god_" in text
    is_gpx = is_xml and root_name(files[0]).rpartition(":")[2] == "gpx"
    if not is_gpx and (path.is_dir() or not (is_xml or is_ns2)):
        from fleetlearn.world.traces.tabular import read_tabular  # DuckDB is slow to import

        return read_tabular(path, columns, frame_rate_hz, progress)
    if frame_rate_hz:
        raise InputError(f"{path} holds times, not frame numbers. Remove --frame-rate-hz (world.frame_rate_hz).")
    if is_gpx:
        from fleetlearn.world.traces.gpx import read_gpx

        return read_gpx(path, files, progress)
    return read_fcd(path, progress) if is_xml else read_ns2(path, progress)


def _record(path: Path, fixes: Fixes, progress: Progress) -> dict[str, Array]:
    if max(map(len, fixes.names)) > MAX_NAME_LENGTH:
        raise InputError(f"{path} has an id of over {MAX_NAME_LENGTH} characters. Shorten it.")
    before = _count(fixes)
    projection = clean(path, fixes)
    fixes.dropped["vehicles with only such fixes"] = before - _count(fixes)
    step_s, step_m = fixes.steps()
    is_gap, is_teleport = legs(fixes, step_s, step_m)
    is_leg = (step_s > 0) & ~is_gap & ~is_teleport
    if np.count_nonzero(step_m > TELEPORT_MPS * step_s) > max(3, np.count_nonzero((step_m > 0) & (step_s > 0)) / 2):
        raise InputError(
            f"{path}: most steps from one fix to the next are too fast for a vehicle. Check the column of ids, and "
            "that time is in seconds or is written as a date, not as a spreadsheet's count of days."
        )
    if not is_leg.any():
        raise InputError(
            f"{path}: no vehicle has two fixes in a row, so none is present for a whole second. Give a longer "
            "stretch, or name the column that tells vehicles apart with --columns (world.columns)."
        )
    step_s = step_s[is_leg]
    step_m = step_m[is_leg]
    speed_mps = np.divide(step_m, step_s, out=step_m)
    if 0 < speed_mps.max() < _CRAWL_MPS and fixes.is_time_unit_assumed:
        raise InputError(
            f"{path}: with times in seconds, no vehicle is faster than {speed_mps.max():.2g} m/s. "
            "Name the time column time_ms, time_us, time_ns, frame or time_s with --columns (world.columns)."
        )
    fixes.time_s -= fixes.time_s[:-1].min(where=is_leg, initial=np.inf)
    facts = Facts(
        fixes.format,
        projection,
        _count(fixes),
        round(float(np.ptp(fixes.time_s)) if fixes.duration_s is None else fixes.duration_s, 6),
        round(float(fixes.time_s[1:].max(where=is_leg, initial=0)), 6),
        0 if fixes.is_continuous else _median(step_s),
        _median(speed_mps),
        _median(speed_mps[speed_mps > _CRAWL_MPS]),
        int(is_gap.sum()),
        int(is_teleport.sum()),
        dict(+fixes.dropped),
        fixes.notes,
    )
    progress(f"reading {path.name}", 1)
    return {
        "facts": np.array(json.dumps(asdict(facts))),
        "names": np.array(fixes.names),
        "is_leg": np.append(is_leg, False),
        **{name: getattr(fixes, name) for name in ("vehicle", "time_s", "x", "y")},
    }


def _count(fixes: Fixes) -> int:
    is_there = np.zeros(len(fixes.names), bool)
    is_there[fixes.vehicle] = True
    return int(is_there.sum())


def _median(values: Array) -> float:
    return round(float(np.median(values, overwrite_input=True)), 4) if len(values) else 0.0
