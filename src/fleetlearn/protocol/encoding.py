"""Messages and remembered state as JSON values beside named tensors, which is what safetensors can hold."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fleetlearn.learning.compression import Sparse
from fleetlearn.learning.samples import Samples

MAX_DEPTH = 32

type Forms = Mapping[type, tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]]
"""For types that are to take another form than the usual: what gives a value's parts, and what joins them."""


def flatten(
    value: Any, tensors: dict[str, Tensor], depth: int = 0, *, forms: Forms | None = None, copy: bool = True
) -> Any:
    """A JSON value in which each container is `[kind, parts...]`. The tensors are added to `tensors`."""
    if depth > MAX_DEPTH:
        raise TypeError(f"A value nests at most {MAX_DEPTH} deep.")

    def kind(name: str, *parts: Any) -> list[Any]:
        return [name, *(flatten(part, tensors, depth + 1, forms=forms, copy=copy) for part in parts)]

    if forms and type(value) in forms:
        return kind(type(value).__name__, *forms[type(value)][0](value))
    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case Tensor():
            value = value.detach().clone(memory_format=torch.contiguous_format) if copy else value.detach().contiguous()
            tensors[name := str(len(tensors))] = value
            return ["tensor", name]
        case np.ndarray():
            return kind("array", torch.tensor(np.ascontiguousarray(value)))
        case Sparse():
            return kind("sparse", value.values, value.kept)
        case Samples():
            return kind("samples", value.ids, value.weights)
        case Mapping():
            return kind("dict", *(part for pair in value.items() for part in pair))
        case tuple() if hasattr(value, "_fields"):
            return kind("named", type(value).__name__, *value)
        case list() | tuple() | set():
            return kind("list" if isinstance(value, list) else "tuple" if isinstance(value, tuple) else "set", *value)
    raise TypeError(f"Only tensors, arrays, samples and plain values can be stored, not {type(value).__name__}.")


def rebuild(flat: Any, tensors: Mapping[str, Tensor], named: Mapping[str, type], forms: Forms | None = None) -> Any:
    """Undo `flatten`. A named tuple that is not among the `named` becomes a plain one."""
    if not isinstance(flat, list):
        return flat
    joiners = {kind.__name__: join for kind, (_, join) in (forms or {}).items()}
    match [flat[0], *(rebuild(part, tensors, named, forms) for part in flat[1:])]:
        case [name, *parts] if name in joiners:
            return joiners[name](*parts)
        case ["tensor", name]:
            return tensors[name]
        case ["array", tensor]:
            return tensor.numpy()
        case ["sparse", values, kept]:
            return Sparse(values, kept)
        case ["samples", ids, weights]:
            return Samples(ids, weights)
        case ["dict", *parts]:
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case ["named", name, *parts]:
            return named[name](*parts) if name in named else tuple(parts)
        case ["list", *parts]:
            return parts
        case ["tuple", *parts]:
            return tuple(parts)
        case ["set", *parts]:
            return set(parts)
    raise ValueError(f"{flat[0]!r} is not a kind of value.")


def named_tuples(*kinds: type) -> dict[str, type]:
    """Those that the files of these classes and of their bases define or import."""
    modules = [sys.modules.get(base.__module__) for kind in kinds for base in reversed(kind.__mro__)]
    found = (value for module in modules if module for value in vars(module).values() if isinstance(value, type))
    return {value.__name__: value for value in found if issubclass(value, tuple) and hasattr(value, "_fields")}
