"""Tensors inside the containers and objects that users' batches and outputs may be."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

from fleetlearn.learning.modules.model_functions import activate_functions

_MAX_DEPTH = 12
_OPAQUE_TYPES = (Tensor, Dataset, torch.nn.Module, type, Enum, FunctionType, ModuleType)


class KeywordInputs(dict[str, Any]):
    """Inputs that the model takes as keyword arguments."""


def call_model(model: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    activate_functions(model)
    return model(**inputs[0]) if isinstance(inputs[0], KeywordInputs) else model(*inputs)


def map_tensors(function: Callable[[Tensor], Any], value: Any, depth: int = 0) -> Any:
    """Return `value` with `function` applied to each tensor. Containers are copied only where a tensor changes."""
    if isinstance(value, Tensor):
        return function(value)
    children = get_children(value, depth)
    mapped = {key: map_tensors(function, child, depth + 1) for key, child in children.items()}
    if all(mapped[key] is child for key, child in children.items()):
        return value
    if isinstance(value, PackedSequence):
        mapped[1] = value.batch_sizes  # PyTorch requires these on the CPU.
    return replace_children(value, mapped)


def iterate_leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if children := get_children(value, depth):
        for child in children.values():
            yield from iterate_leaves(child, depth + 1)
    else:
        yield value


def list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in iterate_leaves(value) if isinstance(leaf, Tensor)]


def move_tensors(value: Any, device: str) -> Any:
    if device == "cpu":
        return map_tensors(Tensor.cpu, value)
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), value)


def get_signature(value: Any) -> tuple[Any, ...]:
    """Return a key that is equal for batches that differ only in the values of their dense tensors."""
    return tuple(
        (leaf.shape, leaf.dtype)
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided
        else leaf
        if leaf is None or isinstance(leaf, int | float | str)
        else object()
        for leaf in iterate_leaves(value)
    )


def stack_trees(trees: Sequence[Any]) -> Any:
    """Stack the tensors of trees with equal signatures along a new leading dimension."""
    columns = zip(*map(list_tensors, trees), strict=True)
    return map_tensors(lambda _tensor: torch.stack(next(columns)), trees[0])


def count_bytes(value: Any) -> int:
    """Return the size of the tensors, arrays and text in `value`. An object that occurs twice counts once."""
    return sum(map(_count_leaf_bytes, {id(leaf): leaf for leaf in iterate_leaves(value)}.values()))


def _count_leaf_bytes(leaf: Any) -> int:
    if isinstance(leaf, Tensor) and leaf.is_nested:
        return count_bytes(leaf.unbind())
    if isinstance(leaf, Tensor) and leaf.layout != torch.strided:
        coordinates = leaf.detach().to_sparse_coo().coalesce()
        return count_bytes([coordinates.indices(), coordinates.values()])
    if isinstance(leaf, Tensor | np.ndarray):
        return int(leaf.nbytes)
    return len(leaf.encode()) if isinstance(leaf, str) else len(leaf) if isinstance(leaf, bytes) else 0


def get_children(value: Any, depth: int) -> dict[Any, Any]:
    if depth > _MAX_DEPTH or isinstance(value, _OPAQUE_TYPES):
        return {}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def replace_children(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        return value._make(children.values()) if hasattr(value, "_make") else type(value)(children.values())
    result = copy.copy(value)
    for key, child in children.items():
        if isinstance(result, dict):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
