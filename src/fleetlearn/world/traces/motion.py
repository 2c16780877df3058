"""The speeds that a table's positions imply, and their ratio to the speeds that it reports."""

from dataclasses import dataclass

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.tables.table import Table
from fleetlearn.tables.units import name_in, unit_in
from fleetlearn.world.traces import degrees
from fleetlearn.world.traces.columns import SPEED_UNITS
from fleetlearn.world.traces.fixes import Fixes

_SAMPLE_ROWS = 500_000
_MIN_STEP_COUNT = 3
_MAX_QUARTILE_RATIO = 1.25
_METRES_PER_DEGREE = 111_195
_MAX_STEP_DEGREES = 0.05


@dataclass(frozen=True)
class Motion:
    """Steps between consecutive fixes of one vehicle, in the time and length units assumed so far."""

    period: float
    """The median time step, or 0 if there is no step."""
    high_speed: float
    """The 90th percentile of the non-zero speeds that positions imply, or 0."""
    in_degrees: bool
    speed_ratio: float | None
    """Reported speed over implied speed. None without a speed column, or if the two are not proportional."""
    speed_unit_mps: float | None
    """The unit in the speed column's title."""


def measure_motion(table: Table, fixes: Fixes, is_valid: Array) -> Motion:
    """Measure the first rows for which `is_valid` holds. `fixes` has one entry for each row of `table`."""
    rows = np.flatnonzero(is_valid)[:_SAMPLE_ROWS]
    rows = rows[np.lexsort((fixes.time_s[rows], fixes.vehicle[rows]))]
    is_step = (np.diff(fixes.vehicle[rows]) == 0) & (np.diff(fixes.time_s[rows]) > 0)
    start, end = rows[:-1][is_step], rows[1:][is_step]
    if not len(start):
        return Motion(0, 0, bool(fixes.in_degrees), None, None)
    duration = fixes.time_s[end] - fixes.time_s[start]
    distance, in_degrees = _measure_distances(fixes, start, end, duration)
    implied = distance / duration
    high_speed = float(np.quantile(implied[implied > 0], 0.9)) if implied.any() else 0
    ratio, unit_mps = None, None
    if columns := _find_speed_columns(table):
        squares = (f"pow(try_cast(replace({name}, ',', '.') AS DOUBLE), 2)" for name in columns)
        reported = table.values(f"coalesce(sqrt({' + '.join(squares)}), 'nan'::DOUBLE)")
        ratio = _estimate_speed_ratio(implied, reported[start], reported[end])
        unit_mps = _parse_speed_unit(table.title(columns[0]))
    return Motion(float(np.median(duration)), high_speed, in_degrees, ratio, unit_mps)


def _find_speed_columns(table: Table) -> tuple[str, ...]:
    return next((names for names in (("speed",), ("vx", "vy")) if table.places.keys() >= set(names)), ())


def _parse_speed_unit(title: str) -> float | None:
    suffix = name_in(unit_in(title)) or name_in(title)
    units = [unit for unit in SPEED_UNITS if suffix.endswith(unit)]
    return SPEED_UNITS[max(units, key=len)] if units else None


def _measure_distances(fixes: Fixes, start: Array, end: Array, duration: Array) -> tuple[Array, bool]:
    """Return each step's length, and whether it was converted from degrees to metres."""
    x, y = fixes.x[start], fixes.y[start]
    dx, dy = fixes.x[end] - x, fixes.y[end] - y
    distance = np.hypot(dx, dy)
    is_lon_lat, is_lat_lon = degrees.is_on_earth(x, y).mean() > 0.5, degrees.is_on_earth(y, x).mean() > 0.5
    in_degrees, is_moving = fixes.in_degrees, distance > 0
    if in_degrees is None and (is_lon_lat or is_lat_lon) and is_moving.any():
        is_slow = np.median((distance / duration)[is_moving]) < degrees.MAX_DEGREES_PER_S
        in_degrees = bool(is_slow and np.median(distance[is_moving]) < _MAX_STEP_DEGREES)
    if not in_degrees:
        return distance, False
    east, north, latitude = (dx, dy, y) if is_lon_lat else (dy, dx, x)
    return _METRES_PER_DEGREE * np.hypot(east * np.cos(np.radians(latitude)), north), True


def _estimate_speed_ratio(implied: Array, start_speed: Array, end_speed: Array) -> float | None:
    """Use the faster half of the steps. A reported speed may apply to the step before it, after it, or to both."""
    mean_speed = (start_speed + end_speed) / 2
    is_used = (start_speed > 0) & (end_speed > 0) & np.isfinite(mean_speed)
    if np.count_nonzero(is_used) < _MIN_STEP_COUNT:
        return None
    is_used &= mean_speed >= min(np.median(mean_speed[is_used]), np.sort(mean_speed[is_used])[-_MIN_STEP_COUNT])
    estimates = []
    for reported in (mean_speed, end_speed, start_speed):
        ratios = implied[is_used] / reported[is_used]
        low, high = np.quantile(ratios, 0.25, method="lower"), np.quantile(ratios, 0.75, method="higher")
        if 0 < high <= _MAX_QUARTILE_RATIO * low:
            # The mean cancels the rounding of positions, which would bias a median.
            is_inlier = (ratios > low / _MAX_QUARTILE_RATIO) & (ratios < high * _MAX_QUARTILE_RATIO)
            estimates.append((float(high / low), float(1 / ratios[is_inlier].mean())))
    return min(estimates)[1] if estimates else None
