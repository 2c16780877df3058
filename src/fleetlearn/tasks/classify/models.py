"""The built-in classifiers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.tasks.classify.standardisation import get_fixed_statistics


def mlp(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), 64), nn.ReLU(), nn.Linear(64, classes))


def cnn(input_shape: tuple[int, ...], classes: int) -> nn.Sequential:
    if len(input_shape) == 1 or min(input_shape[-2:]) < 4:
        raise InputError(
            f"task.model: cnn takes images of at least 4 x 4, not samples of shape {input_shape}. Use mlp."
        )
    if len(input_shape) == 2:
        return nn.Sequential(nn.Unflatten(1, (1, -1)), *cnn((1, *input_shape), classes))
    channels, height, width = input_shape
    return nn.Sequential(
        nn.Conv2d(channels, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * ((height // 2 + 1) // 2) * ((width // 2 + 1) // 2), classes),
    )


class Standardise(nn.Module):
    """Standardises by the fixed mean and deviation of `features`, or by those of the weights that it loads.

    It also loads the state of a `RunningStandardise`.
    """

    offset: Tensor | None

    def __init__(self, features: Array) -> None:
        super().__init__()
        deviation, mean = torch.std_mean(torch.from_numpy(features).double(), dim=0, correction=0)
        self.mean = nn.Parameter(mean.float(), requires_grad=False)
        self.deviation = nn.Parameter(torch.where(deviation > 0, deviation, 1).float(), requires_grad=False)
        self.register_buffer("offset", None)

    def forward(self, features: Tensor) -> Tensor:
        if self.offset is not None:
            features = features - self.offset
        return ((features - self.mean) / self.deviation).to(self.mean.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state = {name.removeprefix(prefix): value for name, value in state_dict.items() if name.startswith(prefix)}
        if state.keys() >= {"mean", "deviation", "mass", "batch_count"}:
            state_dict.update({prefix + name: value for name, value in get_fixed_statistics(state).items()})
            del state_dict[f"{prefix}mass"], state_dict[f"{prefix}batch_count"]
        if "mean" in state:
            self.offset = torch.zeros_like(self.mean, dtype=torch.float64) if "offset" in state else None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
