"""Whether a map has left-hand traffic."""

from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from fleetlearn.errors import InputError
from fleetlearn.world.xml import visit_elements

_LEFT_HAND_COUNTRIES = (
    "AG AI AU BB BD BM BN BS BT BW CC CK CX CY DM FJ FK GB GD GG GS GY HK ID IE IM IN JE JM JP KE KI KN KY LC LK LS MO "
    "MS MT MU MV MW MY MZ NA NF NP NR NU NZ PG PK PN SB SC SG SH SR SZ TC TH TK TL TO TT TV TZ UG VC VG VI WS ZA ZM ZW"
)
_SAMPLE_NODES = 100
_LANE_ID_ATTRIBUTES = {
    ".//lane": ("id",),
    ".//lane/link/*": ("id",),
    ".//laneLink": ("from", "to"),
    ".//validity": ("fromLane", "toLane"),
}


def is_left_hand_osm(path: Path) -> bool:
    """Return True if most of an OpenStreetMap extract's nodes lie in countries with left-hand traffic."""
    sample: list[dict[str, str]] = []
    node_count, stride = 0, 1

    def sample_node(name: str, attributes: dict[str, str]) -> None:
        nonlocal node_count, stride
        if name == "node" and "lat" in attributes and "lon" in attributes:
            if node_count % stride == 0:
                sample.append(attributes)
            node_count += 1
            if len(sample) == 2 * _SAMPLE_NODES:
                del sample[1::2]
                stride *= 2

    visit_elements(path, sample_node)
    try:
        positions = [(float(node["lon"]), float(node["lat"])) for node in sample]
    except ValueError as error:
        raise InputError(f"world.map: a <node> in {path} has an invalid lat or lon ({error}). Correct it.") from error
    return bool(positions and np.mean(find_left_hand_positions(positions)) > 0.5)


def find_left_hand_positions(positions: list[tuple[float, float]]) -> list[bool]:
    """Return whether each (lon, lat) has left-hand traffic. Time zone polygons give the country."""
    from tzfpy import get_tz  # loads the polygons

    lines = files("tzdata").joinpath("zoneinfo", "zone.tab").read_text("utf-8").splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    zones = {row[2] for row in rows if row[0] in _LEFT_HAND_COUNTRIES.split()}
    return [
        abs(lon) <= 180 and abs(lat) <= 90 and (zone := get_tz(lon, lat)) in zones and not _is_vietnam(zone, lon, lat)
        for lon, lat in positions
    ]


def _is_vietnam(zone: str, lon: float, lat: float) -> bool:
    """Asia/Bangkok also covers northern Vietnam, which has right-hand traffic. These meridians run through Laos."""
    return zone == "Asia/Bangkok" and lon > (102 if lat > 18.5 else 105 if lat > 16.5 else 105.7)


def is_left_hand_opendrive(path: Path) -> bool:
    """Return True if most of an OpenDRIVE file's roads have rule="LHT"."""
    rules: list[bool] = []

    def record_rule(name: str, attributes: dict[str, str]) -> None:
        if name == "road":
            rules.append(attributes.get("rule") == "LHT")

    visit_elements(path, record_rule)
    return sum(rules) > len(rules) / 2


def swap_opendrive_sides(path: Path) -> None:
    """Exchange the left and right lanes of a left-hand file, in place.

    Under LHT the left lanes follow the reference line. netconvert ignores the rule: it always directs the right lanes
    along that line, and `--lefthand` then positions them to its left.
    """
    root = ElementTree.fromstring(path.read_bytes().lstrip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    for side in root.findall(".//laneSection/*"):
        side.tag = {"left": "right", "right": "left"}.get(side.tag, side.tag)
    for pattern, names in _LANE_ID_ATTRIBUTES.items():
        for element in root.findall(pattern):
            for name in element.attrib.keys() & names:
                lane_id = element.attrib[name].strip()
                element.set(name, lane_id.removeprefix("-") if lane_id.startswith(("-", "0")) else f"-{lane_id}")
    for validity in root.findall(".//validity[@fromLane][@toLane]"):
        validity.attrib |= {"fromLane": validity.attrib["toLane"], "toLane": validity.attrib["fromLane"]}
    ElementTree.ElementTree(root).write(path)
