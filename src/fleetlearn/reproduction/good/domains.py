"""Image sets of different kinds, dealt to roadside units as one data set."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.tasks import splits
from fleetlearn.tasks.classify.dataset import Dataset

SIDE = 32
_MOST_TESTS = 1000


def deal(domains: Sequence[Dataset], units: Sequence[int], most_samples: int, seed: int) -> dict[str, Array]:
    """The arrays of a `.npz`, in which so many units, in order, hold each domain.

    Each domain keeps its commonest classes, as many as the one with fewest has, and all units train on equally many.
    """
    random, classes = np.random.default_rng(seed), min(len(np.unique(domain.y)) for domain in domains)
    parts = []
    for domain, count in zip(domains, units, strict=True):
        kept = np.sort(np.argsort(-np.bincount(domain.y), kind="stable")[:classes])
        train, test = (np.flatnonzero(np.isin(domain.y, kept) & (domain.is_test == held)) for held in (False, True))
        if domain.x.ndim != 4 or min(len(train), len(test)) < count:
            raise InputError(f"--data: give image sets, each with at least {count} training and {count} test images.")
        owners = [splits.iid(domain.track[rows], count, random) for rows in (train, test)]
        parts += [(domain, kept, train[owners[0] == unit], test[owners[1] == unit]) for unit in range(count)]
    each = min(most_samples, *(len(train) for _, _, train, _ in parts))
    columns = []
    for unit, (domain, kept, train, test) in enumerate(parts):
        rows = np.append(random.permutation(train)[:each], random.permutation(test)[:_MOST_TESTS])
        labels = kept.searchsorted(domain.y[rows])
        columns.append((_pixels(domain.x[rows]), labels, domain.is_test[rows], np.full(len(rows), unit)))
    return dict(zip(("x", "y", "split", "node"), map(np.concatenate, zip(*columns, strict=True)), strict=True))


def true_groups(units: Sequence[int]) -> list[list[int]]:
    return [list(range(end - count, end)) for count, end in zip(units, np.cumsum(units).tolist(), strict=True)]


def settings(data: Path, units: Sequence[int]) -> dict[str, object]:
    """What makes the `roadside` scenario learn a dealt data set."""
    return {"world.rsus": sum(units), "task": {"name": "classify", "data": data, "split": "given"}}


def _pixels(images: Array) -> Array:
    """As uint8 RGB of one size."""
    planes = torch.from_numpy(images[..., :3]).permute(0, 3, 1, 2).float()
    if images.dtype != np.uint8:
        planes = 255 * (planes - planes.min()) / (planes.max() - planes.min())
    planes = functional.interpolate(planes, SIDE, mode="bilinear", antialias=True)
    return planes[:, np.arange(3) % planes.shape[1]].round().byte().permute(0, 2, 3, 1).contiguous().numpy()
