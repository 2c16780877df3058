"""Reading scenes and navigation commands from a running SUMO."""

from collections.abc import Container
from functools import lru_cache

import libsumo
import numpy as np
from scipy.spatial.distance import cdist

from fleetlearn.arrays import Array
from fleetlearn.world.roads import Roads, heading
from fleetlearn.world.scene import COMMAND_AHEAD_M, COMMANDS, Scene
from fleetlearn.world.traffic import Roamer, boxes

_STOP_LINE_M = 1.2
_READ_ALL_EVERY_S, _RUNNING_MPS = 3, 2


class Sensors:
    def __init__(self, roads: Roads) -> None:
        self._closed = lru_cache(maxsize=256)(self._find_closed)
        self._everybody: tuple[float, Array, Array] = -np.inf, np.empty(0), np.empty((0, 2))
        # For each traffic light, the stop lines that it rules and the places of their signals in its state.
        self._lights: dict[str, list[tuple[tuple[float, ...], list[int]]]] = {}
        for edge in roads.exits:
            for lane in edge.getLanes():
                ruled = [link for link in lane.getOutgoing() if link.getTLSID()]
                if ruled and lane.allows("passenger"):
                    before, end = lane.getShape()[-2:]
                    line = (*end, heading(before, end), _STOP_LINE_M, lane.getWidth())
                    signals = [link.getTLLinkIndex() for link in ruled]
                    self._lights.setdefault(ruled[0].getTLSID(), []).append((line, signals))

    def scene(self, leaving_out: Container[str] = (), around: Array | None = None) -> Scene:
        """With `around`, rows of x, y and a radius, pedestrians outside all those circles may be left out."""
        vehicles = boxes([sumo_id for sumo_id in libsumo.vehicle.getIDList() if sumo_id not in leaving_out])
        pedestrians = self._pedestrians(around).astype(np.float32)
        states = tuple(map(libsumo.trafficlight.getRedYellowGreenState, self._lights))
        return Scene(vehicles.astype(np.float32), pedestrians, self._closed(states))

    def _pedestrians(self, around: Array | None) -> Array:
        read_s, people, places = self._everybody
        now_s, count = libsumo.simulation.getTime(), libsumo.person.getIDCount()
        has_changed = count != len(people) or libsumo.simulation.getDepartedPersonNumber()
        if around is None or has_changed or now_s >= read_s + _READ_ALL_EVERY_S:
            people = libsumo.person.getIDList()
            found = boxes(people, libsumo.person)
            self._everybody = now_s, np.array(people, object), found[:, :2]
        else:
            people = people[(cdist(around[:, :2], places) < around[:, 2:] + _RUNNING_MPS * _READ_ALL_EVERY_S).any(0)]
            found = boxes(people, libsumo.person)
        return found[[not libsumo.person.getVehicle(person) for person in people]]  # SUMO lists passengers too

    def _find_closed(self, states: tuple[str, ...]) -> Array:
        lines = [
            line
            for ruled, state in zip(self._lights.values(), states, strict=True)
            for line, signals in ruled
            if all(state[n] in "ryYu" for n in signals)
        ]
        return np.array(lines, np.float32).reshape(-1, 5)


def command(roads: Roads, roamer: Roamer) -> int:
    """The coming turn from shortly before a junction until its exit, and otherwise "follow"."""
    index, remaining_m = roamer.place()
    route = roamer.legs[-1]
    if remaining_m > COMMAND_AHEAD_M or index + 1 == len(route):
        return COMMANDS.index("follow")
    return roads.turn(route[index], route[index + 1])
