"""Reading a trace table's time column: clock times, numbers with or without a unit, or frame numbers."""

from typing import NamedTuple

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.tables.clock_formats import CLOCK_FORMATS, expand_clocks, is_hhmmss, match_all_times
from fleetlearn.tables.dates import DAY_S
from fleetlearn.tables.table import Table, quoted
from fleetlearn.tables.times import SECONDS, has_clocks, read_clocks, since_1970_s
from fleetlearn.tables.units import name_in, scale_of, unit_in
from fleetlearn.world.traces.calibration import TimeType
from fleetlearn.world.traces.columns import NAMES, unit_after

MIN_EPOCH_S = 1e8
_FRAME_UNITS = ("frame", "frames", "step", "steps", "tick", "ticks")


class Times(NamedTuple):
    seconds: Array
    """NaN where missing. Frame numbers of unknown rate are left unscaled."""
    type: TimeType
    has_only_clocks: bool = False
    note: str = ""


class TimeColumn:
    def __init__(self, table: Table, listed_unit: str | None, frame_rate_hz: float | None) -> None:
        """`listed_unit` is the suffix of the name in `world.columns`, or "frame". It is None without such a list."""
        if frame_rate_hz and "frame" in table.places:
            table.database.execute("UPDATE cells SET time = frame")
            table.places["time"] = table.places["frame"]
        self._table, self._frame_rate_hz, self._is_listed = table, frame_rate_hz, listed_unit is not None
        self._unit = listed_unit or _parse_unit(table.title("time"))
        if self._unit in CLOCK_FORMATS:
            expand_clocks(table, self._unit)
        self.is_numeric = not has_clocks(table)

    def read_times(self, numbers: Array | None) -> Times:
        """`numbers` holds the column's unscaled values if `is_numeric`."""
        table, title = self._table, self._table.title("time")
        is_frame_unit = self._unit in _FRAME_UNITS
        if self._frame_rate_hz:
            if numbers is None or (self._unit and not is_frame_unit):
                raise InputError(
                    f"{table.files[0]}: {quoted(title)} holds times, not frame numbers. "
                    "Remove --frame-rate-hz (world.frame_rate_hz), or name a column frame with --columns."
                )
            return Times(numbers / self._frame_rate_hz, TimeType.FRAME_RATE)
        if numbers is None:
            is_ambiguous = not self._unit and "date" not in table.places and match_all_times(table, r"\d+:\d\d")
            return self._read_clocks(TimeType.TWO_FIELDS if is_ambiguous else TimeType.STATED)
        if is_frame_unit:
            return Times(numbers, TimeType.FRAME)
        if self._unit:
            numbers = numbers * (SECONDS.get(self._unit) or scale_of(table.files[0], title, SECONDS))
        elif name_in(title) in NAMES["frame"] and _is_counter(numbers):
            return Times(numbers, TimeType.STEP if self._is_listed and "step" in name_in(title) else TimeType.FRAME)
        elif is_hhmmss(table, numbers):
            expand_clocks(table, "hhmmss")
            return self._read_clocks(TimeType.STATED)._replace(note="Times are read as hhmmss.")
        seconds = since_1970_s(numbers)
        if "date" in table.places and np.nanmax(seconds, initial=0) < 3 * DAY_S:
            days, day = table.labels("date")
            if len(days) > 1:
                raise table.bad_cell(int(day.argmax()), "time", "which comes with a date. Write it as 13:05:00.")
        return Times(seconds, TimeType.STATED if self._unit else TimeType.NUMBER)

    @property
    def is_mmss(self) -> bool:
        return self._unit == "mmss"

    def _read_clocks(self, time_type: TimeType) -> Times:
        seconds, has_dates = read_clocks(self._table)
        return Times(seconds, time_type, has_only_clocks=not has_dates)


def _parse_unit(title: str) -> str:
    unit = unit_in(title)
    if name_in(unit) in (*CLOCK_FORMATS, *_FRAME_UNITS):
        return name_in(unit)
    if unit.upper() in ("-", "UTC", "GMT"):
        return ""
    return unit or unit_after(title, "time", [*SECONDS, *CLOCK_FORMATS])


def _is_counter(numbers: Array) -> bool:
    return not ((numbers % 1 > 0) | (numbers > MIN_EPOCH_S)).any()
