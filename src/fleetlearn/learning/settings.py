"""The `[training]` table of a scenario."""

import math
from typing import Literal

from pydantic import Field

from fleetlearn.settings import Settings


class TrainingSettings(Settings):
    optimizer: Literal["adam", "adamw", "sgd"] = Field("adam", description="Each node keeps its own optimiser state")
    learning_rate: float | None = Field(
        None,
        gt=0,
        le=100,
        description="The rate before any decay. Unset, it is 0.004 for the small driving model, and otherwise 0.001",
    )
    momentum: float | None = Field(
        None, ge=0, lt=1, description="SGD's momentum, or Adam's first beta. Unset, it is 0 or 0.9"
    )
    weight_decay: float = Field(0, ge=0, le=100, description="As in PyTorch's optimiser of that name")
    schedule: Literal["decay", "constant", "cosine", "step"] = Field(
        "decay",
        description="decay falls linearly to zero over the second half of the run, and cosine over all of it; "
        "step falls to a tenth at a half and again at three quarters",
    )
    warmup_s: float = Field(0, ge=0, description="Time over which the rate first rises from zero")
    augment: list[Literal["flip", "shift"]] = Field(
        [], description='classify: any of "flip" (mirror half the images) and "shift" (by up to an eighth)'
    )
    batch_size: int = Field(64, ge=1, le=8192, description="Samples in each step, drawn with replacement")
    steps_per_second: float = Field(1.0, gt=0, le=1000, description="Each node's training speed, in simulated time")
    device: Literal["cpu", "cuda", "auto"] = Field(
        "cpu", description="Where the fleet's models are kept and trained; auto is cuda where there is one"
    )
    backend: Literal["auto", "reference"] = Field(
        "auto",
        description="auto takes the fastest backend that agrees with the reference, which is plain PyTorch "
        "on one node at a time",
    )
    precision: Literal["float32", "bfloat16"] = Field(
        "float32", description="bfloat16 runs training steps under autocast. Weights and scores stay in float32"
    )

    @property
    def rate(self) -> float:
        return self.learning_rate or 0.001

    @property
    def model_copies(self) -> int:
        """Of the weights, with the optimiser's state."""
        return 3 if self.optimizer != "sgd" else 1 + bool(self.momentum)

    def rate_share(self, start_s: float, end_s: float, duration_s: float) -> float:
        """The share of the rate for the step that is taken in this time."""
        gone = min(1, start_s / duration_s)
        match self.schedule:
            case "decay":
                share = min(1.0, 2 * (1 - gone))
            case "cosine":
                share = (1 + math.cos(math.pi * gone)) / 2
            case "step":
                share = 0.1 ** ((gone >= 0.5) + (gone >= 0.75))
            case "constant":
                share = 1
        return share * end_s / self.warmup_s if end_s < self.warmup_s else share
