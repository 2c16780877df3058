"""How a driver's routes ended, as it is stored."""

import math
from typing import Any

from pydantic import BaseModel

TASKS = {
    "straight": "straight",
    "one_turn": "one_turn",
    "empty": "navigation",
    "normal": "navigation",
    "dense": "navigation",
}
"""Each task's kind of route."""
OUTCOMES = ("arrived", "hit_vehicle", "hit_pedestrian", "off_route", "too_slow")
DRIVERS = ("models", "expert", "blind", "untrained")


class DriveScore(BaseModel):
    driver: str
    method: str
    seed: int
    route_seed: int
    density: float
    outcomes: dict[str, list[str]]
    """For each task, how each route ended."""
    replay: dict[str, Any]

    @property
    def name(self) -> str:
        return self.method if self.driver == "models" else self.driver

    def success(self, task: str) -> float:
        return self.outcomes[task].count("arrived") / len(self.outcomes[task])

    def summary(self) -> dict[str, Any]:
        """The five success rates, with their intervals and the causes of failure."""
        return {
            **{task: self.success(task) for task in TASKS},
            **self.model_dump(exclude={"outcomes", "replay"}),
            "routes": len(self.outcomes["empty"]),
            "intervals": {task: wilson_interval(self.success(task), len(self.outcomes[task])) for task in TASKS},
            "failures": {task: {why: self.outcomes[task].count(why) for why in OUTCOMES[1:]} for task in TASKS},
        }


def wilson_interval(rate: float, trials: int) -> tuple[float, float]:
    """The 95% interval of a rate of success."""
    spread = 1.959964**2 / trials
    middle, half = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max(0.0, (middle - half) / (1 + spread)), min(1.0, (middle + half) / (1 + spread))
