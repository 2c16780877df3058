"""A device's samples: each kept once, known by its content, in a fixed number of slots."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.tasks.classify.dataset import LabelledStore

DIGEST_BYTES = 16


def digests_of(x: Array, y: Array) -> list[bytes]:
    return [
        hashlib.blake2b(row.tobytes(), digest_size=DIGEST_BYTES, salt=label.to_bytes(8)).digest()
        for row, label in zip(x, y.tolist(), strict=True)
    ]


class SampleStore:
    """A sample's number is its slot. A new one takes the slot, of those not `in_use`, touched longest ago."""

    def __init__(self, shape: list[int], pixels: bool, classes: int, room: int) -> None:
        """`room` is what the node holds. The other slots are for what a method remembers or is deciding on."""
        self.room = room
        self.slots = slots = 3 * room
        x = np.zeros((slots, *shape), np.uint8 if pixels else np.float32)  # memory that is never written costs none
        self.labelled = LabelledStore(x, np.arange(slots), np.zeros(slots, np.int64))
        self.digests = np.zeros((slots, DIGEST_BYTES), np.uint8)
        self.is_own = np.zeros(slots, bool)
        self.in_use: Callable[[], Array] = lambda: np.empty(0, np.int64)
        self._classes = classes
        self._slots: dict[bytes, int] = {}
        self._touched = np.arange(-slots, 0)
        self._turn = 0

    def add(self, x: Array, y: Array, is_own: bool) -> Array:
        digests = digests_of(x, y)
        self._turn += 1
        self._touched[[self._slots[digest] for digest in digests if digest in self._slots]] = self._turn
        if new := {digest: row for row, digest in enumerate(digests) if digest not in self._slots}:
            self._touched[self.in_use()] = self._turn
            if np.count_nonzero(self._touched < self._turn) < len(new):
                raise ValueError(f"task.storage leaves no room for {len(new)} samples at once")
            slots, rows = np.sort(self._touched.argpartition(len(new) - 1)[: len(new)]), list(new.values())
            for slot, digest in zip(slots.tolist(), new, strict=True):
                self._slots.pop(self.digests[slot].tobytes(), None)
                self._slots[digest], self.digests[slot] = slot, np.frombuffer(digest, np.uint8)
            self.labelled.x[slots], self.labelled.groups[slots] = x[rows], y[rows]
            self._touched[slots], self.is_own[slots] = self._turn, False
        ids = np.array([self._slots[digest] for digest in digests], np.int64)
        self.is_own[ids] |= is_own
        return ids

    def find(self, digests: Array) -> Array:
        """Each one's number, or -1."""
        return np.array([self._slots.get(digest.tobytes(), -1) for digest in digests], np.int64)

    def renumber(self, digests: Array, ids: Array) -> Array:
        """Move those of these samples that it has to these slots. The answer is each old slot's new number."""
        found = self.find(digests)
        movable = (found >= 0) & (ids < self.slots)
        sources, targets, moves = found[movable], ids[movable], np.arange(self.slots)
        moves[sources], moves[np.setdiff1d(targets, sources)] = targets, np.setdiff1d(sources, targets)
        moved = np.flatnonzero(moves != np.arange(len(moves)))
        for column in (self.labelled.x, self.labelled.groups, self.digests, self.is_own, self._touched):
            column[moves[moved]] = column[moved]
        self._slots = {digest: int(moves[slot]) for digest, slot in self._slots.items()}
        return moves

    def contents(self, ids: Array) -> tuple[Tensor, ...]:
        return torch.from_numpy(self.labelled.x[ids]), torch.from_numpy(self.labelled.groups[ids])

    def take_in(self, *contents: Tensor) -> Array:
        x, y = (tensor.numpy() for tensor in contents)
        own = self.labelled.x
        if (x.shape[1:], x.dtype, y.shape, y.dtype) != (own.shape[1:], own.dtype, (len(x),), np.dtype(np.int64)):
            raise ValueError("the samples do not have this task's shape")
        if not (np.isfinite(x).all() and ((y >= 0) & (y < self._classes)).all()):
            raise ValueError("a sample is not finite, or is of no class")
        return self.add(x, y, is_own=False)
