"""Everything that decides how one node trains."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fleetlearn.learning.backends.job import Distortion
from fleetlearn.learning.batch import Objective
from fleetlearn.learning.samples import Holding

TICK_TOLERANCE = 1e-6


@dataclass
class Learner:
    holding: Holding
    objective: Objective
    steps_per_second: float
    learning_rate: float
    batches: np.random.Generator
    dropout: np.random.Generator
    steps_allowed: float = math.inf
    """How many more steps it may take: 0 while it is paused or absent."""
    distort: Distortion | None = None
    steps_taken: int = 0
    loss_total: float = 0
    """The sum of its steps' mean losses, without penalty terms."""
    state: dict[str, Any] = field(default_factory=dict)

    def ticks_by(self, time_s: float) -> int:
        """Its ticks fall at the times k / steps_per_second, from k = 1, so nodes of one speed step together."""
        return math.floor(time_s * self.steps_per_second + TICK_TOLERANCE)
