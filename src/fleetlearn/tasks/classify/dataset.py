"""Labelled samples, and which of them are held out."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.learning.problem import Columns

HELD_OUT_SHARE = 0.2
MAX_CLASSES = 10_000


@dataclass(frozen=True)
class Dataset:
    x: Array
    """N x H x W x C images, as uint8 pixels or floats, or float32, float64 or int64 values of any other shape."""
    y: Array
    class_names: list[str]
    is_test: Array
    track: Array
    """Samples with one track number show the same object, and are never parted."""
    node: Array | None = None
    """Each sample's owner, or -1."""
    stored_x: Array | None = None
    """Features or series with the type and shape that the file gave them, before `x` was rounded or scaled."""
    label_values: Array | None = None
    """The integer label of each class in the file."""
    feature_names: tuple[str, ...] = ()

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def input_shape(self) -> tuple[int, ...]:
        shape = self.x.shape[1:]
        return (shape[2], *shape[:2]) if len(shape) == 3 else shape


@dataclass(frozen=True)
class LabelledStore:
    x: Array
    rows: Array
    groups: Array

    @classmethod
    def of(cls, data: Dataset, chosen: Array) -> LabelledStore:
        return cls(data.x, np.flatnonzero(chosen), data.y[chosen])

    @property
    def sample_bytes(self) -> int:
        return int(self.x[0].nbytes) + 4

    def batch(self, ids: Array, seed: int | None = None) -> tuple[tuple[Tensor, ...], Tensor]:
        inputs = torch.from_numpy(self.x).index_select(0, torch.from_numpy(self.rows[ids]))
        return _decode_samples(inputs, torch.from_numpy(self.groups[ids]))

    def get_columns(self) -> Columns:
        return Columns((torch.from_numpy(self.x[self.rows]), torch.from_numpy(self.groups)), _decode_samples)


def _decode_samples(inputs: Tensor, labels: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    if inputs.dtype == torch.uint8:
        inputs = inputs.float().mul_(1 / 255)
    return (inputs.permute(0, 3, 1, 2) if inputs.ndim == 4 else inputs,), labels


def hold_out(y: Array, track: Array) -> Array:
    """A fifth of each class's tracks. The same for every seed, so that all runs share one test set."""
    random = np.random.default_rng(0)
    tracks, first = np.unique(track, return_index=True)
    held = []
    for label in np.unique(y):
        own = random.permutation(tracks[y[first] == label])
        held.append(own[: max(round(HELD_OUT_SHARE * len(own)), len(own) > 1)])
    return np.isin(track, np.concatenate(held))
