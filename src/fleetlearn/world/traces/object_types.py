"""Which rows of a trace table are persons or static objects."""

import re

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.tables.table import Table
from fleetlearn.tables.units import name_in

_VEHICLE = re.compile(r"\b(veh|vehicle|car|bus|truck|van|taxi|shuttle|mover|carrier)s?\b")
_PERSON = re.compile(r"\b(pedestrian\w*|(ped|person|people|walker|walking|human|pedtype|containertype)s?)\b")
_STATIC = re.compile(
    r"\b(static|prop|cone|barrier|barrel|bollard|sign|pole|tree|building|obstacle|debris|riderless|movable object"
    r"|traffic ?(light|signal|sign|cone))s?\b|^(sensor|controller|spectator)\b|^traffic (stop|yield|speed|unknown)\b"
)
# Argoverse's object types. Under other titles, these may be a user's names for types of vehicles.
_STATIC_OBJECT_TYPES = ("background", "construction", "unknown")


def find_non_vehicles(table: Table) -> tuple[Array, Array]:
    """Return two masks over the rows: persons, and static objects."""
    # SUMO marks a person by its tag, or by an edge where vehicles have a lane.
    conditions = ["false"]
    if "tag" in table.places:
        conditions.append("tag IN ('person', 'container')")
    if table.places.keys() >= {"lane", "edge"} and table.first("lane <> ''") is not None:
        conditions.append("(lane = '' AND edge <> '')")
    is_person = table.values(" OR ".join(conditions))
    if "type" not in table.places:
        return is_person, np.zeros_like(is_person)
    labels, codes = table.labels("type")
    categories = np.array([_classify_type(label, table.title("type")) for label in labels])
    is_person = is_person | (categories == "person")[codes]
    return is_person, (categories == "static")[codes] & ~is_person


def _classify_type(label: str, title: str) -> str:
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", label)).lower()
    if _VEHICLE.search(words):
        return "vehicle"
    if _STATIC.search(words) or (name_in(title) == "objecttype" and words in _STATIC_OBJECT_TYPES):
        return "static"
    return "person" if _PERSON.search(words) else "vehicle"
