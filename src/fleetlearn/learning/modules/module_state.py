"""Listing a module's tensors, and detecting changes in them and in its other objects."""

import pickle
import random
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from fleetlearn.learning.modules import object_graph

type Location = tuple[dict[str, Any], str]
"""A module's `_parameters` or `_buffers`, and a key in it."""


def get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and then the buffers, with tied tensors under each of their names."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def get_locations(module: nn.Module) -> dict[str, Location]:
    return {
        f"{path}.{key}".lstrip("."): (table, key)
        for path, layer in module.named_modules(remove_duplicate=False)
        for table in (layer._parameters, layer._buffers)
        for key in table
    }


def are_tensors_equal(first: Tensor, second: Tensor) -> bool:
    """Compare shape, type and values, with NaN equal to NaN."""
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout != torch.strided:
        left, right = (tensor.detach().to_sparse_coo().coalesce() for tensor in (first, second))
        return are_tensors_equal(left.indices(), right.indices()) and are_tensors_equal(left.values(), right.values())
    second = second.to(first.device)
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def compute_fingerprint(module: nn.Module) -> list[Any]:
    """Return a value that changes with any state of `module` other than its parameters and buffers."""
    registered = set(map(id, get_named_tensors(module).values()))
    return [
        describe_object(value)
        for key, value in object_graph.ObjectGraph(module).objects.items()
        if key not in registered
    ]


def describe_object(value: Any) -> tuple[Any, ...]:
    """Return a value that changes with the contents of `value`, but not with those of the objects that it refers to."""
    is_function = isinstance(value, FunctionType)
    children = object_graph.get_closure_values(value) if is_function else object_graph.get_children(value)
    primitives = [child for child in children if isinstance(child, object_graph.PRIMITIVE_TYPES)]
    # A tensor that is replaced by an equal one at this step may be replaced by another at a later step.
    identity = WeakIdRef(value) if isinstance(value, Tensor) else None
    return type(value), identity, len(children), repr(primitives), _hash_contents(value)


def is_plain_data(value: Any) -> bool:
    """Return True for numbers, text, arrays and dense tensors, and for lists, tuples and dicts of them."""
    if type(value) in (list, tuple, dict):
        return all(map(is_plain_data, value.values() if isinstance(value, dict) else value))
    if isinstance(value, Tensor):
        return value.layout == torch.strided
    return value is None or isinstance(value, int | float | str | np.ndarray | np.generic)


def _hash_contents(value: Any) -> int:
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
        value = (
            value.detach()
            .cpu()
            .resolve_conj()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
            .numpy()
        )
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if isinstance(value, np.random.BitGenerator):
        return hash(pickle.dumps(value.state))
    return hash(value.getstate()) if type(value) is random.Random else 0
