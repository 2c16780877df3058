"""The ways in which a data set's arrays can be given to a model, where the file does not settle it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.tasks.classify.dataset import MAX_CLASSES, Dataset
from fleetlearn.tasks.classify.precision import find_offset


def list_input_readings(data: Dataset, is_float32_only: bool) -> Iterator[Dataset]:
    """Yield `data` with each `x` that a user's model may expect, in order of preference.

    Types that keep what float32 would round come first, and then images, unscaled float32 values and int64 indices.
    """
    if (values := data.stored_x) is None:
        yield data
        return
    is_image = data.x.ndim == 4
    is_rounded = not (is_float32_only or is_image or np.array_equal(values, data.x))
    if is_rounded and are_integers(values):
        yield replace(data, x=values.astype(np.int64))
    if is_rounded and find_offset(values) is not None:
        yield replace(data, x=values.astype(np.float64))
    yield data
    if is_image:
        yield replace(data, x=values.astype(np.float32))
    if not (is_float32_only or is_rounded) and are_integers(values):
        yield replace(data, x=values.astype(np.int64))


def are_integers(values: Array) -> bool:
    return values.dtype.kind in "biu" or bool(((values == values.round()) & (abs(values) < 2.0**63)).all())


def use_labels_as_indices(data: Dataset) -> Dataset | None:
    """Return `data` with classes from 0 to its largest label, or None unless its labels are small positive integers."""
    if data.label_values is None or not 0 < data.label_values.min() <= data.label_values.max() < MAX_CLASSES:
        return None
    class_names = list(map(str, range(data.label_values.max() + 1)))
    return replace(data, y=data.label_values[data.y], class_names=class_names, label_values=None)
