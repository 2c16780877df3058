"""The results in words and tables, as the terminal, the page and LaTeX all show them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from fleetlearn.experiment.results import Result
from fleetlearn.report.statistics import (
    TARGET_SHARE,
    Judge,
    Lead,
    by_method,
    by_point,
    estimate,
    score_names,
    summarise,
)

_MOST_LISTED, _MOST_VERDICTS = 50, 6


class Summary:
    def __init__(self, results: Sequence[Result], score: str | None = None, target: float | None = None) -> None:
        self.results = [result for result in results if result.error is None]
        self._failed = [result for result in results if result.error is not None]
        self.judge = Judge.of(self.results, score, target) if self.results else Judge("loss", -1, None, False)
        self.rows = summarise(self.results, self.judge)

    def tables(self) -> dict[str, list[dict[str, str]]]:
        """Under their titles, leaving out those with no rows."""
        judge, target = self.judge, self.judge.target
        tables = {
            "Results": list(map(self._scores, self.rows)),
            "Costs": list(map(self._costs, self.rows)),
            f"To reach {words(judge.score)} {shown(judge.score, target or 0)}": [
                self._to_target(row) for row in self._target_rows
            ],
            "By group": self._by_group(),
            "Failed runs": [
                {"method": run.method, **_texts(run.sweep), "seed": str(run.seed), "error": str(run.error)}
                for run in self._failed
            ],
        }
        return {title: rows for title, rows in tables.items() if rows}

    def verdicts(self) -> list[str]:
        """Return a headline for each sweep point that has two or more ranked methods."""
        headlines = [
            f"{point}{': ' * bool(point)}{format_headline(self.judge.ranked(runs)[0][0], leads, self.judge.score)}"
            for point, runs in by_point(self.results).items()
            if (leads := self.judge.compute_leads(runs))
        ]
        return headlines if len(headlines) <= _MOST_VERDICTS else []

    def notes(self) -> list[str]:
        """What a reader must know to take the tables rightly."""
        results = self.results
        if not results:
            return []
        first, sizes = results[0], {(run.nodes, run.simulated_s) for run in results}
        notes = [f"Means over {first.nodes} nodes on held-out data, after {first.simulated_s:g} simulated seconds."]
        notes = notes if len(sizes) == 1 else ["Means over nodes on held-out data, at the end of each run."]
        if first.runtime == "devices":
            notes = [
                f"Means over {first.nodes} real nodes, each on its own validation data, after {first.simulated_s:g} s."
            ]
        elif first.runtime == "rehearsed":
            notes.append("A rehearsal: each node was a process of its own, and messages crossed TLS on loopback.")
        if self._has_seeds:
            notes.append("± is the 95% interval over seeds, by Student's t. Differences are paired by seed.")
        if self._target_rows and not self.judge.is_target_given:
            notes.append(f"The target is {TARGET_SHARE:.0%} as good as the top final mean. --target sets another.")
        if any(row["target_uses_complete_runs"] for row in self._target_rows):
            notes.append(
                "≤ marks the cost of the shortest complete run that ends at the target, since the learning rate "
                "decays. --sweep duration=A,B,C tightens it; training.schedule=constant gives crossing points."
            )
        if first.charged_model_bytes != first.model_bytes and len({run.charged_model_bytes for run in results}) == 1:
            notes.append(
                f"A model is charged {size(first.charged_model_bytes)} on air, though its real size is "
                f"{size(first.model_bytes)}; a sample is charged {size(first.charged_sample_bytes)}."
            )
        notes += [
            f"{name}'s final groups under seed {runs[0].seed}: {' '.join(map(str, runs[0].groups))}."
            for name, runs in by_method(results).items()
            if runs[0].groups and runs[0].nodes <= _MOST_LISTED and not first.sweep
        ]
        notes += dict.fromkeys(f"Training backend: {result.backend}." for result in results if result.backend)
        if any(result.ideal for result in results):
            notes.append("* A ceiling: it uses an ideal link that no real fleet has.")
        if resumed := [run.out.name for run in results if run.resumed_s]:
            notes.append(f"Resumed as after a reboot, so not those of an unbroken run: {', '.join(resumed)}.")
        if any(result.loss is None for result in results):
            notes.append("A run diverged: its loss is not finite. Try a lower training.learning_rate.")
        if not first.samples_trained:
            notes.append(
                "No step was taken. Raise duration or training.steps_per_second, or loosen the method's limits."
            )
        if refused := sum(result.updates_refused for result in results):
            notes.append(f"{refused:,} updates were refused as not finite or of the wrong shape.")
        if dropped_count := sum(result.messages_dropped for result in results):
            notes.append(f"{dropped_count:,} messages were dropped unread from full inboxes.")
        notes += dict.fromkeys(
            f"Group {group} runs a method that is unrelated to {result.method}, so the two never chat."
            for result in results
            for group in result.isolated_groups
        )
        return notes

    @cached_property
    def _target_rows(self) -> list[dict[str, Any]]:
        is_shown = self.judge.target is not None and (len(self.rows) > 1 or self.judge.is_target_given)
        return self.rows if is_shown else []

    @cached_property
    def _has_seeds(self) -> bool:
        return any(row["seeds"] > 1 for row in self.rows)

    @cached_property
    def _is_metered(self) -> bool:
        return any(row["energy_j"] is not None for row in self.rows)

    def _head(self, row: dict[str, Any]) -> dict[str, str]:
        return {
            "method": starred(row["method"], row["ideal"]),
            **_texts({key: row[key] for key in self.results[0].sweep}),
        }

    def _scores(self, row: dict[str, Any]) -> dict[str, str]:
        score, cells = self.judge.score, self._head(row)
        if self._has_seeds:
            cells["seeds"] = str(row["seeds"])
        cells[words(score)] = _spread(row, score, partial(shown, score))
        if len(by_method(self.results)) > 1:
            gap = _spread(row, "difference", partial(_gap, score), "", "+" * ((row["difference"] or 0) > 0))
            top_label = "best" if row["best_is_significant"] else "top mean"
            cells["against the best"] = top_label if row["best"] == row["method"] else gap
        cells["worst tenth"] = _spread(row, "worst_tenth", partial(shown, score))
        others = [name for name in score_names(self.results) if name != score]
        return cells | {words(name): _spread(row, name, partial(shown, name)) for name in others}

    def _costs(self, row: dict[str, Any]) -> dict[str, str]:
        sent, received = row["models_sent"], row["models_received"]
        cells = self._head(row) | {"sent": size(row["bytes_sent"])}
        cells["models received"] = f"{received:,.0f} ({received / sent:.0%})" if sent else "0"
        cells["samples shared"] = f"{row['samples_shared']:,.0f}"
        if self._is_metered:
            cells["energy"] = _spread(row, "energy_j", "{:,.0f} J".format, "not metered")
        return cells | {"wall time": f"{row['wall_s']:.1f} s"}

    def _to_target(self, row: dict[str, Any]) -> dict[str, str]:
        cells, reached = self._head(row), row["seeds_at_target"]
        if self._has_seeds:
            cells["seeds that do"] = f"{reached} of {row['seeds']}"
        prefix = "≤ " if row["target_uses_complete_runs"] else ""
        cells["time"] = _spread(row, "time_s_to_target", "{:,.0f} s".format, "never", prefix)
        cells["sent"] = _spread(row, "bytes_sent_to_target", size, "never", prefix)
        if self._is_metered:
            cells["energy"] = _spread(
                row, "energy_j_to_target", "{:,.0f} J".format, "not metered" if reached else "never", prefix
            )
        return cells

    def _by_group(self) -> list[dict[str, str]]:
        rows = []
        for name, runs in (each for point in by_point(self.results).values() for each in by_method(point).items()):
            for group, first in runs[0].by_group.items():
                rows.append({"method": name, **_texts(runs[0].sweep), "group": group, "nodes": str(first["nodes"])})
                for score in score_names(self.results):
                    mean = estimate(score, [run.by_group.get(group, {}).get(score) for run in runs])
                    rows[-1][words(score)] = _spread(mean, score, partial(shown, score))
        return rows


def format_headline(top_method: str, leads: Sequence[Lead], score: str) -> str:
    """Call `top_method` best only if each of its `leads` is significant; otherwise list those that are not."""

    def format_lead(lead: Lead) -> str:
        if lead.mean is None:
            return f"has no seed in common with {lead.method}"
        unit = " points" * score.endswith("accuracy")
        interval = "on one seed" if lead.half_width is None else f"± {_gap(score, lead.half_width)}"
        verb = "leads" if lead.mean >= 0 else "trails"
        return f"{verb} {lead.method} by {_gap(score, abs(lead.mean))}{unit} {interval}"

    inconclusive = [lead for lead in leads if not lead.is_significant]
    if not inconclusive:
        return f"{top_method} is best. In {words(score)} it {format_lead(leads[0])}."
    if all(lead.half_width is None for lead in leads):
        return (
            f"In {words(score)}, {top_method} {format_lead(leads[0])}. A confidence interval needs --seeds 2 or more."
        )
    return (
        f"No method is significantly better than all others (paired 95% CI). In {words(score)}, {top_method} "
        f"{', and '.join(map(format_lead, inconclusive))}."
    )


def size(size_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size_bytes < 999.5:
            return f"{size_bytes:.3g} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:,.1f} TB"


def shown(score: str, value: float) -> str:
    if score.endswith("accuracy"):
        return f"{value:.1%}"
    return f"{value:.3f}" if 0.01 <= abs(value) < 1e4 or not value else f"{value:.2g}"


def starred(method: str, is_ceiling: bool) -> str:
    return method + "*" * is_ceiling


def words(name: str) -> str:
    return name.replace("_", " ") if name.isidentifier() else name


def _gap(score: str, value: float) -> str:
    return shown(score, value).removesuffix("%")


def _texts(values: dict[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in values.items()}


def _spread(
    row: dict[str, Any], name: str, show: Callable[[float], str], without: str = "diverged", prefix: str = ""
) -> str:
    half = row.get(f"{name}_ci95")
    return without if row[name] is None else prefix + show(row[name]) + (f" ± {show(half)}" if half is not None else "")
