"""The result of looking into a file."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Findings:
    values: dict[str, Any]
    """What `inspect --json` prints."""
    rows: dict[str, str]
    """The same for a reader, by heading."""
    notes: list[str]
    charts: list[dict[str, Any]]


def length(metres: float) -> str:
    return f"{metres:,.0f} m" if metres < 10_000 else f"{metres / 1000:,.1f} km"


def period(seconds: float) -> str:
    exact = f"{seconds:,.{0 if seconds >= 1000 else 1 if seconds >= 1 else 3}f}"
    exact = f"{exact.rstrip('0').rstrip('.') if '.' in exact else exact} s"
    for unit_s, unit in ((86_400, "days"), (3600, "hours")):
        if seconds >= 2 * unit_s:
            return f"{exact} ({seconds / unit_s:.1f} {unit})"
    return exact
