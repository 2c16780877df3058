"""How many vehicles are present, and for how long pairs of them stay in range."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from fleetlearn.arrays import Array
from fleetlearn.world.trace import each_second, presence
from fleetlearn.world.traces.recording import Recording

WINDOW_S = 1200
_MOST_VEHICLE_SECONDS, _MOST_PAIR_SECONDS = 2_000_000, 1_000_000
_PROBE_SECONDS = 20


class Crowd(NamedTuple):
    """The count of vehicles present from each of these seconds to the next."""

    seconds: Array
    present: Array

    @classmethod
    def of(cls, spans: Array) -> Crowd:
        seconds, place = np.unique(spans[:, 1:3], return_inverse=True)
        changes = np.bincount(place.ravel(), np.tile([1, -1], len(spans)))
        return cls(seconds, changes.cumsum().astype(int))

    def mean(self, starts_s: Array, length_s: float) -> Array:
        total = np.append(0, (self.present[:-1] * np.diff(self.seconds)).cumsum())
        before, after = (np.interp(starts_s + since_s, self.seconds, total) for since_s in (0, length_s))
        return np.asarray((after - before) / length_s)

    def busiest(self, length_s: int) -> int:
        """The earliest start of the stretch of this length that has most vehicles on average."""
        starts_s = np.unique(np.clip([self.seconds, self.seconds - length_s], 0, max(0, self.seconds[-1] - length_s)))
        return int(starts_s[self.mean(starts_s, length_s).argmax()])


class Contacts(NamedTuple):
    durations_s: Array
    start_s: int
    length_s: int
    vehicles: int
    is_sample: bool


def find_contacts(recording: Recording, crowd: Crowd, range_m: float) -> Contacts:
    """In all of a small trace. Otherwise in its busiest stretch, among as many random vehicles as is quick."""
    start_s, length_s = 0, int(crowd.seconds[-1])
    if crowd.mean(np.zeros(1), length_s)[0] * length_s > _MOST_VEHICLE_SECONDS:
        start_s, length_s = crowd.busiest(WINDOW_S), min(WINDOW_S, length_s)
    spans = presence(recording, start_s, length_s)
    everyone = np.random.default_rng(0).permutation(np.unique(spans[:, 0]))
    share = min(1, _MOST_VEHICLE_SECONDS / (spans[:, 2] - spans[:, 1]).sum())
    while True:
        chosen = everyone[: max(2, int(share * len(everyone)))]
        vehicle, second, xy = _seconds_present(recording, spans[np.isin(spans[:, 0], chosen)], start_s)
        # Seconds lie further apart than the range, so that one search finds the pairs of each.
        points = np.column_stack([xy, second * 2 * range_m])
        pair_seconds = _about_how_many_pairs(points, second, range_m)
        if pair_seconds <= _MOST_PAIR_SECONDS or len(chosen) <= 2:
            break
        share *= 0.9 * (_MOST_PAIR_SECONDS / pair_seconds) ** 0.5
    a, b = cKDTree(points, balanced_tree=False).query_pairs(range_m, output_type="ndarray").T
    pair = vehicle[a] * len(recording.names) + vehicle[b]
    order = np.lexsort((a, pair))
    is_first = np.append(True, (np.diff(pair[order]) != 0) | (np.diff(second[a[order]]) != 1))[: len(a)]
    durations_s = np.diff(np.flatnonzero(is_first), append=len(a))
    return Contacts(durations_s, start_s, length_s, len(chosen), len(chosen) < len(everyone))


def _seconds_present(recording: Recording, spans: Array, start_s: int) -> tuple[Array, Array, Array]:
    """As in a run, a vehicle is not there for the second that begins as its drive ends."""
    return each_second(recording, spans - [0, 0, 1, 0, 0], start_s)


def _about_how_many_pairs(points: Array, second: Array, range_m: float) -> float:
    """Judged at the seconds of random rows, so that a short crowded spell is not missed."""
    probes = np.random.default_rng(0).choice(second, _PROBE_SECONDS)
    trees = [cKDTree(points[second == probe]) for probe in probes]
    return float(np.mean([tree.count_neighbors(tree, range_m) / tree.n - 1 for tree in trees]) * len(points) / 2)
