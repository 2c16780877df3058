"""A table of places, in the metres of the world's map or trace."""

from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.tables import METRES, Column, read_table
from fleetlearn.tables.units import DEGREES
from fleetlearn.world.maps import open_map
from fleetlearn.world.traces.cleaning import FAR_M
from fleetlearn.world.traces.columns import NAMES
from fleetlearn.world.traces.degrees import is_on_earth, projected
from fleetlearn.world.traces.recording import Recording

_IN_METRES = {axis: Column([f"{axis}_m", f"pos_{axis}", f"position_{axis}"], METRES) for axis in "xy"}
_IN_DEGREES = {angle: Column(NAMES[angle], DEGREES, is_small=True) for angle in ("lat", "lon")}


def read_positions(path: Path, world: Recording | str) -> Array:
    """Rows of x and y, on a trace or a map. Of a table with both metres and degrees, the world's kind is read."""
    if isinstance(world, Recording) and world.facts.projection:
        table = read_table(path, _IN_DEGREES, _IN_METRES)
        if "x" in table:
            raise InputError(f"{path} has x and y, but {world.path} is in degrees. Give the columns lat and lon.")
        bounds = np.array([[world.x.min(), world.y.min()], [world.x.max(), world.y.max()]])
        return _placed(path, table, world.facts.projection, np.zeros(2), bounds)
    table = read_table(path, _IN_METRES, _IN_DEGREES)
    if "x" in table:
        return np.column_stack([table["x"], table["y"]])
    name, location = (world.path, {}) if isinstance(world, Recording) else (world, open_map(world).georeference())
    if not location:
        raise InputError(
            f"{path} has lat and lon, but {name} is in metres and has no projection. "
            "Give the columns x and y, in those metres."
        )
    try:
        offset, bounds = (np.array(location[key].split(","), float) for key in ("netOffset", "convBoundary"))
        return _placed(path, table, location["projParameter"], offset[:2], bounds.reshape(2, -1)[:, :2])
    except (KeyError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} has a damaged <location> ({error}). Give {path} the columns x and y.") from error


def _placed(path: Path, table: dict[str, Array], projection: str, offset: Array, bounds: Array) -> Array:
    lon, lat = table["lon"], table["lat"]
    xy = np.column_stack(projected(projection, lon, lat)) + offset
    is_near = is_on_earth(lon, lat) & ((xy > bounds[0] - FAR_M) & (xy < bounds[1] + FAR_M)).all(1)
    if not is_near.all():
        row = is_near.argmin()
        raise InputError(
            f"{path}: lat {lat[row]:g}, lon {lon[row]:g} is over {FAR_M // 1000} km from the roads. "
            "Correct it, or swap the two columns."
        )
    return np.asarray(xy)
