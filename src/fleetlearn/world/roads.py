"""A SUMO network as a graph for cars to roam."""

import math
from bisect import bisect_left
from collections import Counter
from functools import cache, cached_property
from itertools import accumulate, combinations
from pathlib import Path
from typing import Any

import numpy as np
import sumolib
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sumolib.geomhelper import positionAtShapeOffset

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError

type Edge = Any  # sumolib has no types

LEFT, STRAIGHT, RIGHT = range(3)
_TURN_ANGLES = (math.pi / 2, 0, -math.pi / 2)
# Cars keep to the largest part in which every road leads to every other, if it has this share of the length.
_LEAST_LOOP_SHARE = 0.3
_BEND_RAD, _LEAST_BLOCK_M = math.radians(30), 50


class Roads:
    def __init__(self, network: Path) -> None:
        try:
            self.net = sumolib.net.readNet(str(network), withInternal=True, withPedestrianConnections=True)
        except Exception as error:  # sumolib raises whatever a damaged file happens to cause
            raise InputError(f"{network} is not a whole SUMO network ({error}). Write it with netconvert.") from error
        drivable = [edge for edge in self.net.getEdges(withInternal=False) if edge.allows("passenger")]
        if not drivable:
            raise InputError(f"{network} has no road that allows passenger cars.")
        self.turn = cache(self._find_turn)
        self.exits = {
            edge: [out for out in edge.getAllowedOutgoing("passenger") if not out.isSpecial()] for edge in drivable
        }

    @cached_property
    def roamable(self) -> list[Edge]:
        edges = list(self.exits)
        number = {edge: n for n, edge in enumerate(edges)}
        pairs = np.array([(number[a], number[b]) for a in edges for b in self.exits[a]], int).reshape(-1, 2)
        graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(edges),) * 2)
        part = connected_components(graph, connection="strong")[1]
        lengths = np.bincount(part, [edge.getLength() for edge in edges])
        loop = [edge for edge in edges if part[number[edge]] == lengths.argmax()]
        return loop if len(loop) > 1 and lengths.max() >= _LEAST_LOOP_SHARE * lengths.sum() else edges

    @cached_property
    def _choices(self) -> dict[Edge, list[Edge]]:
        """Where a roaming car may go from each road. It turns back only where it must."""
        allowed = set(self.roamable)
        choices = {}
        for edge in self.roamable:
            exits = [out for out in self.exits[edge] if out in allowed]
            choices[edge] = [out for out in exits if out.getToNode() is not edge.getFromNode()] or exits
        return choices

    @cached_property
    def _start_shares(self) -> Array:
        lengths = np.array([edge.getLength() for edge in self.roamable])
        return np.asarray(lengths.cumsum() / lengths.cumsum()[-1])

    def random_walk(self, length_m: float, random: np.random.Generator, most_roads: float = math.inf) -> list[Edge]:
        """A route from a random road that is so long, unless it meets a dead end."""
        route = [self.roamable[self._start_shares.searchsorted(random.random(), "right")]]
        visits = Counter(route)
        while length_m > 0 and len(route) < most_roads and (choices := self._choices[route[-1]]):
            # Favouring new roads keeps cars from gathering in a map's short loops, and jamming them.
            odds = list(accumulate((1 + visits[choice]) ** -4.0 for choice in choices))
            route.append(choices[bisect_left(odds, random.random() * odds[-1])])
            visits[route[-1]] += 1
            length_m -= max(1.0, route[-1].getLength())
        return route

    def _find_turn(self, edge: Edge, onto: Edge) -> int:
        """`LEFT`, `STRAIGHT` or `RIGHT`. Exits are ranked by angle, so that up to three all differ."""
        angles = {out: _angle_between(edge, out) for out in self.exits[edge]}
        ranked = sorted((out for out in angles if abs(angles[out]) < 3), key=lambda out: -angles[out])
        if len(ranked) > 3 or onto not in ranked:
            ranked = [onto]
        best = min(
            combinations(range(3), len(ranked)),
            key=lambda turns: sum(abs(angles[out] - _TURN_ANGLES[t]) for out, t in zip(ranked, turns, strict=True)),
        )
        return best[ranked.index(onto)]

    def car_lanes(self) -> list[Edge]:
        """The lanes that cars may use, those inside junctions too."""
        lanes = (lane for edge in self.net.getEdges() for lane in edge.getLanes())
        return [lane for lane in lanes if lane.allows("passenger") and len(lane.getShape()) > 1]

    def main_junctions(self) -> Array:
        """The positions of the junctions where roads branch, or of all junctions if none does."""
        branching = [edge.getToNode() for edge, exits in self.exits.items() if len(exits) > 1]
        junctions = dict.fromkeys(branching or [edge.getToNode() for edge in self.exits])
        return np.array([junction.getCoord()[:2] for junction in junctions])

    def corridor_places(self) -> Array:
        """The middles of the blocks along the longest road that runs straight on, then along the next, and so on."""
        onward = {}
        for edge, choices in self._choices.items():
            best = min(choices, key=lambda out: abs(_angle_between(edge, out)), default=None)
            if best and abs(_angle_between(edge, best)) < _BEND_RAD:
                onward[edge] = best
        roads, continued = [], set(onward.values())
        for edge in sorted(self.roamable, key=continued.__contains__):
            road: dict[Edge, None] = {}
            while edge and edge not in road:
                road[edge], edge = None, onward.pop(edge, None)
            roads.append(list(road))
        roads.sort(key=lambda road: -sum(edge.getLength() for edge in road))
        blocks: dict[frozenset[object], Edge] = {}
        for edge in (edge for road in roads for edge in road if edge.getLength() >= _LEAST_BLOCK_M):
            blocks.setdefault(frozenset((edge.getFromNode(), edge.getToNode())), edge)  # one for both directions
        middles = [positionAtShapeOffset(edge.getShape(), edge.getLength() / 2)[:2] for edge in blocks.values()]
        return np.array(middles).reshape(-1, 2)


def distances_along(points: Array) -> Array:
    """How far along a line each of its points lies."""
    return np.append(0, np.hypot(*np.diff(points, axis=0).T).cumsum())


def heading(start: tuple[float, float], end: tuple[float, float]) -> float:
    """Radians anticlockwise from east."""
    return math.atan2(end[1] - start[1], end[0] - start[0])


def _angle_between(edge: Edge, onto: Edge) -> float:
    change = heading(*onto.getShape()[:2]) - heading(*edge.getShape()[-2:])
    return (change + math.pi) % math.tau - math.pi
