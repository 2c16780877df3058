"""A user's metrics in the trainer's terms, as one sample batch shows them to behave."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fleetlearn.learning.concatenation import find_sample_axes
from fleetlearn.learning.loss import Loss, align_targets
from fleetlearn.learning.metrics import DatasetMetric, Metric, divide_sums, sum_terms
from fleetlearn.learning.pytree import list_tensors
from fleetlearn.tasks.own import losses


def create_metric(
    function: Any, outputs: Any, targets: Any, sample_count: int, ignore_index: int | None
) -> Metric | DatasetMetric:
    """A function that returns one number for a batch is computed on the whole test set. Each is tried on this batch."""
    if all(hasattr(function, name) for name in ("update", "compute")):
        function = partial(_compute_stateful_metric, function)
    if not isinstance(function, Metric):
        if "reduction" in (options := losses.get_options(function)):
            function, ignore_index = losses.disable_reduction(function), options.get("ignore_index", ignore_index)
        values = _call_aligned(function, outputs, targets)
        if not isinstance(values, Tensor) or not values.ndim:
            float(values)
            return DatasetMetric(partial(_call_aligned, function), find_sample_axes((outputs, targets), sample_count))
        function = _create_mean_metric(Loss(function, ignore_index=ignore_index))
    metric: Metric = function
    float(metric.score(metric.count(outputs, targets).double()))
    return metric


def get_defaults(function: Any, outputs: Any, targets: Any, loss: Loss) -> dict[str, Any]:
    """Return accuracy where the targets are classes, and the mean absolute error under the default regression loss."""
    if function is losses.compute_squared_errors:
        return {"mean_absolute_error": lambda outputs, targets: losses.compute_errors(outputs, targets).abs()}
    logits = losses.get_logits(outputs)
    has_labels = isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point()
    has_logits = isinstance(logits, Tensor) and logits.ndim == 2 and logits.shape[1] > 1
    if function is losses.compute_cross_entropy or (has_labels and has_logits and len(logits) == len(targets)):
        return {"accuracy": Metric(partial(_count_hits, loss.ignore_index), divide_sums)}
    return {}


def _create_mean_metric(measure: Loss) -> Metric:
    by_device = {"cpu": measure}

    def count(outputs: Any, targets: Any) -> Tensor:
        device = next((tensor.device.type for tensor in list_tensors(outputs)), "cpu")
        if device not in by_device:
            by_device[device] = measure.to_device(device)
        targets = align_targets(outputs, targets)
        values = by_device[device].function(outputs, targets)
        return sum_terms(measure.split_values(values, targets, len(values)))

    return Metric(count, divide_sums)


def _count_hits(ignore_index: int | None, outputs: Any, labels: Tensor) -> Tensor:
    """Return the counts of hits and of labels. A label that is no class, such as 255, counts in neither."""
    logits, labels = losses.get_logits(outputs), labels.long()
    is_counted = (labels >= 0) & (labels < logits.shape[1]) & (labels != ignore_index)
    return torch.stack([((logits.argmax(1) == labels) & is_counted).sum(), is_counted.sum()])


def _call_aligned(function: Any, outputs: Any, targets: Any) -> Any:
    return function(outputs, align_targets(outputs, targets))


def _compute_stateful_metric(metric: Any, outputs: Any, targets: Any) -> float:
    """Run an object with the interface of TorchMetrics. Of several results, such as COCO's mAPs, return the first."""
    metric = copy.deepcopy(metric)
    logits = losses.get_logits(outputs)
    metric.update(outputs if logits is None else logits, targets)
    result = metric.compute()
    return float(next(iter(result.values())) if isinstance(result, Mapping) else result)
