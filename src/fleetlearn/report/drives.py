"""The tables of closed-loop scores, and the drives that the page replays."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fleetlearn.closed_loop.scores import OUTCOMES, TASKS, DriveScore, wilson_interval
from fleetlearn.report.statistics import estimate
from fleetlearn.world.scene import COMMANDS, FRAME_S

DRIVE_NOTE = (
    "Percent of routes driven to the end in time and unharmed, with 95% intervals over routes and, from two seeds up, "
    "over seeds. Failures are over all tasks."
)
_MOST_REPLAYS = 8


def pooled_success(scores: Sequence[DriveScore], task: str) -> tuple[float, float, float]:
    """Return the mean success rate of `scores`, one for each seed, and the bounds of its 95% CI.

    Each margin adds two in quadrature: Wilson's over the routes and Student's t over the seeds. All seeds drive the
    same routes, so Wilson's sample size is the route count of one seed.
    """
    rates = [score.success(task) for score in scores]
    rate, seed_margin = fmean(rates), estimate("rate", rates)["rate_ci95"] or 0
    low, high = wilson_interval(rate, len(scores[0].outcomes[task]))
    low, high = rate - math.hypot(rate - low, seed_margin), rate + math.hypot(high - rate, seed_margin)
    return rate, max(0.0, low), min(1.0, high)


def label_sweep_point(point: str, score: DriveScore) -> DriveScore:
    """Append `point` to the name of `score`, so that different sweep points are not pooled as seeds."""
    field = "method" if score.driver == "models" else "driver"
    return score.model_copy(update={field: f"{score.name}, {point}"}) if point else score


def success_rows(scores: Sequence[DriveScore]) -> list[dict[str, str]]:
    """A row for each driver and set of routes, pooled over the runs' seeds."""
    rows = []
    for name, alike in _pooled(scores).items():
        row = {"driver": name}
        for task in TASKS:
            rate, low, high = pooled_success(alike, task)
            row[task.replace("_", " ")] = f"{100 * rate:.0f} ({100 * low:.0f}-{100 * high:.0f})"
        rows.append(row | {"seeds": str(len(alike))})
    return rows


def failure_rows(scores: Sequence[DriveScore]) -> list[dict[str, str]]:
    rows = []
    for name, alike in _pooled(scores).items():
        outcomes = [outcome for score in alike for task in TASKS for outcome in score.outcomes[task]]
        failures = {why.replace("_", " "): str(outcomes.count(why)) for why in OUTCOMES[1:]}
        rows.append({"driver": name, "routes driven": str(len(outcomes)), **failures})
    return rows


def drive_section(scores: Sequence[DriveScore]) -> dict[str, Any] | None:
    if not scores:
        return None
    replays = [{"name": name, **alike[0].replay} for name, alike in _pooled(scores).items()]
    return {
        "success": success_rows(scores),
        "failures": failure_rows(scores),
        "note": DRIVE_NOTE,
        "replays": replays[:_MOST_REPLAYS],
        "commands": COMMANDS,
        "frame_s": FRAME_S,
    }


def _pooled(scores: Sequence[DriveScore]) -> dict[str, list[DriveScore]]:
    def test(score: DriveScore) -> str:
        return f" ({len(score.outcomes['empty'])} routes, route seed {score.route_seed}, {score.density:g}x)"

    tests_differ = len(set(map(test, scores))) > 1
    pooled: dict[str, list[DriveScore]] = {}
    for score in sorted(scores, key=lambda score: score.driver != "models"):
        pooled.setdefault(score.name + test(score) * tests_differ, []).append(score)
    return pooled
