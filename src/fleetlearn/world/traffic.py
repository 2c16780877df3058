"""A running SUMO, with cars and pedestrians that roam its map.

libsumo holds one simulation in each process, so this module is imported only in a child process.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import libsumo
import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.streams import stream
from fleetlearn.world.roads import Edge, Roads
from fleetlearn.world.scene import STEP_S
from fleetlearn.world.sumo_process import TrafficSpec

CAR_TYPE = "fleetlearn.car"
_WARM_UP_S = 30
_REENTRY_S = 3
_GENTLE_DRIVER = {
    "length": "4.5",
    "width": "1.8",
    "accel": "2",
    "decel": "2",
    "tau": "1.5",
    "minGap": "3",
    "sigma": "0",
    "speedDev": "0",
}
_WALKING_MPS = 1.7


@dataclass
class Roamer:
    """A car on a random walk. After a dead end it enters the map again elsewhere, on a new leg."""

    name: str
    random: np.random.Generator
    legs: list[list[Edge]] = field(default_factory=list)
    on_road: bool = False

    @property
    def sumo_id(self) -> str:
        return f"fleetlearn.{self.name}.{len(self.legs)}"

    def place(self) -> tuple[int, float]:
        """Its road's place in the current leg, and the distance to that road's end: 0 inside the junction."""
        index = libsumo.vehicle.getRouteIndex(self.sumo_id)
        if libsumo.vehicle.getRoadID(self.sumo_id).startswith(":"):
            return index, 0.0
        return index, self.legs[-1][index].getLength() - libsumo.vehicle.getLanePosition(self.sumo_id)


class Traffic:
    """`roamers` holds the learning vehicles, and then the other cars."""

    def __init__(self, roads: Roads, spec: TrafficSpec, seconds: float, folder: Path) -> None:
        self.roads = roads
        self._spec = spec
        self._seconds = _WARM_UP_S + spec.skip_s + seconds
        self._top_speed_mps = 1.5 * max(edge.getSpeed() for edge in self.roads.roamable)
        self._start(folder)
        self.roamers = [
            Roamer(f"{kind}{n}", stream(spec.seed, f"{spec.purpose} {kind}", n))
            for kind, count in (("vehicle", spec.vehicles), ("car", spec.cars))
            for n in range(count)
        ]
        self._by_id: dict[str, Roamer] = {}
        for roamer in self.roamers:
            self._enter(roamer, delay_s=0)
        self.advance(_WARM_UP_S + spec.skip_s)

    def advance(self, seconds: float) -> None:
        for _ in range(round(seconds / STEP_S)):
            libsumo.simulationStep()
            for changed, on_road in (
                (libsumo.simulation.getDepartedIDList(), True),
                (libsumo.simulation.getStartingTeleportIDList(), False),
                (libsumo.simulation.getEndingTeleportIDList(), True),
            ):
                for sumo_id in filter(self._by_id.__contains__, changed):
                    self._by_id[sumo_id].on_road = on_road
            for sumo_id in filter(self._by_id.__contains__, libsumo.simulation.getArrivedIDList()):
                self._enter(self._by_id.pop(sumo_id), _REENTRY_S)
        if self._spec.options:
            self._replace_the_lost()

    def _replace_the_lost(self) -> None:
        """A scenario's rerouters send cars off their walks, and its `max-depart-delay` drops those that wait."""
        all_drive = all(roamer.on_road for roamer in self.roamers)
        loaded = set() if all_drive else set(libsumo.vehicle.getLoadedIDList())
        for roamer in self.roamers:
            if roamer.on_road and libsumo.vehicle.getRouteID(roamer.sumo_id) != roamer.sumo_id:
                libsumo.vehicle.remove(roamer.sumo_id)
            elif roamer.on_road or roamer.sumo_id in loaded:
                continue
            self._enter(self._by_id.pop(roamer.sumo_id), _REENTRY_S)

    def _enter(self, roamer: Roamer, delay_s: float) -> None:
        # Each leg has its own stream, so a longer recording begins as a shorter one does.
        walk = self.roads.random_walk((self._seconds + 120) * self._top_speed_mps, roamer.random.spawn(1)[0])
        roamer.legs.append(walk)
        roamer.on_road = False
        self._by_id[roamer.sumo_id] = roamer
        libsumo.route.add(roamer.sumo_id, [edge.getID() for edge in walk])
        depart = str(libsumo.simulation.getTime() + delay_s)
        libsumo.vehicle.add(
            roamer.sumo_id,
            roamer.sumo_id,
            CAR_TYPE,
            depart,
            departLane="best",
            departPos="random_free",
        )

    def _start(self, folder: Path) -> None:
        spec = self._spec
        own = folder / "roaming.rou.xml"
        ElementTree.ElementTree(self._demand()).write(own)
        options = spec.options | {
            "net-file": spec.network,
            "route-files": ",".join(filter(None, [str(own), spec.options.get("route-files")])),
            "step-length": str(STEP_S),
            "end": "-1",
            "seed": str(stream(spec.seed, f"{spec.purpose} sumo").integers(2**31)),
            "collision.action": "none",
            "no-step-log": "true",
            "no-warnings": "true",
            "xml-validation": "never",
            # SUMO puts this between the folder and the name of every file that it writes, such as a
            # detector's. Climbing to the root and down again sends them all here, away from the user's files.
            "output-prefix": "../" * 64 + f"{folder.relative_to(folder.anchor).as_posix()}/output-",
        }
        if spec.pedestrians:
            options["ignore-route-errors"] = "true"  # sidewalks that meet are not always joined
        libsumo.start(["sumo", *(f"--{name}={value}" for name, value in options.items())])

    def _demand(self) -> ElementTree.Element:
        routes = ElementTree.Element("routes")
        car_type = ElementTree.SubElement(routes, "vType", _GENTLE_DRIVER, id=CAR_TYPE)
        # A scenario may give every vehicle this device, which would cut a walk short.
        ElementTree.SubElement(car_type, "param", key="has.rerouting.device", value="false")
        sidewalks = [
            edge
            for edge in self.roads.net.getEdges(withInternal=False)
            if any(lane.allows("pedestrian") and not lane.allows("passenger") for lane in edge.getLanes())
        ]
        walkable, begin = set(sidewalks), self._spec.options.get("begin", "0")
        for number in range(self._spec.pedestrians if sidewalks else 0):
            random = stream(self._spec.seed, f"{self._spec.purpose} pedestrian", number)
            walk = [sidewalks[random.integers(len(sidewalks))]]
            start_m = random.random() * walk[0].getLength()
            junction, remaining_m = walk[0].getToNode(), self._seconds * _WALKING_MPS
            while remaining_m > 0:
                meeting = [*junction.getOutgoing(), *junction.getIncoming()]
                if not (choices := [edge for edge in meeting if edge in walkable and _ends(edge) != _ends(walk[-1])]):
                    break
                walk.append(choices[random.integers(len(choices))])
                remaining_m -= max(1.0, walk[-1].getLength())
                junction = walk[-1].getToNode() if walk[-1].getFromNode() is junction else walk[-1].getFromNode()
            person = ElementTree.SubElement(
                routes, "person", id=f"fleetlearn.person{number}", depart=begin, departPos=f"{start_m:.1f}"
            )
            ElementTree.SubElement(person, "walk", edges=" ".join(edge.getID() for edge in walk))
        return routes


def _ends(edge: Edge) -> set[object]:
    return {edge.getFromNode(), edge.getToNode()}


def boxes(sumo_ids: Collection[str], kind: Any = libsumo.vehicle) -> Array:
    """Rows of vehicles' or persons' centres, headings in radians anticlockwise from east, lengths and widths.

    SUMO gives the front, and degrees clockwise from north.
    """
    rows = np.empty((len(sumo_ids), 5))
    rows[:, :2] = np.fromiter(chain.from_iterable(map(kind.getPosition, sumo_ids)), float).reshape(-1, 2)
    rows[:, 2] = np.radians(90 - np.fromiter(map(kind.getAngle, sumo_ids), float))
    rows[:, 3:] = np.fromiter(chain.from_iterable(map(_size, sumo_ids, repeat(kind))), float).reshape(-1, 2)
    rows[:, 0] -= rows[:, 3] / 2 * np.cos(rows[:, 2])
    rows[:, 1] -= rows[:, 3] / 2 * np.sin(rows[:, 2])
    return rows


@lru_cache(maxsize=2**16)
def _size(sumo_id: str, kind: Any) -> tuple[float, float]:
    return kind.getLength(sumo_id), kind.getWidth(sumo_id)
