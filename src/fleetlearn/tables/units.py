"""What a column's title says: its name, and perhaps its unit."""

import re
from collections.abc import Mapping
from pathlib import Path

from fleetlearn.errors import InputError

METRES = {"m": 1, "metres": 1, "meters": 1, "km": 1000, "cm": 0.01, "ft": 0.3048, "feet": 0.3048}
SHARES = {"%": 0.01, "percent": 0.01, "0-1": 1, "share": 1, "fraction": 1, "ratio": 1}
DEGREES = dict.fromkeys(("deg", "degrees", "°", "°N", "°E", "WGS84"), 1)
_BRACKETS = re.compile(r"[(\[]([^(\[]*)[)\]]")


def name_in(title: str) -> str:
    """Without its unit, letter case or spacing."""
    return re.sub(r"[\W_]", "", _BRACKETS.sub("", title.lower()))


def unit_in(title: str) -> str:
    return match[1].strip() if (match := _BRACKETS.search(title)) else "%" * ("%" in title)


def scale_of(path: Path, title: str, units: Mapping[str, float]) -> float:
    """The worth of the unit that the title gives in brackets, or 1."""
    unit = unit_in(title)
    # Letter case tells kb from kB, and is otherwise ignored.
    alike = {worth for known, worth in units.items() if known.lower() == unit.lower()}
    if unit in ("", "-") or unit in units or len(alike) == 1:
        return units.get(unit, min(alike, default=1))
    raise InputError(
        f"{path}: the unit of {repr(title)[1:-1]} is not known. Leave it out, or use one of: {', '.join(units)}."
    )
