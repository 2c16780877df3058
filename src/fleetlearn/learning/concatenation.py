"""Joining the outputs and targets of several batches into those of one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fleetlearn.learning.loss import DEFAULT_IGNORE_INDEX
from fleetlearn.learning.pytree import get_children, replace_children

type Path = tuple[Any, ...]
type SampleAxes = Mapping[Path, int]
"""The sample dimension of each tensor, and 0 for each list or tuple that has one item for each sample."""


def find_sample_axes(batch: Any, sample_count: int, path: Path = ()) -> SampleAxes:
    """`sample_count` must be unlikely as the size of anything else in `batch`."""
    if isinstance(batch, Tensor):
        return {path: batch.shape.index(sample_count)} if sample_count in batch.shape else {}
    if isinstance(batch, list | tuple) and len(batch) == sample_count:
        return {path: 0}
    children = get_children(batch, len(path)).items()
    return dict(item for key, child in children for item in find_sample_axes(child, sample_count, (*path, key)).items())


def concatenate_batches(batches: Sequence[Any], axes: SampleAxes, path: Path = ()) -> Any:
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Tensor):
        return _concatenate_tensors(batches, axes.get(path, 0)) if first.ndim else sum(batches) / len(batches)
    if isinstance(first, np.ndarray):
        return np.concatenate(batches)
    if isinstance(first, list | tuple) and (path in axes or len(set(map(len, batches))) > 1):
        return type(first)(sample for batch in batches for sample in batch)
    children = [get_children(batch, len(path)) for batch in batches]
    joined = {key: concatenate_batches([each[key] for each in children], axes, (*path, key)) for key in children[0]}
    return replace_children(first, joined) if joined else first


def _concatenate_tensors(tensors: Sequence[Tensor], axis: int) -> Tensor:
    """Pad the other dimensions to their largest size: int64 labels with `DEFAULT_IGNORE_INDEX`, and the rest with 0."""
    max_shape = np.max([tensor.shape for tensor in tensors], 0)
    value = DEFAULT_IGNORE_INDEX if tensors[0].dtype == torch.int64 else 0
    padded = []
    for tensor in tensors:
        gaps = [0 if index == axis else int(gap) for index, gap in enumerate(max_shape - tensor.shape)]
        padding = [size for gap in reversed(gaps) for size in (0, gap)]
        padded.append(functional.pad(tensor, padding, value=value) if any(gaps) else tensor)
    return torch.cat(padded, axis)
