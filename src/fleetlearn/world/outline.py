"""A map's roads as lines to draw."""

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.cache import cached
from fleetlearn.world.maps import open_map

_MOST_ROADS = 3000


def road_outline(map_setting: str) -> Array:
    """Rows of x and y along the longest roads, with a row of NaN after each."""
    roads = open_map(map_setting)

    def make() -> dict[str, Array]:
        from fleetlearn.world.roads import Roads  # sumolib is slow to import

        one_way = {frozenset((edge.getFromNode(), edge.getToNode())): edge for edge in Roads(roads.network).exits}
        longest = sorted(one_way.values(), key=lambda edge: -edge.getLength())[:_MOST_ROADS]
        return {"xy": np.concatenate([[*edge.getShape(includeJunctions=True), (np.nan, np.nan)] for edge in longest])}

    return cached("outline", roads.identity, make)["xy"]
