"""The routes that test cars must drive."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.streams import stream
from fleetlearn.world.roads import STRAIGHT, Edge, Roads, distances_along
from fleetlearn.world.scene import COMMAND_AHEAD_M, COMMANDS

SPACING_M = 0.5
# For each kind of route, the junctions that it crosses and at how many of them it may turn.
_KINDS = {"straight": (2, (0,)), "one_turn": (2, (1,)), "navigation": (5, (2, 3, 4, 5))}
_LEAST_START_M = 30
_TRIES_PER_ROUTE = 200
# SUMO's cars can turn on the spot, as maps with U-turns have them do. A test car cannot.
_SHARPEST_BEND, _CHORD_M = np.radians(65), 3
GENTLE_MPS2 = 2.0


@dataclass(frozen=True)
class Course:
    """A route's centre line, every `SPACING_M`."""

    edges: list[str]
    lane: int
    start_m: float
    """It begins this far along that lane of its first road."""
    points: Array
    sides: Array
    """For each point, those abreast of it on the road's two outermost lanes for cars, as x + y * 1j."""
    commands: Array
    limits_mps: Array
    """The speed limit, lowered ahead of turns so that gentle braking meets theirs."""

    @property
    def length_m(self) -> float:
        return (len(self.points) - 1) * SPACING_M


def courses(roads: Roads, kind: str, count: int, seed: int) -> list[Course]:
    """The same for every model, and more of them begin with the same ones."""
    junctions, turns = _KINDS[kind]
    random = stream(seed, f"{kind} routes")
    found: list[Course] = []
    for _ in range(count * _TRIES_PER_ROUTE):
        route = roads.random_walk(np.inf, random, most_roads=junctions + 1)
        if len(route) > junctions and route[0].getLength() >= _LEAST_START_M:
            taken = [roads.turn(*pair) for pair in pairwise(route)]
            is_of_kind = sum(turn != STRAIGHT for turn in taken) in turns
            if is_of_kind and _sharpest_bend(course := _course(roads, route, taken)) <= _SHARPEST_BEND:
                found.append(course)
                if len(found) == count:
                    return found
    raise InputError(f"The map has too few {kind} routes across {junctions} junctions to drive. Use a larger map.")


def _course(roads: Roads, route: list[Edge], turns: list[int]) -> Course:
    links = [
        next(
            link
            for link in edge.getConnections(onto)
            if link.allows("passenger")
            and link.getToLane().allows("passenger")
            and link.getFromLane().allows("passenger")
        )
        for edge, onto in pairwise(route)
    ]
    entries = [links[0].getFromLane(), *(link.getToLane() for link in links)]
    exits = [*(link.getFromLane() for link in links), links[-1].getToLane()]
    follow = COMMANDS.index("follow")
    pieces = []
    for number, (entry, way_out) in enumerate(zip(entries, exits, strict=True)):
        # Where the two differ, the car changes lanes evenly along the road.
        along = np.linspace(0, 1, max(2, round(entry.getLength() / SPACING_M)))
        line = (1 - along[:, None]) * _along(entry, along) + along[:, None] * _along(way_out, along)
        turn = turns[number] if number < len(links) else follow
        commands = np.where((1 - along) * entry.getLength() <= COMMAND_AHEAD_M, turn, follow)
        lanes = [lane for lane in route[number].getLanes() if lane.allows("passenger")]
        to_sides = [_along(lane, along) - line for lane in (lanes[0], lanes[-1])]
        rows = np.column_stack([line, commands, np.full(len(line), entry.getSpeed()), *to_sides])
        pieces.append(rows[along >= 0.25] if number == 0 else rows[along <= 0.5] if number == len(links) else rows)
        via = links[number].getViaLaneID() if number < len(links) else ""
        while via:
            lane = roads.net.getLane(via)
            pieces.append(np.array([(x, y, turn, lane.getSpeed(), *[np.nan] * 4) for x, y in lane.getShape()]))
            via = lane.getOutgoing()[0].getViaLaneID()

    rows = np.concatenate(pieces)
    distance_m = distances_along(rows[:, :2])
    marks_m = np.arange(0, distance_m[-1], SPACING_M)
    points = np.column_stack([np.interp(marks_m, distance_m, rows[:, axis]) for axis in (0, 1)])
    on_a_road = np.isfinite(rows[:, 4])  # across a junction, the sides pass from one road's to the next's
    to_sides = [np.interp(marks_m, distance_m[on_a_road], rows[on_a_road, n : n + 2] @ [1, 1j]) for n in (4, 6)]
    sides = np.column_stack(to_sides) + (points @ [1, 1j])[:, None]
    commands, limits_mps = rows[distance_m.searchsorted(marks_m, side="right") - 1, 2:4].T
    braking = 2 * GENTLE_MPS2 * marks_m
    limits_mps = np.sqrt(np.minimum.accumulate((limits_mps**2 + braking)[::-1])[::-1] - braking)
    edges = [edge.getID() for edge in route]
    start_m = 0.25 * entries[0].getLength()
    return Course(edges, entries[0].getIndex(), start_m, points, sides, commands.astype(int), limits_mps)


def _sharpest_bend(course: Course) -> float:
    """The largest angle between two chords that follow each other."""
    points, step = course.points[:, 0] + 1j * course.points[:, 1], round(_CHORD_M / SPACING_M)
    chords = points[step:] - points[:-step]
    return float(np.abs(np.angle(chords[step:] * chords[:-step].conj())).max())


def _along(lane: Edge, shares: Array) -> Array:
    shape = np.array(lane.getShape())
    distance_m = distances_along(shape)
    return np.column_stack([np.interp(shares * distance_m[-1], distance_m, axis) for axis in shape.T])
