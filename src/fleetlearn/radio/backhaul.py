"""Which roadside units have a wire between them."""

from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError

LAYOUTS = ("none", "ring", "full")


def wiring(setting: str | list[list[int]], units: int) -> Array:
    """A symmetric matrix of whether two units are wired, as `radio.backhaul` names or lists them."""
    wired = np.full((units, units), setting == "full")
    if setting == "ring":
        wired[np.arange(units), np.roll(np.arange(units), 1)] = True
    elif units and setting not in LAYOUTS:
        wired[*_links(setting, units).T] = True
    np.fill_diagonal(wired, False)
    return np.asarray(wired | wired.T)


def _links(setting: str | list[list[int]], units: int) -> Array:
    if isinstance(setting, str):
        from fleetlearn.tables import Column, read_table  # DuckDB is slow to import

        ends = {"from": Column(["source", "a", "unit_a"], {}), "to": Column(["target", "b", "unit_b"], {})}
        setting = np.column_stack(list(read_table(Path(setting), ends).values())).tolist()
    for link in setting:
        if len(set(link)) != 2 or len(link) != 2 or not all(end in range(units) for end in link):
            raise InputError(
                f"radio.backhaul: {' to '.join(f'{end:g}' for end in link)} is not a link. "
                f"Give two different units, numbered from 0 to {units - 1}."
            )
    return np.array(setting, int).reshape(-1, 2)
