"""A table of the vehicles at one edge server."""

import os
from pathlib import Path

from fleetlearn.allocation.columns import checked
from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.tables import METRES, Column, read_table

_BITS = {"bit": 1, "bits": 1, "bytes": 8} | {
    prefix + unit: scale * bits
    for prefix, scale in (("", 1), ("k", 1e3), ("M", 1e6))
    for unit, bits in (("bit", 1), ("b", 1), ("B", 8))
}
_COLUMNS = {
    "id": Column(["vehicle", "vehicle_id", "name"]),
    "speed_mps": Column(["speed"], {"m/s": 1, "mps": 1, "km/h": 1 / 3.6, "mph": 0.44704}, is_small=True),
    "position_m": Column(["position"], METRES),
    "data_bits": Column(["data"], _BITS | {"KB": 8e3}),
    "cycles_per_bit": Column([], {"cycles/bit": 1}),
    "model_bits": Column(["model"], _BITS | {"KB": 8e3}),
    "link_state": Column([], {"bit/s": 1, "bps": 1, "Mbit/s": 1e6, "Mbps": 1e6}),
    "max_cpu_hz": Column(["max_cpu"], {"Hz": 1, "MHz": 1e6, "GHz": 1e9}),
}


def read_fleet(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The columns of a CSV file, as `allocate` takes them."""
    fleet = read_table(Path(path).expanduser(), _COLUMNS)
    try:
        checked(fleet)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return fleet
