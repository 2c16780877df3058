"""Reverting what a run changes in its methods' Python state, so that the next run starts as a forked one would."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import GeneratorType
from typing import Any

import numpy as np
from torch import Tensor

from fleetlearn.experiment.variables import Variable, VariableFinder
from fleetlearn.learning.modules.module_state import are_tensors_equal
from fleetlearn.neighbour_modules import Loader
from fleetlearn.node import Method

_DEFERRED_CHANGES: ContextVar[list[Callable[[], None]] | None] = ContextVar("deferred_changes", default=None)


@contextmanager
def defer_changes() -> Iterator[None]:
    """On exit, apply in order what the isolated runs inside have changed in the caller's own variables."""
    if _DEFERRED_CHANGES.get() is not None:
        yield
        return
    changes: list[Callable[[], None]] = []
    token = _DEFERRED_CHANGES.set(changes)
    try:
        yield
    finally:
        _DEFERRED_CHANGES.reset(token)
        for apply_change in changes:
            apply_change()


@contextmanager
def isolate_state(methods: Iterable[Method]) -> Iterator[None]:
    """On exit, revert all state that `methods` can reach. `defer_changes` reapplies the part that the caller owns."""
    variables = list(VariableFinder({id(method): method for method in methods}.values()).variables.values())
    initial_states, module_names = _save_states(variables), set(sys.modules)
    with defer_changes():
        try:
            yield
        finally:
            changes = _DEFERRED_CHANGES.get()
            assert changes is not None
            # All are read before any is written, because variables overlap, as an array and its view do.
            final_states = [variable.read() for variable in variables]
            for variable, initial, final in zip(variables, initial_states, final_states, strict=True):
                if not _is_unchanged(initial, final):
                    variable.write(initial)
                    if variable.is_callers:
                        changes.append(partial(_apply_change, variable, initial, final))
            for name in sys.modules.keys() - module_names:
                if isinstance(getattr(getattr(sys.modules[name], "__spec__", None), "loader", None), Loader):
                    del sys.modules[name]  # first imported by this run, so the next one imports it again


def _save_states(variables: list[Variable]) -> list[Any]:
    """Return each variable's state. An iterator cannot be rewound, so the run gets one of two `tee` copies of it."""
    states = [variable.read() for variable in variables]
    copies: dict[int, tuple[Any, ...]] = {}
    for variable, state in zip(variables, states, strict=True):
        items = state.items() if isinstance(state, dict) else enumerate(state) if isinstance(state, list) else ()
        if iterators := {key: value for key, value in items if _is_plain_iterator(value)}:
            run_state = state.copy()
            for key, iterator in iterators.items():
                if id(iterator) not in copies:
                    copies[id(iterator)] = *itertools.tee(iterator), iterator
                state[key], run_state[key], _ = copies[id(iterator)]
            variable.write(run_state)
    return states


def _is_plain_iterator(value: object) -> bool:
    """Return False for files, and for generators, whose `send` and `close` a copy would lack."""
    cls = type(value)
    return cls.__module__ in ("itertools", "builtins") and hasattr(cls, "__next__") and cls is not GeneratorType


def _is_unchanged(initial: Any, final: Any) -> bool:
    """Compare the items of a container by identity, and any other state by value."""
    if isinstance(initial, dict):
        return list(initial) == list(final) and all(map(operator.is_, initial.values(), final.values(), strict=True))
    if isinstance(initial, list):
        return len(initial) == len(final) and all(map(operator.is_, initial, final, strict=True))
    return _are_values_equal(initial, final)


def _are_values_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return _are_values_equal(tuple(first.items()), tuple(second.items()))
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_are_values_equal, first, second, strict=True))
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    return are_tensors_equal(first, second) if isinstance(first, Tensor) else bool(first == second)


def _apply_change(variable: Variable, initial: Any, final: Any) -> None:
    variable.write(_merge_states(variable.read(), initial, final))


def _merge_states(current: Any, initial: Any, final: Any) -> Any:
    """Return `current` with the change from `initial` to `final`. Added items accumulate, and assignments replace."""
    if isinstance(final, list) and _is_unchanged(initial, final[: len(initial)]):
        return current + final[len(initial) :]
    if isinstance(final, set):
        return (current - (initial - final)) | (final - initial)
    if not isinstance(final, dict):
        return final
    merged = current.copy()
    for key in initial.keys() - final.keys():
        merged.pop(key, None)
    for key, value in final.items():
        if key not in initial and type(value) is type(merged.get(key)) and isinstance(value, list | set | dict):
            if value is not merged[key]:  # each run created its own container under this key, as a defaultdict does
                merged[key] = _merge_states(merged[key], type(value)(), value)
        elif key not in initial or initial[key] is not value:
            merged[key] = value
    return merged
