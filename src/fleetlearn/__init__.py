"""Collaborative learning among vehicles and roadside units, over real encounters."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fleetlearn.allocation.camera import Camera
    from fleetlearn.allocation.plan import Plan, allocate
    from fleetlearn.api import (
        compare,
        drive,
        enrol,
        export,
        init,
        list_methods,
        load,
        rehearse,
        revoke,
        run,
        run_node,
        tidy,
        write_report,
    )
    from fleetlearn.errors import InputError
    from fleetlearn.experiment.results import Result
    from fleetlearn.fleet_table import read_fleet
    from fleetlearn.inspection import inspect
    from fleetlearn.learning.batch import Batch
    from fleetlearn.learning.compression import Sparse
    from fleetlearn.learning.fdbd import Fdbd
    from fleetlearn.learning.metrics import Metric
    from fleetlearn.learning.quantisation import Quantised
    from fleetlearn.learning.samples import Samples
    from fleetlearn.node import Link, LinkError, Method, Node, next_round
    from fleetlearn.radio.beacon import Beacon
    from fleetlearn.reproduction.study import reproduce
    from fleetlearn.tasks.own.description import Fleet, Task

__all__ = [
    "Batch",
    "Beacon",
    "Camera",
    "Fdbd",
    "Fleet",
    "InputError",
    "Link",
    "LinkError",
    "Method",
    "Metric",
    "Node",
    "Plan",
    "Quantised",
    "Result",
    "Samples",
    "Sparse",
    "Task",
    "allocate",
    "compare",
    "drive",
    "enrol",
    "export",
    "init",
    "inspect",
    "list_methods",
    "load",
    "next_round",
    "read_fleet",
    "rehearse",
    "reproduce",
    "revoke",
    "run",
    "run_node",
    "tidy",
    "write_report",
]
_HOMES = {
    "allocation.camera": ("Camera",),
    "allocation.plan": ("Plan", "allocate"),
    "errors": ("InputError",),
    "experiment.results": ("Result",),
    "fleet_table": ("read_fleet",),
    "inspection": ("inspect",),
    "learning.batch": ("Batch",),
    "learning.compression": ("Sparse",),
    "learning.fdbd": ("Fdbd",),
    "learning.metrics": ("Metric",),
    "learning.quantisation": ("Quantised",),
    "learning.samples": ("Samples",),
    "node": ("Link", "LinkError", "Method", "Node", "next_round"),
    "radio.beacon": ("Beacon",),
    "reproduction.study": ("reproduce",),
    "tasks.own.description": ("Fleet", "Task"),
}
"""Of the names that are not in `api`."""

if not os.access(__path__[0], os.W_OK):
    import_module("fleetlearn.cache_location").redirect_numba_cache()


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, so nothing is imported until it is asked for.
    if name not in __all__:
        raise AttributeError(f"module 'fleetlearn' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), "api")
    return getattr(import_module(f"fleetlearn.{home}"), name)


def __dir__() -> list[str]:
    return __all__
