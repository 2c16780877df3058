"""Where everything was, in few enough numbers for a report to draw."""

from typing import Any

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.radio.backhaul import wiring
from fleetlearn.world.movement import Movement
from fleetlearn.world.outline import road_outline

MOST_TRACKS, MOST_MOMENTS, MOST_WIRES = 200, 300, 500


def places(scenario: Scenario, movement: Movement) -> dict[str, Any]:
    """Each line or track is its x and its y in whole metres, with None where it breaks."""
    times_s = np.linspace(0, movement.duration_s, min(MOST_MOMENTS, int(movement.duration_s)) + 1)
    units = movement.units
    nodes = [*range(min(movement.vehicles, MOST_TRACKS)), *units]
    names = [*movement.names, *(movement.unit_names or (f"unit{n}" for n in range(len(units))))]
    wires = np.argwhere(np.triu(wiring(scenario.radio.backhaul, len(units))))[:MOST_WIRES] + movement.vehicles
    return {
        "roads": _axes(np.empty((0, 2)) if scenario.world.trace else road_outline(scenario.world.map)),
        "times_s": times_s.round(3).tolist(),
        "nodes": [
            {"node": node, "name": names[node], "is_unit": node in units, "track": _axes(movement.path(node, times_s))}
            for node in nodes
        ],
        "wires": wires.tolist(),
    }


def _axes(xy: Array) -> list[list[int | None]]:
    return [[None if value != value else round(value) for value in axis] for axis in xy.T.tolist()]
