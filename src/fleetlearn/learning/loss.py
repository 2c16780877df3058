"""A task's loss: its value on a batch under the user's own reduction, and its terms for each sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from fleetlearn.learning.modules.module_copy import copy_module
from fleetlearn.learning.pytree import move_tensors

type LossFunction = Callable[[Any, Any], Tensor]
"""Takes the model's outputs and the targets, and returns a scalar or at least one value for each sample."""

DEFAULT_IGNORE_INDEX = -100
_MODE_DEPENDENT_LAYERS = (nn.modules.batchnorm._NormBase, nn.MultiheadAttention)


class LossTerms(NamedTuple):
    """The mean of `values`, weighted by `weights`, is the loss of the samples. Both have one entry for each."""

    values: Tensor
    weights: Tensor
    is_per_sample: bool = True
    """False if the loss gave one number for the batch, which `values` then repeats."""


@dataclass(frozen=True)
class Loss:
    function: LossFunction
    unreduced: LossFunction | None = None
    """`function` with `reduction="none"`, if `reduction` and `class_weights` reproduce `function` from it."""
    reduction: Literal["mean", "sum", "batchmean"] = "mean"
    class_weights: Tensor | None = None
    ignore_index: int | None = None
    needs_training_mode: bool = False
    """Whether the model's outputs suit `function` only in training mode, as those of torchvision's detectors."""
    is_per_sample: bool = True
    """False if it has no terms for each sample in evaluation."""
    is_mean_over_labels: bool = False
    """Whether a batch's one number is weighted by its labels other than `ignore_index`, and not by its samples."""
    remove_targets: Callable[[tuple[Any, ...]], tuple[Any, ...]] | None = None
    """Maps the model's arguments to those for prediction, if it returns only a loss when it gets the targets."""

    def compute_total(self, outputs: Any, targets: Any, sample_count: int) -> Tensor:
        """Return the scalar that an ordinary training loop would call `backward` on."""
        values = self.function(outputs, align_targets(outputs, targets))
        if not values.ndim:
            return values
        if self._get_label_mask(values, targets) is None:
            return values.mean()
        terms = self.split_values(values, targets, sample_count)
        return (terms.values * normalise_weights(terms.weights)).sum()

    def compute_terms(self, outputs: Any, targets: Any, sample_count: int) -> LossTerms:
        targets = align_targets(outputs, targets)
        return self.split_values((self.unreduced or self.function)(outputs, targets), targets, sample_count)

    def split_values(self, values: Tensor, targets: Any, sample_count: int) -> LossTerms:
        values = values.float()
        ones = torch.ones(sample_count, device=values.device)
        if not values.ndim or len(values) != sample_count:
            weights = (targets != self.ignore_index).reshape(sample_count, -1).sum(1) if self.is_mean_over_labels else 1
            return LossTerms(values.mean().expand(sample_count), ones * weights, is_per_sample=False)
        mask, values = self._get_label_mask(values, targets), values.reshape(sample_count, -1)
        if self.reduction != "mean":
            return LossTerms(values.sum(1), ones)
        if mask is None:
            return LossTerms(values.mean(1), ones * values.shape[1])
        label_weights = mask if self.class_weights is None else self.class_weights[targets.long() * mask] * mask
        weights = label_weights.reshape(sample_count, -1).sum(1).float()
        sums = values.where(mask.reshape(sample_count, -1), 0).sum(1)
        return LossTerms(sums / weights.where(weights != 0, 1), weights)

    def to_device(self, device: str) -> Loss:
        functions = {name: _move_function(getattr(self, name), device) for name in ("function", "unreduced")}
        return replace(self, class_weights=move_tensors(self.class_weights, device), **functions)

    def _get_label_mask(self, values: Tensor, targets: Any) -> Tensor | None:
        """Return which of `values` have a label other than `ignore_index`, or None if the targets are not labels."""
        has_labels = isinstance(targets, Tensor) and not targets.is_floating_point() and targets.shape == values.shape
        return targets.long() != self.ignore_index if has_labels and self.ignore_index is not None else None


@contextmanager
def use_loss_mode(module: nn.Module) -> Iterator[None]:
    """Put the containers of `module` in training mode, so that it returns losses. Dropout and BatchNorm stay off."""
    layers = [
        layer
        for layer in module.modules()
        if not layer.training and not isinstance(layer, _MODE_DEPENDENT_LAYERS) and (layer._modules or layer is module)
    ]
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False


def normalise_weights(weights: Tensor) -> Tensor:
    """Scale the last dimension to a sum of 1, unless all its weights are 0."""
    total = weights.sum(-1, keepdim=True)
    return weights / total.where(total != 0, 1)


def align_targets(outputs: Any, targets: Any) -> Any:
    """Reshape targets that differ from the outputs only in dimensions of size 1, which would be broadcast."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)) or outputs.shape == targets.shape:
        return targets
    output_shape, target_shape = ([size for size in tensor.shape if size != 1] for tensor in (outputs, targets))
    return targets.reshape(outputs.shape) if output_shape == target_shape else targets


def _move_function(function: Any, device: str) -> Any:
    """Move the tensors that a module or function holds, such as class weights."""
    if function is None or device == "cpu":
        return function
    holder = nn.Module()
    holder.function = partial(function)  # type: ignore[assignment]
    return copy_module(holder, lambda tensor: tensor.detach().to(device)).function
