"""Reading a trace from a table, or from a folder of tables."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress, silent
from fleetlearn.tables.dates import DAY_S
from fleetlearn.tables.layout import PARQUET, Layout
from fleetlearn.tables.numbers import is_missing, read_numbers
from fleetlearn.tables.table import Table, open_table
from fleetlearn.tables.units import DEGREES, METRES, scale_of, unit_in
from fleetlearn.world.traces.calibration import Scale, TimeType, resolve_scale, resolve_two_fields
from fleetlearn.world.traces.columns import (
    is_ngsim_position,
    layout_by_header,
    layout_by_list,
    listed,
    split_listed_name,
    unit_after,
)
from fleetlearn.world.traces.directory import list_trace_files
from fleetlearn.world.traces.fixes import Fixes, check_size
from fleetlearn.world.traces.motion import measure_motion
from fleetlearn.world.traces.object_types import find_non_vehicles
from fleetlearn.world.traces.time_column import MIN_EPOCH_S, TimeColumn

_HOUR_S = 3600
_PAIR = r"^[A-Za-z ]*[(\[]? *([-+]?[\d.]+)[ ,;]+([-+]?[\d.]+) *[)\]]?$"


def read_tabular(path: Path, columns: str | list[str] | None, frame_rate_hz: float | None, progress: Progress) -> Fixes:
    names = None if columns is None else listed(columns)
    groups, passed_over = _by_layout(path, names)
    parts = []
    for layout, files in groups.items():
        with open_table(files, layout, silent if path.is_dir() else progress) as table:
            parts.append(_fixes(table, path, dict(map(split_listed_name, names or ())), frame_rate_hz))
    fixes = parts[0] if len(parts) == 1 else _together(path, parts)
    check_size(path, len(fixes.vehicle), len(fixes.names))
    if passed_over:
        shown = ", ".join(file.name for file in passed_over[:5]) + ", ..." * (len(passed_over) > 5)
        fixes.notes.append(f"{len(passed_over):,} files without such rows are left out: {shown}.")
    return fixes


def _by_layout(path: Path, names: list[str] | None) -> tuple[dict[Layout, list[Path]], list[Path]]:
    """The files that have each layout, and those of a folder that are empty or only describe it."""
    files, passed_over = list_trace_files(path)
    groups: dict[Layout, list[Path]] = defaultdict(list)
    needs_id = len(files) + len(passed_over) == 1
    for file in files:
        groups[layout_by_list(file, names) if names else layout_by_header(file, needs_id)].append(file)
    if not groups:
        raise InputError(f"{path} holds no tables. Give a folder with a file for each vehicle.")
    return groups, passed_over


def _fixes(table: Table, root: Path, listed_units: dict[str, str], frame_rate_hz: float | None) -> Fixes:
    names, vehicle = _vehicles(table, root)
    across, up = _position_columns(table)
    units = {name: _find_position_unit(table, name, listed_units) for name in (across, up)}
    scales = {name: unit or 1 for name, unit in units.items()}
    time_column = TimeColumn(table, listed_units.get("time"), frame_rate_hz)
    numbers = read_numbers(table, scales | ({"time": 1} if time_column.is_numeric else {}), ("lat", "lon"), gaps=True)
    times = time_column.read_times(numbers.pop("time", None))
    kind = "Parquet table" if table.layout.separator == PARQUET else "text table"
    fixes = Fixes(kind, names, vehicle, times.seconds, numbers.pop(across), numbers.pop(up))
    fixes.has_only_clocks, time_type = times.has_only_clocks, times.type
    fixes.notes += filter(None, [times.note])
    del times  # so that `take` frees the unfiltered column
    if units[across]:
        fixes.in_degrees = across == "lon"
    if table.places.keys() >= {"lane", "edge"}:  # SUMO's mesoscopic model has no lanes
        fixes.is_mesoscopic = table.first("lane <> ''") is None and table.first("edge <> ''") is not None
    is_person, is_static = find_non_vehicles(table)
    is_vehicle, is_partial = ~(is_person | is_static), ~np.isfinite(fixes.time_s + fixes.x + fixes.y)
    if "id" in table.places:
        is_partial |= table.values(is_missing("id"))
    fixes.dropped["persons"] = len(np.unique(vehicle[is_person]))
    fixes.dropped["static objects"] = len(np.unique(vehicle[is_static]))
    fixes.dropped["rows without an id, time or position"] = int(np.count_nonzero(is_partial & is_vehicle))
    is_valid = is_vehicle & ~is_partial
    motion = measure_motion(table, fixes, is_valid)
    fixes.take(is_valid)
    if not is_valid.any():
        return fixes
    scale = resolve_scale(root, motion, time_type, has_length_unit=bool(units[across]))
    if time_type is TimeType.TWO_FIELDS and motion.speed_ratio is None and not _passes_midnight(fixes):
        scale = resolve_two_fields(root, motion, fixes.time_s.min() < _HOUR_S or fixes.time_s.max() >= DAY_S)
    _apply_scale(fixes, scale)
    is_mmss = time_column.is_mmss or (time_type is TimeType.TWO_FIELDS and scale.time != 1)
    if is_mmss and _has_backward_step(fixes, _HOUR_S / 2):
        raise InputError(f"{root}: mm:ss times restart at a full hour. Write them as hh:mm:ss.")
    is_unverified = time_type is TimeType.NUMBER and motion.speed_ratio is None
    fixes.is_time_unit_assumed = is_unverified and bool(fixes.time_s.min() < MIN_EPOCH_S)
    return fixes


def _apply_scale(fixes: Fixes, scale: Scale) -> None:
    fixes.time_s *= scale.time
    if scale.length != 1:
        fixes.x, fixes.y, fixes.in_degrees = fixes.x * scale.length, fixes.y * scale.length, False
    fixes.notes += filter(None, [scale.note])


def _passes_midnight(fixes: Fixes) -> bool:
    return bool(fixes.time_s.max() < DAY_S) and _has_backward_step(fixes, DAY_S - _HOUR_S)


def _has_backward_step(fixes: Fixes, min_step_s: float) -> bool:
    """Return True if a vehicle's time decreases by `min_step_s` or more from one of its rows to the next."""
    order = np.argsort(fixes.vehicle, kind="stable")
    return bool(((np.diff(fixes.time_s[order]) <= -min_step_s) & (np.diff(fixes.vehicle[order]) == 0)).any())


