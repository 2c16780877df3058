"""A user's loss in the trainer's terms, as one sample batch shows it to behave."""

import copy
import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fleetlearn.errors import InputError
from fleetlearn.learning.loss import DEFAULT_IGNORE_INDEX, Loss, normalise_weights


def create_loss(function: Any, outputs: Any, targets: Any, sample_count: int) -> Loss:
    """Use the unreduced form of `function` for each sample's terms, if they reproduce its value on this batch."""
    options = get_options(function)
    loss = Loss(partial(_sum_losses, function), ignore_index=options.get("ignore_index", DEFAULT_IGNORE_INDEX))
    terms = loss.compute_terms(outputs, targets, sample_count)
    if terms.is_per_sample:
        return loss
    if (reduction := options.get("reduction")) in ("mean", "sum", "batchmean"):
        weight = options.get("weight")
        for class_weights in (weight, None) if isinstance(weight, Tensor) else (None,):
            split = replace(
                loss, unreduced=disable_reduction(function), reduction=reduction, class_weights=class_weights
            )
            if _reproduces_total(split, outputs, targets, sample_count):
                return split
    has_labels = isinstance(targets, Tensor) and targets.dtype == torch.int64 and targets.shape[:1] == (sample_count,)
    is_masked = has_labels and bool((targets == loss.ignore_index).any())
    return replace(loss, is_per_sample=False, is_mean_over_labels=is_masked)


def get_default_loss(targets: object) -> Callable[..., Tensor]:
    if not isinstance(targets, Tensor):
        raise InputError(
            f'task.name: the targets are a {type(targets).__name__}, so give the task a loss, or loss="model" if the '
            "model takes the targets and returns its loss."
        )
    return compute_squared_errors if targets.is_floating_point() else compute_cross_entropy


def get_model_loss(outputs: Any, _targets: Any = None) -> Tensor:
    """Return a model's own loss: its output's `loss` entry or first scalar item, or the sum of a dict of scalars."""
    loss = outputs.get("loss", outputs) if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs)
    if isinstance(loss, tuple) and loss:
        loss = next((item for item in loss if isinstance(item, Tensor) and not item.ndim), loss[0])
    parts = list(loss.values()) if isinstance(loss, Mapping) else [loss]
    max_ndim = 0 if isinstance(loss, Mapping) else 1
    if not parts or not all(isinstance(part, Tensor) and part.ndim <= max_ndim for part in parts):
        raise InputError(
            f"task.name: the model's output, a {type(outputs).__name__}, holds no loss. Return a scalar, a dict of "
            "scalars or an object with a `loss`, or give the task a loss function."
        )
    total: Tensor = sum(parts[1:], parts[0])
    return total


def _sum_losses(function: Any, outputs: Any, targets: Any) -> Tensor:
    result = function(outputs, targets)
    if isinstance(result, Mapping):
        return get_model_loss(result)
    if not isinstance(result, Tensor):
        raise InputError(f"task.name: the loss returns a {type(result).__name__}. Return a tensor, without .item().")
    return result


def _reproduces_total(loss: Loss, outputs: Any, targets: Any, sample_count: int) -> bool:
    try:
        terms = loss.compute_terms(outputs, targets, sample_count)
    except IndexError, RuntimeError, ValueError:  # A custom loss may take `reduction` or `weight` in another sense.
        return False
    weights = terms.weights if loss.reduction == "sum" else normalise_weights(terms.weights)
    total = loss.compute_total(outputs, targets, sample_count).float().nan_to_num()
    return terms.is_per_sample and torch.allclose((terms.values * weights).sum().nan_to_num(), total, rtol=1e-4, atol=0)


def get_options(function: Any) -> dict[str, Any]:
    """Return a module's attributes and buffers, or the default values of a function's parameters."""
    if isinstance(function, nn.Module):
        return vars(function) | function._buffers
    if not inspect.isfunction(function.func if isinstance(function, partial) else function):
        return {}
    # Annotations may name what only a type checker imports.
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


def disable_reduction(function: Any) -> Any:
    if not isinstance(function, nn.Module):
        return partial(function, reduction="none")
    unreduced = copy.copy(function)
    vars(unreduced)["reduction"] = "none"
    return unreduced


def get_logits(outputs: Any) -> Any:
    """Return the `logits` entry of `outputs`, or the item beside the loss in a pair, or else `outputs`."""
    if type(outputs) is tuple and len(outputs) == 2 and all(isinstance(item, Tensor) for item in outputs):
        return next((outputs[1 - index] for index in (0, 1) if not outputs[index].ndim), outputs)
    return outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)


def compute_cross_entropy(outputs: Any, labels: Tensor, reduction: str = "mean") -> Tensor:
    return functional.cross_entropy(get_logits(outputs), labels.long(), reduction=reduction)


def compute_squared_errors(outputs: Tensor, targets: Tensor) -> Tensor:
    return compute_errors(outputs, targets).square()


def compute_errors(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.shape != targets.shape:
        raise InputError(
            f"task.name: the model gives {tuple(outputs.shape)} for targets of {tuple(targets.shape)}. "
            "Make them alike, give classes as whole numbers, or give the task a loss."
        )
    return outputs - targets
