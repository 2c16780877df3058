"""Feature standardisation from the samples that a node has trained on, in a form that survives merging."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from fleetlearn.arrays import Array

# Relative to the mean, a smaller deviation is float32's rounding error.
_MAX_CONSTANT_DEVIATION = 1e-6


class RunningStandardise(nn.Module):
    """Standardises by the cumulative mean and deviation of all training batches. The buffers are sent and merged.

    `mass` is 0 before the first batch and 1 after each. A merge with an untrained model scales `mean`, `deviation` and
    `mass` alike, so dividing by `mass` undoes it. `offset` only keeps float32 precise, and cancels in the result.
    """

    mean: Tensor
    deviation: Tensor
    mass: Tensor
    batch_count: Tensor
    offset: Tensor | None

    def __init__(self, shape: tuple[int, ...], offset: Array | None = None) -> None:
        super().__init__()
        for name, size in {"mean": shape, "deviation": shape, "mass": (1,), "batch_count": (1,)}.items():
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("offset", None if offset is None else torch.from_numpy(np.array(offset, np.float64)))

    def forward(self, features: Tensor) -> Tensor:
        if self.offset is not None:
            features = (features - self.offset).float()
        mean, deviation = _divide_by_mass(self.mean, self.deviation, self.mass)
        if self.training:
            mean, deviation = self._add_batch(features.detach(), mean, deviation)
        return (features - mean) / _get_divisor(mean, deviation)

    def _add_batch(self, features: Tensor, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
        """Pool the batch with the given statistics, and store and return the result."""
        count = self.batch_count.clamp_min(0) + 1
        rate, (batch_deviation, batch_mean) = 1 / count, torch.std_mean(features, dim=0, correction=0)
        shift = batch_mean - mean
        deviation = torch.hypot(
            (1 - rate).sqrt() * torch.hypot(deviation, rate.sqrt() * shift), rate.sqrt() * batch_deviation
        )
        mean = mean + rate * shift
        self.mean.copy_(mean)
        self.deviation.copy_(deviation)
        self.mass.fill_(1)
        self.batch_count.copy_(count)
        return mean, deviation


def get_fixed_statistics(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the `mean` and `deviation` with which `Standardise` equals a `RunningStandardise` in this `state`."""
    mean, deviation = _divide_by_mass(state["mean"], state["deviation"], state["mass"])
    return {"mean": mean, "deviation": _get_divisor(mean, deviation)}


def _divide_by_mass(mean: Tensor, deviation: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    divisor = mass.where(mass != 0, 1)
    return mean / divisor, (deviation / divisor).abs()


def _get_divisor(mean: Tensor, deviation: Tensor) -> Tensor:
    """Map a feature that has never varied to 0, since its scale is unknown and its weights are untrained."""
    return deviation.where(deviation > _MAX_CONSTANT_DEVIATION * mean.abs(), torch.finfo(torch.float32).max)
