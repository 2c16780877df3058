"""Charts across runs: scores against a swept key, and how transfers ended."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from fleetlearn.experiment.results import Result
from fleetlearn.report.charts import COLOURS, PERCENT_FORMAT, axis, figure, line, text
from fleetlearn.report.statistics import by_method
from fleetlearn.report.summary import Summary, starred, words

_OUTCOMES = {
    "delivered": "delivered",
    "lost": "a packet was lost",
    "out_of_range": "went out of range",
    "left": "a node left or failed",
    "cut": "cut short",
}
_DASHES = ("solid", "dash", "dot", "dashdot")


def sweep_charts(summary: Summary) -> list[dict[str, Any]]:
    keys = list(summary.results[0].sweep)
    return [_against(summary, key, keys, y) for key in keys for y in (summary.judge.score, "bytes_sent")]


def _against(summary: Summary, key: str, keys: list[str], y: str) -> dict[str, Any]:
    lines: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in summary.rows:
        others = "".join(f", {other.rpartition('.')[2]} = {row[other]}" for other in keys if other != key)
        lines.setdefault((starred(row["method"], row["ideal"]), others), []).append(row)
    methods, settings = (list(dict.fromkeys(parts)) for parts in zip(*lines, strict=True))
    values = list(dict.fromkeys(row[key] for row in summary.rows))
    is_numeric = all(type(value) in (int, float) for value in values)
    traces = []
    for (method, others), rows in lines.items():
        rows = sorted(rows, key=lambda row: row[key]) if is_numeric else rows
        trace = line(method + others, methods.index(method), _DASHES[settings.index(others) % len(_DASHES)])
        trace |= {"x": [row[key] if is_numeric else text(str(row[key])) for row in rows], "y": [row[y] for row in rows]}
        if any(halves := [row.get(f"{y}_ci95") or 0 for row in rows]):
            trace["error_y"] = {"array": halves, "color": trace["line"]["color"], "thickness": 1}
        traces.append(trace | ({} if is_numeric else {"mode": "markers"}))
    x_axis: dict[str, Any] = {"title": {"text": text(key)}, "type": "category"}
    if is_numeric:
        x_axis |= {"type": "log" if 0 < 20 * min(values) <= max(values) else "linear", "tickvals": values}
    y_axis = axis(y) | {"type": "linear", "tickvals": None}
    return figure(f"Final {words(y)} against {key}", traces, x_axis, y_axis)


def transfer_charts(results: Sequence[Result]) -> list[dict[str, Any]]:
    counts = {
        name: total
        for name, runs in by_method(results).items()
        if (total := sum((Counter(run.model_outcomes) for run in runs), Counter[str]()))
    }
    traces = [
        {
            "type": "bar",
            "name": label,
            "marker": {"color": COLOURS[number]},
            "x": list(map(text, counts)),
            "y": [total[outcome] / total.total() for total in counts.values()],
        }
        for number, (outcome, label) in enumerate(_OUTCOMES.items())
        if any(total[outcome] for total in counts.values())
    ]
    y_axis = {"title": {"text": "share of models sent"}, **PERCENT_FORMAT}
    chart = figure("How transfers of models ended", traces, {"type": "category"}, y_axis)
    chart["layout"]["barmode"] = "stack"
    return [chart] * bool(counts)
