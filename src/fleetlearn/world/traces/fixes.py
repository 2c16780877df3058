"""Positions as a file gives them, and a count of what has been left out."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError

MAX_FIXES, MAX_NAMES, MAX_NAME_LENGTH = 100_000_000, 2_000_000, 200


@dataclass
class Fixes:
    format: str
    names: list[str]
    vehicle: Array
    time_s: Array
    x: Array
    y: Array
    in_degrees: bool | None = None
    """Whether x is longitude and y latitude; None if the file does not settle it."""
    claims_degrees: bool | None = None
    """What SUMO's header says, which is wrong for a network that has no projection."""
    is_continuous: bool = False
    """Whether these are the corners of exact paths, and not samples."""
    has_only_clocks: bool = False
    """Whether times are those of a day, with no date."""
    is_time_unit_assumed: bool = False
    """Whether times are numbers that were taken as seconds without evidence."""
    is_mesoscopic: bool = False
    """Whether the header or the columns show that SUMO's mesoscopic model wrote the file."""
    duration_s: float | None = None
    """Where the format has its own measure of it."""
    dropped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def take(self, rows: Array) -> None:
        # One column at a time, so that memory never holds two copies of all.
        self.vehicle = self.vehicle[rows]
        self.time_s = self.time_s[rows]
        self.x = self.x[rows]
        self.y = self.y[rows]

    def drop(self, rows: Array, what: str) -> None:
        if count := int(np.count_nonzero(rows)):
            self.dropped[what] += count
            self.take(~rows)

    def sort(self) -> None:
        """By vehicle and time. Rows that share both keep their order."""
        is_by_time = (self.time_s[1:] >= self.time_s[:-1]).all()
        self.take(np.argsort(self.vehicle, kind="stable") if is_by_time else np.lexsort((self.time_s, self.vehicle)))

    def steps(self) -> tuple[Array, Array]:
        """The seconds and distance from each sorted fix to the next. The seconds are NaN at a vehicle's last."""

        def change(column: Array) -> Array:
            return np.subtract(column[1:], column[:-1], out=np.empty(len(column[1:]), np.float32))

        step_s, across = change(self.time_s), change(self.x)
        step_s[self.vehicle[1:] != self.vehicle[:-1]] = np.nan
        return step_s, np.hypot(across, change(self.y), out=across)


def tally(dropped: Mapping[str, int]) -> str:
    """The counts in words. Each kind begins with a plural."""
    return "; ".join(
        f"{count:,} {what if count > 1 else re.sub('(?<=x)es |s( |$)', ' ', what, count=1).strip()}"
        for what, count in dropped.items()
        if count
    )


def check_size(path: Path, fixes: int, names: int) -> None:
    if fixes > MAX_FIXES or names > MAX_NAMES:
        raise InputError(
            f"{path} holds more than {MAX_FIXES:,} positions or {MAX_NAMES:,} vehicles. Give a shorter stretch."
        )
