"""Which method is better, by how much, and how sure that is over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from fleetlearn.errors import InputError, suggestion
from fleetlearn.experiment.results import Result
from fleetlearn.report.target_costs import COSTS, find_complete_run_costs, has_decaying_rate, interpolate_crossing_costs

TARGET_SHARE = 0.9


def mean_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean of two or more values, and the ends of its 95% interval by Student's t."""
    mean = float(np.mean(values))
    half = float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1)) / math.sqrt(len(values))
    return mean, mean - half, mean + half


def estimate(name: str, values: Sequence[float | None]) -> dict[str, float | None]:
    """The mean, and the half-width of its interval as `name_ci95`. One value that is missing leaves no mean."""
    finite = [value for value in values if value is not None]
    is_whole = 0 < len(finite) == len(values)
    half = mean_interval(finite)[2] - fmean(finite) if is_whole and len(finite) > 1 else None
    return {name: fmean(finite) if is_whole else None, f"{name}_ci95": half}


def by_method(results: Sequence[Result]) -> dict[str, list[Result]]:
    grouped: dict[str, list[Result]] = {}
    for result in results:
        grouped.setdefault(result.method, []).append(result)
    return grouped


def by_point(results: Sequence[Result]) -> dict[str, list[Result]]:
    """By the text of their sweep's values, which is empty without a sweep."""
    grouped: dict[str, list[Result]] = {}
    for result in results:
        grouped.setdefault(format_sweep_point(result), []).append(result)
    return grouped


def format_sweep_point(result: Result) -> str:
    return ", ".join(f"{key} = {value}" for key, value in result.sweep.items())


def score_names(results: Sequence[Result]) -> list[str]:
    """The scores that all runs have, with the one to judge by first."""
    shared = [name for name in results[0].tenths if all(name in result.tenths for result in results)]
    return sorted(shared, key=lambda name: (name != "balanced_accuracy", name != "accuracy", name != "loss"))


@dataclass(frozen=True)
class Lead:
    """The paired difference between the top-ranked method and `method`, positive if the former is better."""

    method: str
    mean: float | None
    """None if the two methods have no seed in common."""
    half_width: float | None
    """The half-width of the 95% CI, or None with fewer than two common seeds."""

    @property
    def is_significant(self) -> bool:
        return self.mean is not None and self.half_width is not None and self.mean > self.half_width


@dataclass(frozen=True)
class Judge:
    score: str
    sign: int
    """1 where higher is better, and -1 where lower is."""
    target: float | None
    is_target_given: bool

    @classmethod
    def of(cls, results: Sequence[Result], score: str | None = None, target: float | None = None) -> Judge:
        """A task's own score is taken to be better in the direction that it moved as the loss fell."""
        names = score_names(results)
        if score is not None and score not in names:
            raise InputError(f"--score: these runs have no {score}. {suggestion(score, names)}")
        score = score or names[0]
        ends = np.array(
            [[(point[score], point["loss"]) for point in (run.curve[0], run.curve[-1])] for run in results], float
        )
        votes = np.nansum(np.sign(ends[:, 1] - ends[:, 0]).prod(1))
        sign = 1 if score.endswith("accuracy") or votes < 0 else -1
        if target is not None and (not math.isfinite(target) or (score.endswith("accuracy") and not 0 <= target <= 1)):
            raise InputError(f"--target: {target:g} is no {score}. Give a number, and an accuracy from 0 to 1.")
        judge = cls(score, sign, target, target is not None)
        bests = [ranked[0][1] for runs in by_point(results).values() if (ranked := judge.ranked(runs))]
        if target is not None or not bests:
            return judge
        best = sign * max(sign * each for each in bests)
        return cls(score, sign, best * TARGET_SHARE ** (sign if best > 0 else -sign), False)

    def ranked(self, results: Sequence[Result]) -> list[tuple[str, float]]:
        """Methods with their means, the best first. Ceilings take part only if there is nothing else."""
        real = [result for result in results if not result.ideal] or results
        means = {name: estimate("mean", self.finals(runs))["mean"] for name, runs in by_method(real).items()}
        return sorted(
            ((name, mean) for name, mean in means.items() if mean is not None), key=lambda pair: -self.sign * pair[1]
        )

    def finals(self, runs: Sequence[Result]) -> list[float | None]:
        return [run.curve[-1][self.score] for run in runs]

    def difference(self, runs: Sequence[Result], others: Sequence[Result]) -> dict[str, float | None]:
        """Paired by seed, since methods under one seed meet the same traffic and data."""
        theirs = dict(zip((run.seed for run in others), self.finals(others), strict=True))
        pairs = [
            (own, theirs[run.seed]) for run, own in zip(runs, self.finals(runs), strict=True) if run.seed in theirs
        ]
        return estimate("difference", [None if a is None or b is None else a - b for a, b in pairs])

    def compute_leads(self, results: Sequence[Result]) -> list[Lead]:
        """Return the top-ranked method's lead over each other ranked method, in rank order."""
        names, methods = [name for name, _ in self.ranked(results)], by_method(results)
        leads = []
        for name in names[1:]:
            mean, half_width = self.difference(methods[names[0]], methods[name]).values()
            leads.append(Lead(name, None if mean is None else self.sign * mean, half_width))
        return leads

    def estimate_target_costs(self, runs: Sequence[Result], results: Sequence[Result]) -> dict[str, Any]:
        """Return the target's summary columns for `runs`, the seeds of one method at one sweep point of `results`."""
        is_decaying = has_decaying_rate(runs[0])
        seed_costs = [
            find_complete_run_costs(run, results, self.score, self.sign, self.target)
            if is_decaying
            else interpolate_crossing_costs(run, self.score, self.sign, self.target)
            for run in runs
            if self.target is not None
        ]
        reached = list(filter(None, seed_costs))
        columns: dict[str, Any] = {"target": self.target, "seeds_at_target": len(reached)}
        for cost in COSTS:
            columns |= estimate(f"{cost}_to_target", [costs[cost] for costs in reached])
        return columns | {"target_uses_complete_runs": is_decaying}


def summarise(results: Sequence[Result], judge: Judge) -> list[dict[str, Any]]:
    """A row of numbers for each point and method."""
    rows = []
    for point in by_point(results).values():
        methods, best = by_method(point), next((name for name, _ in judge.ranked(point)), None)
        leads = judge.compute_leads(point)
        is_significant = bool(leads) and all(lead.is_significant for lead in leads)
        for name, runs in methods.items():
            row: dict[str, Any] = {"method": name, **runs[0].sweep, "ideal": runs[0].ideal, "seeds": len(runs)}
            for score in score_names(results):
                row |= estimate(score, [run.curve[-1][score] for run in runs])
            tenths = [run.tenths[judge.score] for run in runs]
            row |= estimate("worst_tenth", [tenth[judge.sign < 0] if tenth else None for tenth in tenths])
            row |= {"best": best, **judge.difference(runs, methods[best] if best and best != name else [])}
            row |= {"best_is_significant": is_significant, **judge.estimate_target_costs(runs, results)}
            for total in ("bytes_sent", "models_sent", "models_received", "samples_shared", "energy_j", "wall_s"):
                row[total] = estimate(total, [getattr(run, total) for run in runs])[total]
            rows.append(row)
    return rows
