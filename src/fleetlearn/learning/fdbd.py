"""fDBD (Liu and Qin, ICML 2024): how familiar an input is, by its distance to a classifier's decision boundaries."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fleetlearn.errors import InputError
from fleetlearn.learning.pytree import call_model

BATCH_SIZE = 256


class Features(NamedTuple):
    """What a classifier makes of some samples."""

    values: Tensor
    """The inputs of its last linear layer."""
    margins: Tensor
    """For each sample, the sum of its distances to the boundaries between its predicted class and the others."""

    def first(self, count: int) -> Features:
        return Features(self.values[:count], self.margins[:count])

    def scores(self, mean: Tensor) -> Tensor:
        """The higher, the more a sample is like the data whose mean feature this is."""
        return self.margins / (self.values - mean).square().sum(1).sqrt().clamp_min(1e-8)


class Fdbd:
    """Scores inputs by how like `training_inputs` they are, under a classifier that ends in an `nn.Linear`."""

    def __init__(self, model: nn.Module, training_inputs: Tensor) -> None:
        self.model = model
        self.mean = self._features(training_inputs).values.mean(0)

    def scores(self, inputs: Tensor) -> Tensor:
        """One for each input. Those out of the training distribution score lower."""
        return self._features(inputs).scores(self.mean)

    def _features(self, inputs: Tensor) -> Features:
        return features(self.model, ((batch,) for batch in inputs.split(BATCH_SIZE)))


@torch.no_grad()
def features(model: nn.Module, batches: Iterable[tuple[Tensor, ...]]) -> Features:
    """The model runs in evaluation mode, and is left as it was."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        parts = [_features_of_batch(model, batch) for batch in batches]
    finally:
        for layer, training in modes.items():
            layer.training = training
    return Features(*map(torch.cat, zip(*parts, strict=True)))


def _features_of_batch(model: nn.Module, inputs: tuple[Tensor, ...]) -> Features:
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def keep(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((layer, arguments[0], output.clone()))  # a ReLU may change it in place

    hooks = [layer.register_forward_hook(keep) for layer in model.modules() if isinstance(layer, nn.Linear)]
    try:
        logits = call_model(model, inputs)
    finally:
        for hook in hooks:
            hook.remove()
    if not (calls and _are_logits(logits, calls[-1][2])):
        raise InputError(
            "fDBD needs a classifier whose output is that of its last nn.Linear, with a logit for each of two or "
            f"more classes, and {type(model).__name__}'s is not. End the model with that layer, without a softmax."
        )
    head, values, _ = calls[-1]
    assert isinstance(head, nn.Linear)
    best, predicted = logits.max(1)
    apart = torch.cdist(head.weight[predicted], head.weight, compute_mode="donot_use_mm_for_euclid_dist")
    return Features(values.flatten(1), ((best[:, None] - logits) / apart.clamp_min(1e-30)).sum(1))


def _are_logits(output: object, last: Tensor) -> bool:
    return (
        isinstance(output, Tensor)
        and output.ndim == 2
        and output.shape[1] > 1
        and output.numel() == last.numel()
        and torch.allclose(output.flatten(), last.flatten(), rtol=0, atol=0, equal_nan=True)
    )
