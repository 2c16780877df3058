"""One of the paper's figures, made again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fleetlearn.allocation.camera import Camera
from fleetlearn.allocation.fleets import COVERAGE_M, table_two_fleet
from fleetlearn.allocation.plan import fleet_problem
from fleetlearn.allocation.problem import Problem
from fleetlearn.arrays import Array
from fleetlearn.defaults import MAX_BLUR_PX, MAX_UPLOAD_J, WEIGHT
from fleetlearn.report.charts import LOG_SCALE, figure, line

_SCALES: dict[str, dict[str, Any]] = {"linear": {}, "log": LOG_SCALE, "decades": {"type": "log"}}


@dataclass(frozen=True)
class Figure:
    name: str
    paper: str
    """What the paper's text says it shows."""
    ours: str
    holds: bool | None
    axes: tuple[str, str]
    x: Sequence[float] | Sequence[str]
    series: dict[str, list[Any]]
    x_scale: str = "linear"
    y_scale: str = "linear"

    def chart(self) -> dict[str, Any]:
        kind = {"type": "bar"} if isinstance(self.x[0], str) else {}
        traces = [
            line(name, number) | {"x": self.x, "y": ys} | kind for number, (name, ys) in enumerate(self.series.items())
        ]
        x_axis, y_axis = (
            {"title": {"text": title}, "automargin": True} | _SCALES[scale]
            for title, scale in zip(self.axes, (self.x_scale, self.y_scale), strict=True)
        )
        return figure(self.name, traces, x_axis, y_axis) | {"note": f"The paper: {self.paper} Here: {self.ours}"}


def able_fleet(random: np.random.Generator, least: int) -> tuple[dict[str, Array], Problem, Array]:
    """The next of Table II's fleets in which so many can take part, its problem, and those who can."""
    while True:
        fleet = table_two_fleet(random)
        problem, able = able_of(fleet, COVERAGE_M)
        if len(able) >= least:
            return fleet, problem, able


def able_of(fleet: dict[str, Array], coverage_m: float) -> tuple[Problem, Array]:
    problem = fleet_problem(fleet, coverage_m, MAX_UPLOAD_J, WEIGHT, WEIGHT)
    is_sharp = Camera().blur_px(fleet["speed_mps"]) <= MAX_BLUR_PX
    return problem, np.flatnonzero(is_sharp & (problem.most_iterations() > 0))
