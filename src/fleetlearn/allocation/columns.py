"""Checking a user's fleet."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError

COLUMNS = ("speed_mps", "position_m", "data_bits", "cycles_per_bit", "model_bits", "link_state", "max_cpu_hz")
MAX_VEHICLES = 100_000
LEAST, MOST = 1e-9, 1e15
"""Of every value that must be above 0."""
_MAY_BE_ZERO = ("speed_mps", "position_m")


def checked(fleet: Mapping[str, Any]) -> tuple[list[str], dict[str, Array]]:
    """The vehicles' ids, and `COLUMNS` as arrays of one length."""
    if missing := [name for name in COLUMNS if name not in fleet]:
        raise InputError(f"The fleet lacks {', '.join(missing)}. Give a number for each vehicle, or one for all.")
    columns: dict[str, Array] = {}
    for name in COLUMNS:
        try:
            columns[name] = np.ma.filled(np.ma.asarray(fleet[name], float), np.nan)
        except (TypeError, ValueError) as error:
            raise InputError(f"The fleet's {name} must be numbers: {error}.") from error
    shapes = {name: np.shape(fleet[name]) for name in ("id", *COLUMNS) if name in fleet and np.ndim(fleet[name])}
    if len(set(shapes.values())) > 1 or any(len(shape) > 1 for shape in shapes.values()):
        raise InputError(f"The fleet's columns must be flat and equally long, but their shapes are {shapes}.")
    (count,) = next(iter(shapes.values()), (1,))
    if count > MAX_VEHICLES:
        raise InputError(f"The fleet has {count:,} vehicles. Give at most {MAX_VEHICLES:,}.")
    ids = list(map(str, fleet["id"] if "id" in shapes else range(count)))
    if len(set(ids)) < count:
        raise InputError(
            f"The id {Counter(ids).most_common(1)[0][0]} occurs more than once. Give each vehicle its own."
        )
    for name in COLUMNS:
        values = columns[name] = np.broadcast_to(columns[name], count)
        for row in np.flatnonzero(~((values >= LEAST * (name not in _MAY_BE_ZERO)) & (values <= MOST))):
            raise InputError(f"Vehicle {ids[row]}: {name} is {_fault(values[row], name)}.")
    return ids, columns


def _fault(value: float, name: str) -> str:
    if np.isnan(value):
        return "missing. Give it a number, or leave the vehicle out"
    if np.isinf(value):
        return "not finite. Give it a number, or leave the vehicle out"
    if value < 0:
        return f"negative ({value:g}). It must be {'0 or more' if name in _MAY_BE_ZERO else 'above 0'}"
    return f"{value:g}. It must be from {LEAST:g} to {MOST:g}"
