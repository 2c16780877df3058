"""Clock times that omit their colons, such as 130558, or a field, such as 00:01."""

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.tables.numbers import is_missing
from fleetlearn.tables.table import Table

CLOCK_FORMATS = ("hhmmss", "hhmm", "mmss")
_HHMMSS = r"\d{1,6}([.,]\d+)?"
_HINT = "Name the column time_hhmmss, time_hhmm, time_mmss or time_s with --columns (world.columns)."
# An irregularly sampled step is longer than the median if it is chosen by containing a given instant.
_MAX_CLOCK_STEP_RATIO, _MAX_SECONDS_STEP_RATIO = 2.5, 1.1


def match_all_times(table: Table, pattern: str) -> bool:
    """Return True if every time that is not missing matches `pattern`."""
    return table.first(f"NOT ({is_missing('time')} OR regexp_full_match(time, ?))", pattern) is None


def expand_clocks(table: Table, clock_format: str) -> None:
    """Rewrite the time column from `clock_format` to hours:minutes:seconds."""
    digits, is_present = "replace(time, ':', '')", f"NOT {is_missing('time')}"
    value = f"try_cast(replace({digits}, ',', '.') AS DECIMAL(18, 6))" + " * 100" * (clock_format == "hhmm")
    is_valid = f"{value} >= 0 AND {value} % 100 < 61 AND {value} % 10000 < 6000"
    seconds = f"floor({value} / 10000) * 3600 + floor({value} % 10000 / 100) * 60 + {value} % 100"
    if clock_format == "mmss":
        is_valid, seconds = f"{value} >= 0 AND {value} % 100 < 60", f"floor({value} / 100) * 60 + {value} % 100"
    if (row := table.first(f"{is_present} AND NOT coalesce({is_valid}, false)")) is not None:
        raise table.bad_cell(row, "time", f"which does not have the format {clock_format}. {_HINT}")
    table.database.execute(
        f"""UPDATE cells SET time = printf('%d:%02d:%09.6f', floor(({seconds}) / 3600)::BIGINT,
            floor(({seconds}) % 3600 / 60)::BIGINT, (({seconds}) % 60)::DOUBLE) WHERE {is_present}"""
    )


def is_hhmmss(table: Table, times: Array) -> bool:
    """Return True if the numeric `times` are hhmmss and False if they are a count. Raise if both fit."""
    if not ((times % 100 < 60) & (times % 10_000 < 6000) & (times < 240_000) | np.isnan(times)).all():
        return False
    times = np.unique(times[np.isfinite(times)])
    crosses_minute = np.diff(times // 100) > 0
    if not crosses_minute.any() or not match_all_times(table, _HHMMSS):
        return False
    if match_all_times(table, r"\d{6}([.,]\d+)?") and times[0] < 100_000:  # zero-padded
        return True
    has_hours = times[-1] >= 10_000
    # Without two samples in one minute, only the steps across a full hour can distinguish the formats.
    is_boundary = np.diff(times // 10_000) > 0 if crosses_minute.all() else crosses_minute
    if is_boundary.any() and not is_boundary.all():
        if _has_regular_steps(times, is_boundary, _MAX_SECONDS_STEP_RATIO):
            return False
        clock_s = times // 10_000 * 3600 + times % 10_000 // 100 * 60 + times % 100
        if _has_regular_steps(clock_s, is_boundary, _MAX_CLOCK_STEP_RATIO):
            if has_hours:
                return True
            raise table.bad_cell(0, "time", f"and the times skip 60 to 99, as hhmm or mmss does. {_HINT}")
    if has_hours and times[0] >= 10_000:
        raise table.bad_cell(0, "time", f"which could be seconds or hhmmss. {_HINT}")
    return False


def _has_regular_steps(times: Array, is_boundary: Array, max_ratio: float) -> bool:
    """Return True if the median step across a boundary is within `max_ratio` of the median of the other steps."""
    steps = np.diff(times)
    return bool(1 / max_ratio <= np.median(steps[is_boundary]) / np.median(steps[~is_boundary]) <= max_ratio)
