"""Where roadside units stand."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.world.maps import open_map
from fleetlearn.world.settings import WorldSettings
from fleetlearn.world.traces.recording import Recording

if TYPE_CHECKING:
    from fleetlearn.world.roads import Roads

MAX_UNITS = 1000


def roadside_units(world: WorldSettings, recording: Recording | None) -> tuple[Array, list[str]]:
    """Their positions and names. Of those placed from the map, corridor units come first.

    `recording` is the world's trace, if it has one.
    """
    if isinstance(world.rsus, str):
        from fleetlearn.world.positions import read_positions  # DuckDB is slow to import

        positions = read_positions(Path(world.rsus), recording or world.map)
        if len(positions) > MAX_UNITS:
            raise InputError(f"world.rsus: {world.rsus} has {len(positions)} rows. Keep at most {MAX_UNITS}.")
        return positions, [f"unit{n}" for n in range(len(positions))]
    if world.rsus == 0:
        return np.empty((0, 2)), []
    if recording:
        raise InputError("world.rsus: a trace has no junctions to place units at. Give a table of positions.")
    count, roads = min(max(world.rsus, 0), MAX_UNITS), _roads(world.map)
    corridor = roads.corridor_places()[: round(world.corridor_share * count)]
    positions = np.concatenate([corridor, _spread(roads.main_junctions(), count - len(corridor))])
    if len(positions) != world.rsus:
        raise InputError(
            f"world.rsus: {world.rsus} units don't fit. "
            f"Give a count from 0 up to the map's number of junctions, and at most {MAX_UNITS}."
        )
    return positions, [f"{'corridor' if n < len(corridor) else 'crossroad'}{n}" for n in range(count)]


def at_junctions(map_setting: str, most: int) -> Array:
    """So many junctions spread over the map, or all if it has fewer."""
    return _spread(_roads(map_setting).main_junctions(), most)


def _roads(map_setting: str) -> Roads:
    from fleetlearn.world.roads import Roads  # sumolib is slow to import

    return Roads(open_map(map_setting).network)


def _spread(junctions: Array, most: int) -> Array:
    """Add, each time, the junction that brings all junctions nearest to a unit."""
    candidates = junctions[:: -(-len(junctions) // (2 * MAX_UNITS))]
    apart_m = np.linalg.norm(candidates[:, None] - candidates, axis=2)
    nearest_m = np.full(len(candidates), np.inf)
    chosen = []
    for _ in range(min(most, len(candidates))):
        chosen.append((np.minimum(apart_m, nearest_m) ** 2).sum(1).argmin())
        nearest_m = np.minimum(nearest_m, apart_m[chosen[-1]])
    return np.asarray(candidates[chosen])
