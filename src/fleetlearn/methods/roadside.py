"""What a vehicle knows of the roadside units around it."""

from fleetlearn.node import Node
from fleetlearn.radio.model import distance_m


def nearest_unit(node: Node) -> int | None:
    units = [beacon for beacon in node.neighbours() if beacon.is_roadside]
    nearest = min(units, key=lambda unit: float(distance_m(unit.plan[0], node.beacon().plan[0])), default=None)
    return nearest.node if nearest else None
