"""Telling degrees from metres, and turning them into metres."""

from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.world.traces.fixes import Fixes

# Read as degrees, a vehicle that moves in metres does 100 km/s; read as metres, one in degrees does 0.1 mm/s.
MAX_DEGREES_PER_S = 150 / 111_000
_LEAST_EXTENT_M = 2


def is_on_earth(lon: Array, lat: Array) -> Array:
    return np.asarray((lon >= -180) & (lon <= 360) & (lat >= -90) & (lat <= 90))


def settle(path: Path, fixes: Fixes) -> None:
    """Decide `in_degrees` for sorted fixes. Small metres look like degrees, so movement decides where there is any."""
    fits, fits_swapped = is_on_earth(fixes.x, fixes.y).mean() > 0.5, is_on_earth(fixes.y, fixes.x).mean() > 0.5
    if fixes.in_degrees and not fits:
        remedy = "Swap lat and lon" if fits_swapped else "Give decimal degrees, or name metres x and y"
        raise InputError(
            f"{path}: positions such as latitude {np.median(fixes.y):.10g}, longitude {np.median(fixes.x):.10g} "
            f"are not on Earth. {remedy}, in the header or with --columns (world.columns)."
        )
    if fixes.in_degrees is not None:
        return
    fixes.in_degrees = bool(fits or fits_swapped) and _moves_in_degrees(path, fixes)
    if fixes.in_degrees and not fits:
        fixes.x, fixes.y = fixes.y, fixes.x
    if fixes.in_degrees and not fixes.claims_degrees:
        order = "longitude and latitude" if fits else "latitude and longitude"
        fixes.notes.append(f"x and y move as degrees do, and are read as {order}.")


def _moves_in_degrees(path: Path, fixes: Fixes) -> bool:
    step_s, step = fixes.steps()
    moving = (step_s > 0) & (step > 0)
    if moving.any() and np.median(step[moving] / step_s[moving]) < MAX_DEGREES_PER_S:
        return True
    if fixes.claims_degrees is not None:
        # Degrees with few decimals stand still and then leap, so here the mean speed decides.
        return fixes.claims_degrees and bool(step[moving].sum() <= MAX_DEGREES_PER_S * np.nansum(step_s))
    spread = max(np.ptp(np.quantile(axis, (0.02, 0.98))) for axis in (fixes.x, fixes.y))
    if spread < _LEAST_EXTENT_M:
        raise InputError(
            f"{path}: x and y could be metres or degrees, and neither a header nor movement says which. Call a "
            "table's columns lon and lat, or x_m and y_m. Give SUMO's XML with its opening comment."
        )
    return False


def projection_around(lon: Array, lat: Array) -> str:
    """A PROJ definition that keeps distances true near these places, to 0.01% within 100 km."""
    lon_0, lat_0 = (np.quantile(axis, 0.5, method="lower") for axis in (lon, lat))
    return f"+proj=sterea +lon_0={lon_0:.6f} +lat_0={lat_0:.6f} +ellps=WGS84 +units=m"


def projected(projection: str, lon: Array, lat: Array) -> tuple[Array, Array]:
    from pyproj import Proj  # slow to import, and seldom needed

    x, y = Proj(projection)(lon, lat)
    return np.asarray(x), np.asarray(y)
