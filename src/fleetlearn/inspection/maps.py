"""Looking into a map."""

import numpy as np

from fleetlearn.inspection import pictures
from fleetlearn.inspection.findings import Findings, length
from fleetlearn.world.maps import Map
from fleetlearn.world.roads import Roads
from fleetlearn.world.xml import first_element

_DRAWN_ROADS = 30_000


def inspect_map(opened: Map) -> Findings:
    roads = Roads(opened.network)
    edges, roamable = list(roads.exits), set(roads.roamable)
    width_m, height_m = np.ptp(np.concatenate([edge.getShape() for edge in edges]), axis=0).round(2).tolist()
    road_m, roamable_m = (round(sum(edge.getLength() for edge in own), 2) for own in (edges, roads.roamable))
    junctions = len({node for edge in edges for node in (edge.getFromNode(), edge.getToNode())})
    lights = len(roads.net.getTrafficLights())
    limit_mps = float(np.median([edge.getSpeed() for edge in edges]))
    has_projection = bool(opened.georeference())
    demand = [file.name for file in opened.demand_files]
    is_left_hand = first_element(opened.network)[1].get("lefthand") in ("true", "1")
    values = {
        "kind": "map",
        "roads": len(edges),
        "junctions": junctions,
        "traffic_lights": lights,
        "road_length_m": road_m,
        "roamable_length_m": roamable_m,
        "width_m": width_m,
        "height_m": height_m,
        "median_speed_limit_mps": limit_mps,
        "has_projection": has_projection,
        "is_left_hand": is_left_hand,
        "has_demand": opened.has_demand,
        "network": str(opened.network),
    }
    rows = {
        "map": "a SUMO scenario" if opened.options else "a road network",
        "roads for cars": f"{len(edges):,}, counting each direction, with a length of {length(road_m)}",
        "learning vehicles roam": f"{length(roamable_m)} of them",
        "junctions": f"{junctions:,}",
        "sets of traffic lights": f"{lights:,}",
        "extent": f"{length(width_m)} by {length(height_m)}",
        "median speed limit": f"{limit_mps:.1f} m/s",
        "driving side": "left" if is_left_hand else "right",
        "other traffic": f"its own, from {', '.join(demand)}" if demand else "world.cars and world.pedestrians",
        "roadside units": "as x and y" + ", or as lat and lon" * has_projection,
    }
    drawn = edges[:: len(edges) // _DRAWN_ROADS + 1]
    layers = [[np.array(edge.getShape()) for edge in drawn if (edge in roamable) == own] for own in (True, False)]
    note = "Learning vehicles keep to the blue roads." * bool(layers[1])
    return Findings(values, rows, [], [pictures.plan_view("Roads", layers, note)])
