"""Finding the loss and the metrics of a `Task` that belong with each node's copy of the model."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from fleetlearn.learning.metrics import Metric
from fleetlearn.learning.modules.bound_code import BoundCode
from fleetlearn.learning.modules.model_functions import ModelFunction
from fleetlearn.learning.modules.module_copy import copy_module
from fleetlearn.learning.modules.module_state import compute_fingerprint
from fleetlearn.learning.modules.object_graph import ObjectGraph
from fleetlearn.tasks.own.description import Task

LOSS_NAME = "loss"


def bind_functions(task: Task, is_loss_stateful: bool) -> tuple[Task, dict[str, Any]]:
    """Return `task` with a `ModelFunction` in place of each such function, and those functions by name."""
    code = BoundCode(ObjectGraph(task.model))
    functions = {name: metric.count if isinstance(metric, Metric) else metric for name, metric in task.metrics.items()}
    bound = {name: function for name, function in functions.items() if code.reaches_state(function)}
    metrics = dict(task.metrics)
    for name, metric in task.metrics.items():
        if name in bound:
            function = ModelFunction(name)
            metrics[name] = replace(metric, count=function) if isinstance(metric, Metric) else function
    if not (is_loss_stateful or code.reaches_state(task.loss)):
        return replace(task, metrics=metrics), bound
    return replace(task, loss=ModelFunction(LOSS_NAME), metrics=metrics), bound | {LOSS_NAME: task.loss}


def is_stateful(loss: Any, outputs: Any, targets: Any) -> bool:
    """Return True if calling a copy of `loss` changes it, as a warm-up counter or a running centre does."""
    holder = nn.Module()
    vars(holder)["function"] = loss
    holder = copy_module(holder)
    fingerprint = compute_fingerprint(holder)
    with suppress(Exception):  # Creating the loss reports this error.
        vars(holder)["function"](outputs, targets)
    return fingerprint != compute_fingerprint(holder)
