"""Every node's position over time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numba import njit

from fleetlearn.arrays import Array
from fleetlearn.world.outages import Outage, up_spans

TELEPORT_MPS = 100
"""A vehicle that seems to move faster than this was absent in between."""
# A plan's speed is the mean over this much of the past, pulled toward a town speed while the past is short.
_PACE_WINDOW_S = 120
_PRIOR_SPEED_MPS, _PRIOR_S = 5.0, 20.0
_HEADING_WINDOW_S, _SPEED_WINDOW_S = 3, 5


@dataclass(frozen=True)
class Routes:
    """The roads that vehicles mean to take, laid end to end along one axis of distance."""

    points: Array
    """Rows of distance, x and y."""
    progress: Array
    """For each row of `Movement.xy`: the distance reached, and that at which the route ends."""

    @cached_property
    def _axes(self) -> Array:
        return np.ascontiguousarray(self.points.T)

    def at(self, distance_m: Array) -> Array:
        along, x, y = self._axes
        return np.stack([np.interp(distance_m, along, x), np.interp(distance_m, along, y)], axis=-1)


@dataclass(frozen=True)
class Movement:
    """Vehicles are nodes 0 to n - 1, and roadside units follow them. Without vehicles, the units learn.
    A node after those, which is the cloud, is always there and has no position.

    A stay is an unbroken stretch of whole seconds for which a vehicle is present. Between seconds it moves
    in a straight line.
    """

    names: list[str]
    stays: Array
    """Rows of vehicle, first second and last second, in that order."""
    xy: Array
    """Positions in metres at each second of each stay."""
    duration_s: float
    routes: Routes | None = None
    roadside: Array = field(default_factory=lambda: np.empty((0, 2)))
    unit_names: Sequence[str] = ()
    outages: Sequence[Outage] = ()

    @property
    def vehicles(self) -> int:
        return len(self.names)

    @property
    def units(self) -> range:
        return range(self.vehicles, self.vehicles + len(self.roadside))

    @property
    def learners(self) -> int:
        return self.vehicles or len(self.roadside)

    def spans(self, node: int) -> list[tuple[float, float]]:
        """When the node is present."""
        if node >= self.vehicles:
            return self._unit_spans[node - self.vehicles] if node in self.units else [(0, np.inf)]
        return [(first, last) for first, last, _ in self._stays_of[node]]

    def leaves_s(self, node: int, time_s: float) -> float:
        """When its present stay ends: never if it lasts the run, and now if it is absent."""
        for first, last, *_ in self._stays_of[node] if node < self.vehicles else self.spans(node):
            if first <= time_s and (time_s < last or last >= self.duration_s):
                return last if last < self.duration_s else np.inf
        return time_s

    def start_of(self, node: int) -> Array:
        """Where it first is."""
        if node < self.vehicles:
            return np.asarray(self.xy[self._stays_of[node][0][2]])
        return self.roadside[node - self.vehicles] if node in self.units else np.full(2, np.nan)

    def present(self, second: int) -> tuple[Array, Array]:
        """The nodes that are there for the second that begins then, and where."""
        vehicles, rows, _, up = self._present(second)
        return np.concatenate([vehicles, self.vehicles + up]), np.concatenate([self.xy[rows], self.roadside[up]])

    def path(self, node: int, times_s: Array) -> Array:
        """Positions at rising times; NaN where the node is absent."""
        if node < self.vehicles:
            return _along(self._stay_arrays[node], self.xy, times_s.astype(float, copy=False))
        path = np.full((len(times_s), 2), np.nan)
        for start_s, end_s in self.spans(node):
            path[(start_s <= times_s) & (times_s <= end_s)] = self.start_of(node)
        return path

    def speed_mps(self, node: int, time_s: float) -> float:
        """The mean over the last whole seconds of its stay, or in its first. It is 0 for one that is absent."""
        for first, last, start in self._stays_of[node] if node < self.vehicles else ():
            if first <= time_s <= last:
                since_s = max(1, int(time_s) - first)
                way = self.xy[start + max(0, since_s - _SPEED_WINDOW_S) : start + since_s + 1]
                return float(np.hypot(*(way[1:] - way[:-1]).T).mean())
        return 0.0

    def plans(self, second: int, ahead_s: Array) -> Array:
        """Where each of the nodes `present` expects to be, judging only by its past and its route.

        It follows its route at its recent mean speed. Without a route, it keeps its current velocity.
        """
        _, rows, age_s, up = self._present(second)
        if self.routes is None:
            past_s = np.minimum(age_s, _HEADING_WINDOW_S)
            velocity = (self.xy[rows] - self.xy[rows - past_s]) / np.maximum(past_s, 1)[:, None]
            moving = self.xy[rows, None] + ahead_s[:, None] * velocity[:, None]
        else:
            past_s = np.minimum(age_s, _PACE_WINDOW_S)
            reached_m, end_m = self.routes.progress[rows].T
            driven_m = reached_m - self.routes.progress[rows - past_s, 0]
            speed_mps = (driven_m + _PRIOR_SPEED_MPS * _PRIOR_S) / (past_s + _PRIOR_S)
            moving = self.routes.at(np.minimum(reached_m[:, None] + speed_mps[:, None] * ahead_s, end_m[:, None]))
        return np.concatenate([moving, self.roadside[up, None].repeat(len(ahead_s), 1)])

    def plan(self, node: int, second: int, ahead_s: Array) -> Array:
        """That of one node that is present."""
        return np.asarray(self.plans(second, ahead_s)[self.present(second)[0] == node][0])

    def _present(self, second: int) -> tuple[Array, Array, Array, Array]:
        """The vehicles, their rows of `xy`, how long they have been there, and the units that are up."""
        vehicle, first, last = self.stays.T
        now = np.flatnonzero((first <= second) & (second < last))
        up = np.flatnonzero([any(start <= second < end for start, end in spans) for spans in self._unit_spans])
        return vehicle[now], self._rows[now] + second - first[now], second - first[now], up

    @cached_property
    def _stay_arrays(self) -> list[Array]:
        return [np.array(stays, np.int64).reshape(-1, 3) for stays in self._stays_of]

    @cached_property
    def _unit_spans(self) -> list[list[tuple[float, float]]]:
        return [up_spans(each for each in self.outages if unit in each.units) for unit in range(len(self.roadside))]

    @cached_property
    def _rows(self) -> Array:
        lengths = self.stays[:, 2] - self.stays[:, 1] + 1
        return np.asarray(lengths.cumsum() - lengths)

    @cached_property
    def _stays_of(self) -> list[list[tuple[int, int, int]]]:
        stays: list[list[tuple[int, int, int]]] = [[] for _ in self.names]
        for (vehicle, first, last), row in zip(self.stays.tolist(), self._rows.tolist(), strict=True):
            stays[vehicle].append((first, last, row))
        return stays


@njit(cache=True)
def _along(stays: Array, xy: Array, times_s: Array) -> Array:
    path = np.full((len(times_s), 2), np.nan)
    for first, last, row in stays:
        for n in range(np.searchsorted(times_s, first), np.searchsorted(times_s, last, side="right")):
            whole = min(int(times_s[n] - first), last - first - 1)
            for axis in range(2):
                before, after = xy[row + whole, axis], xy[row + whole + 1, axis]
                path[n, axis] = before + (times_s[n] - first - whole) * (after - before)
    return path


def find_stays(vehicle: Array, second: Array, xy: Array) -> tuple[Array, Array]:
    """The stays in rows sorted by vehicle and second, and which rows belong to one. A lone second is no stay."""
    if not len(vehicle):
        return np.empty((0, 3), int), np.empty(0, bool)
    joined = (np.diff(vehicle) == 0) & (np.diff(second) == 1) & (np.hypot(*np.diff(xy, axis=0).T) <= TELEPORT_MPS)
    to_previous, to_next = np.append(False, joined), np.append(joined, False)
    starts, ends = to_next & ~to_previous, to_previous & ~to_next
    return np.column_stack([vehicle[starts], second[starts], second[ends]]), to_previous | to_next
