"""The report's charts, as Plotly figures in plain values."""

import html
from collections.abc import Sequence
from typing import Any

from fleetlearn.experiment.results import Result, thinned
from fleetlearn.report.statistics import by_method, estimate
from fleetlearn.report.summary import starred, words

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_MOST_MOMENTS = 120
_MARKERS = ("circle", "square", "diamond", "triangle-up", "cross", "x", "star")
# Tick formats have no fixed precision, so that the labels of a zoomed axis stay distinct.
PERCENT_FORMAT = {"tickformat": "~%", "hoverformat": ".1%"}
LOG_SCALE = {
    "type": "log",
    "tickvals": [step * 10.0**power for power in range(-4, 5) for step in (1, 1.5, 2, 3, 5, 7)],
    "tickformat": "~g",
    "hoverformat": ".3~g",
}
_AXES: dict[str, dict[str, Any]] = {
    "time_s": {"title": {"text": "simulated time (s)"}},
    "bytes_sent": {
        "title": {"text": "bytes sent"},
        "type": "log",
        "tickformat": "~s",
        "ticksuffix": "B",
        "tickvals": [step * 10**power for power in range(16) for step in (1, 3)],
    },
    "models_received": {
        "title": {"text": "models transmitted"},
        "type": "log",
        "tickformat": "~s",
        "tickvals": [step * 10**power for power in range(10) for step in (1, 3)],
    },
    "energy_j": {"title": {"text": "energy of training and uploads (J)"}},
    "loss": {"title": {"text": "held-out loss"}, **LOG_SCALE},
    "training_loss": {"title": {"text": "training loss"}, **LOG_SCALE},
}


def axis(name: str) -> dict[str, Any]:
    percent = PERCENT_FORMAT if name.endswith("accuracy") else {}
    return _AXES.get(name, {"title": {"text": text(words(name))}, **percent})


def text(users: str) -> str:
    """Plotly reads tags in names."""
    return html.escape(users, quote=False)


def charts(results: Sequence[Result], score: str) -> list[dict[str, Any]]:
    methods = by_method(results)
    metered = {name: runs for name, runs in methods.items() if runs[0].energy_j is not None}
    against = {"time_s": methods, "bytes_sent": methods, "energy_j": metered}
    found = [chart(shown, x, score) for x, shown in against.items() if shown]
    return found + [chart(methods, "time_s", "loss")] * (score != "loss")


def chart(methods: dict[str, list[Result]], x: str, y: str) -> dict[str, Any]:
    """One line for each name: the mean of its runs' curves, and against time its 95% interval."""
    traces = []
    is_traffic = x in ("bytes_sent", "models_received")
    reach = [value for runs in methods.values() for value in mean_curve(runs, x) if value]
    for number, (name, runs) in enumerate(methods.items()):
        xs, ys = mean_curve(runs, x), mean_curve(runs, y)
        trace = line(starred(name, runs[0].ideal), number, "dash" if runs[0].ideal else "solid")
        if is_traffic and not any(xs):
            # It has no place on this axis, so its final score is drawn as a level to compare with.
            level = trace["line"] | {"dash": "dot"}
            trace |= {"name": f"{trace['name']} (sends nothing; final)", "mode": "lines", "line": level}
            xs, ys = [0.9 * min(reach, default=1), 1.1 * max(reach, default=1000)], [ys[-1]] * 2
        elif is_traffic:
            xs = [value or None for value in xs]  # a logarithmic axis has no zero
        traces.append(trace | {"x": xs, "y": ys, "legendgroup": trace["name"]})
        if x == "time_s":
            traces += _band(traces[-1], runs, y)
    return figure(f"{words(y)[0].upper()}{words(y)[1:]} against {x.partition('_')[0]}", traces, axis(x), axis(y))


def _band(trace: dict[str, Any], runs: list[Result], name: str) -> list[dict[str, Any]]:
    """From three seeds up. With two it would be too wide to leave the lines readable."""
    halves = [estimate("mean", values)["mean_ci95"] for values in _over_seeds(runs, name)]
    known = [(x, y, half) for x, y, half in zip(trace["x"], trace["y"], halves, strict=True) if y and half is not None]
    if len(runs) < 3 or not known:
        return []
    is_log = axis(name).get("type") == "log"  # such an axis never reaches zero
    lower = [(x, max(y - half, y / 2) if is_log and y > 0 else y - half) for x, y, half in known]
    outline = [(x, y + half) for x, y, half in known] + lower[::-1]
    x, y = ([float(f"{value:.5g}") for value in values] for values in zip(*outline, strict=True))
    colour = trace["line"]["color"]
    look = {"fill": "toself", "fillcolor": f"{colour}22", "line": {"color": colour, "width": 0}, "mode": "lines"}
    return [look | {"x": x, "y": y, "legendgroup": trace["name"], "showlegend": False, "hoverinfo": "skip"}]


def line(name: str, number: int, dash: str = "solid") -> dict[str, Any]:
    """The look of a figure's trace, by its number."""
    colour = COLOURS[number % len(COLOURS)]
    return {
        "name": text(name),
        "mode": "lines+markers",
        "line": {"color": colour, "dash": dash, "width": 2},
        "marker": {"color": colour, "symbol": _MARKERS[number % len(_MARKERS)], "size": 6, "maxdisplayed": 40},
    }


def figure(title: str, traces: list[dict[str, Any]], x_axis: dict[str, Any], y_axis: dict[str, Any]) -> dict[str, Any]:
    layout = {
        "xaxis": x_axis | {"automargin": True},
        "yaxis": y_axis | {"automargin": True},
        "margin": {"l": 64, "r": 16, "t": 8, "b": 48},
        "showlegend": True,
        "legend": {"orientation": "h", "traceorder": "normal", "y": 1.02, "yanchor": "bottom"},
        "font": {"family": "system-ui, sans-serif", "size": 13},
    }
    return {"title": title, "data": traces, "layout": layout}


def mean_curve(runs: list[Result], name: str) -> list[float | None]:
    return [None if None in values else sum(filter(None, values)) / len(values) for values in _over_seeds(runs, name)]


def _over_seeds(runs: list[Result], name: str) -> list[list[float | None]]:
    """At few enough moments to draw, with the first and the last."""
    moments = list(zip(*(run.curve for run in runs), strict=False))
    return [[point.get(name) for point in points] for points in thinned(moments, _MOST_MOMENTS)]