def _vehicles(table: Table, root: Path) -> tuple[list[str], Array]:
    if "id" in table.places:
        return table.labels("id")
    paths = [file.relative_to(root) if root.is_dir() else Path(file.name) for file in table.files]
    return [Path(path.as_posix().removesuffix(".gz")).with_suffix("").as_posix() for path in paths], table.values(
        "file"
    )


def _position_columns(table: Table) -> tuple[str, str]:
    """Their names, once a cell that holds both has been split."""
    for pair in ("lat_lon", "lon_lat"):
        if pair in table.places:
            if (row := table.first(f"NOT ({is_missing(pair)} OR regexp_matches({pair}, ?))", _PAIR)) is not None:
                raise table.bad_cell(row, pair, "which is not two numbers. Write it as 41.88 12.48.")
            halves = f"unnest(regexp_extract({pair}, '{_PAIR}', {pair.split('_')}))"
            table.database.execute(f"CREATE OR REPLACE TABLE cells AS SELECT *, {halves} FROM cells")
            table.places |= dict.fromkeys(("lat", "lon"), table.places[pair])
    return ("lon", "lat") if "lon" in table.places else ("x", "y")


def _find_position_unit(table: Table, name: str, listed_units: dict[str, str]) -> float | None:
    """Return the column's unit in metres or degrees, or None if nothing states it."""
    title = table.title(name)
    if name in ("lat", "lon"):
        return 1 if table.places["lat"] == table.places["lon"] else scale_of(table.files[0], title, DEGREES)
    if listed_units.get(name):
        return METRES[listed_units[name]]
    if unit_in(title) not in ("", "-"):
        return scale_of(table.files[0], title, METRES)
    if unit := unit_after(title, name, list(METRES)):
        return METRES[unit]
    return METRES["ft"] if is_ngsim_position(title, table.layout.header) else None


def _together(path: Path, parts: list[Fixes]) -> Fixes:
    if len({(bool(part.in_degrees), part.has_only_clocks) for part in parts}) > 1:
        raise InputError(f"{path}: its files give positions or times in different ways. Write all in one way.")
    numbers: dict[str, int] = {}
    vehicles = [
        np.array([numbers.setdefault(name, len(numbers)) for name in part.names], np.int32)[part.vehicle]
        for part in parts
    ]
    whole = parts[0]
    whole.names, whole.vehicle = list(numbers), np.concatenate(vehicles)
    for column in ("time_s", "x", "y"):
        setattr(whole, column, np.concatenate([getattr(part, column) for part in parts]))
    whole.notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    whole.dropped = sum((part.dropped for part in parts), Counter())
    return whole
