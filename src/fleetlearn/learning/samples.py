"""Weighted sets of samples, as numbers in a shared store."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fleetlearn.arrays import Array


@dataclass(frozen=True)
class Samples:
    ids: Array
    weights: Array

    @classmethod
    def of(cls, ids: Array, weight: float = 1.0) -> Samples:
        return cls(np.asarray(ids, np.int64), np.full(len(ids), weight, float))

    @classmethod
    def join(cls, parts: Sequence[Samples]) -> Samples:
        return cls(np.concatenate([part.ids for part in parts]), np.concatenate([part.weights for part in parts]))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, chosen: Array | slice) -> Samples:
        return Samples(self.ids[chosen], self.weights[chosen])

    def __add__(self, other: Samples) -> Samples:
        return Samples.join([self, other])

    def copy(self) -> Samples:
        return Samples(self.ids.copy(), self.weights.copy())


class Holding:
    """A set of samples that grows, and keeps each sample once. Past its capacity, the oldest make way."""

    def __init__(self, samples: Samples, capacity: int | None = None) -> None:
        self.samples, self._capacity = Samples.of(np.empty(0)), capacity
        self.arrivals = np.empty(0, np.int64)
        """With a capacity: the samples' numbers, oldest first."""
        self._cumulative: Array | None = None
        self._former: Holding | None = None
        self.add(samples)

    def holds(self, ids: Array) -> Array:
        held = self.samples.ids
        if not len(held):
            return np.zeros(len(ids), bool)
        return np.asarray(held.take(held.searchsorted(ids), mode="clip") == ids)

    @property
    def former(self) -> Holding:
        """Samples that the node has seen and does not train on. A method may keep a copy of these."""
        if self._former is None:
            self._former = Holding(self.samples[:0])
        return self._former

    def add(self, samples: Samples) -> Samples:
        """Take in those of `samples` that are new, and return them."""
        firsts = np.unique(samples.ids, return_index=True)[1]
        firsts = firsts[~self.holds(samples.ids[firsts])]
        new = samples[firsts]
        if len(new):
            places = self.samples.ids.searchsorted(new.ids)
            self._become(
                np.insert(self.samples.ids, places, new.ids), np.insert(self.samples.weights, places, new.weights)
            )
            if self._capacity is not None:
                self.arrivals = np.append(self.arrivals, samples.ids[np.sort(firsts)])
                self.remove(self.arrivals[: -self._capacity])
        return new

    def remove(self, ids: Array) -> None:
        if len(ids):
            self.former.add(Samples.of(ids))
            kept = self.samples[~np.isin(self.samples.ids, ids)]
            self.arrivals = self.arrivals[~np.isin(self.arrivals, ids)]
            self._become(kept.ids, kept.weights)

    def restore(self, samples: Samples, arrivals: Array, former: Samples) -> None:
        self._become(samples.ids, samples.weights)
        self.arrivals, self._former = arrivals, Holding(former)

    def _become(self, ids: Array, weights: Array) -> None:
        ids.flags.writeable = weights.flags.writeable = False
        self.samples = Samples(ids, weights)
        self._cumulative = weights.cumsum() if len(ids) and weights.min() < weights.max() else None

    def pick(self, uniform: Array) -> Array:
        """The samples that draws from [0, 1) select, in proportion to their weights."""
        if self._cumulative is None:
            places = (uniform * len(self.samples)).astype(np.int64)
        else:
            places = self._cumulative.searchsorted(uniform * self._cumulative[-1], side="right")
        return np.asarray(self.samples.ids.take(places, mode="clip"))
