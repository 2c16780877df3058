"""Dealing training samples to nodes. Each function gives every sample's owner."""

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.radio.model import distance_m


def iid(track: Array, nodes: int, random: np.random.Generator) -> Array:
    unit, first = _units(track, nodes)
    return np.asarray((random.permutation(len(first)) % nodes)[unit])


def dirichlet(y: Array, track: Array, nodes: int, alpha: float, random: np.random.Generator) -> Array:
    """Each class is shared out by proportions drawn from a symmetric Dirichlet distribution."""
    return _by_class(y, track, random.dirichlet(np.full(nodes, alpha), y.max() + 1), random)


def region(y: Array, track: Array, starts: Array, region_m: float, random: np.random.Generator) -> Array:
    """Each class has a home where some vehicle starts, and goes mostly to those that start near it."""
    homes = starts[np.resize(random.permutation(len(starts)), y.max() + 1)]
    nearness = np.exp(-0.5 * (distance_m(homes[:, None], starts) / region_m) ** 2)
    return _by_class(y, track, nearness / nearness.sum(1, keepdims=True), random)


def _units(track: Array, nodes: int) -> tuple[Array, Array]:
    """Each sample's unit and each unit's first sample. Units are tracks, unless those are too few to go round."""
    _, first, unit = np.unique(track, return_index=True, return_inverse=True)
    return (unit, first) if len(first) >= nodes else (np.arange(len(track)),) * 2


def _by_class(y: Array, track: Array, shares: Array, random: np.random.Generator) -> Array:
    nodes = shares.shape[1]
    unit, first = _units(track, nodes)
    owner = np.empty(len(first), np.int64)
    for label in np.unique(y):
        units = random.permutation(np.flatnonzero(y[first] == label))
        marks = (np.arange(len(units)) + random.random()) / max(1, len(units))
        owner[units] = np.minimum(shares[label].cumsum().searchsorted(marks, side="right"), nodes - 1)
    # A node left with nothing takes a unit from the node that has most.
    counts = np.bincount(owner, minlength=nodes)
    for empty in np.flatnonzero(counts == 0):
        richest = counts.argmax()
        owner[random.choice(np.flatnonzero(owner == richest))] = empty
        counts[richest] -= 1
    return np.asarray(owner[unit])
