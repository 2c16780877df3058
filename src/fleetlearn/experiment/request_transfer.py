"""Serialising a `RunRequest` together with the process state that a forked child would inherit."""

import io
import logging
import pickle
import random
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from fleetlearn import plugins
from fleetlearn.experiment.local_runs import RunRequest
from fleetlearn.experiment.paths import references
from fleetlearn.experiment.pickling import dump_by_value


def serialise_request(request: RunRequest) -> bytes:
    entries = (entry for run in request.runs for entry in (run.entry, *run.entry.of_groups.values()))
    methods = (entry.given for entry in entries if isinstance(entry.given, str) and plugins.source_file(entry.given))
    scenarios = {id(run.scenario): run.scenario for run in request.runs}.values()
    names = {name for scenario in scenarios for _, name in references(scenario)}
    buffer = io.BytesIO()
    pickle.dump((_ProcessState(), list(dict.fromkeys(methods))), buffer)
    dump_by_value((request, {name: plugins.held[name] for name in names & plugins.held.keys()}), buffer)
    return buffer.getvalue()


def deserialise_request(payload: bytes) -> RunRequest:
    """Also restore the sender's process state, and its `plugins.held` objects."""
    buffer = io.BytesIO(payload)
    state, method_references = pickle.load(buffer)
    state.restore_settings()
    for reference in method_references:
        plugins.load(reference, "method")  # imports the file under the module name that the pickle refers to
    request, registered_objects = pickle.load(buffer)
    assert isinstance(request, RunRequest)
    plugins.held.update(registered_objects)
    state.restore_generators()
    return request


def _get_log_levels() -> dict[str, int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {logger.name: logger.level for logger in loggers if isinstance(logger, logging.Logger)}


def _get_backend_settings() -> list[tuple[Any, str]]:
    """Return the owner and attribute name of each setting that selects CPU kernels."""
    mkldnn: Any = torch.backends.mkldnn
    precisions = [(owner, "fp32_precision") for owner in (mkldnn.matmul, mkldnn.conv, mkldnn.rnn)]
    return [(mkldnn, "enabled"), (mkldnn, "deterministic"), *precisions]


def _get_generator_states() -> tuple[Any, Any, bytes]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()  # noqa: NPY002


@dataclass(frozen=True)
class _ProcessState:
    argv: list[str] = field(default_factory=lambda: sys.argv)
    log_levels: dict[str, int] = field(default_factory=_get_log_levels)
    disabled_log_level: int = field(default_factory=lambda: logging.root.manager.disable)
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    is_deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)
    is_warn_only: bool = field(default_factory=torch.is_deterministic_algorithms_warn_only_enabled)
    backend_values: list[Any] = field(default_factory=lambda: [getattr(*key) for key in _get_backend_settings()])
    next_hook_id: int = field(default_factory=lambda: RemovableHandle.next_id)
    """Modules key their hooks by these ids, so a reused id would replace a hook."""
    generator_states: tuple[Any, Any, bytes] = field(default_factory=_get_generator_states)

    def restore_settings(self) -> None:
        sys.argv = self.argv
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self.disabled_log_level)
        torch.set_default_dtype(self.default_dtype)
        if self.is_deterministic:  # the call is slow, because it imports the compiler's configuration
            torch.use_deterministic_algorithms(True, warn_only=self.is_warn_only)
        for (owner, name), value in zip(_get_backend_settings(), self.backend_values, strict=True):
            if getattr(owner, name) != value:
                setattr(owner, name, value)
        RemovableHandle.next_id = max(RemovableHandle.next_id, self.next_hook_id)

    def restore_generators(self) -> None:
        python_state, numpy_state, torch_state = self.generator_states
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        torch.set_rng_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))
