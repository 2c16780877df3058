"""The charts of an inspection."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.report.charts import figure, line


def plan_view(title: str, layers: Sequence[Iterable[Array]], note: str = "") -> dict[str, Any]:
    """Lines on the ground, to scale, with a colour for each layer."""
    traces = []
    for number, lines in enumerate(layers):
        points = [point for own in lines for point in (*np.round(own, 1).tolist(), [None, None])]
        look = line("", number)
        look |= {"mode": "lines", "line": look["line"] | {"width": 1}, "hoverinfo": "x+y"}
        traces.append(look | {"x": [x for x, _ in points], "y": [y for _, y in points]})
    return _chart(title, traces, _axis("x (m)"), _axis("y (m)") | {"scaleanchor": "x"}, note)


def curve(title: str, x: Array, y: Array, titles: tuple[str, str], mark: float | None, note: str) -> dict[str, Any]:
    """One line, and perhaps a dotted mark at some x."""
    trace = line("", 0) | {"mode": "lines", "x": np.round(x, 2).tolist(), "y": np.round(y, 2).tolist()}
    chart = _chart(title, [trace], _axis(titles[0]), _axis(titles[1]) | {"rangemode": "tozero"}, note)
    if mark is not None:
        across = {"type": "line", "x0": mark, "x1": mark, "yref": "paper", "y0": 0, "y1": 1}
        chart["layout"]["shapes"] = [across | {"line": line("", 1, "dot")["line"]}]
    return chart


def bars(title: str, names: Sequence[Any], heights: Array, titles: tuple[str, str]) -> dict[str, Any]:
    is_text = isinstance(names[0], str)
    x = [html.escape(name, quote=False) for name in names] if is_text else list(names)  # Plotly reads tags
    trace = {"type": "bar", "x": x, "y": heights.tolist(), "marker": {"color": line("", 0)["line"]["color"]}}
    across = _axis(titles[0]) | {"type": "category" if is_text else "linear", "automargin": True}
    return _chart(title, [trace], across, _axis(titles[1]), "")


def photograph(title: str, source: str, note: str) -> dict[str, Any]:
    hidden = {"visible": False}
    return _chart(title, [{"type": "image", "source": source, "hoverinfo": "skip"}], hidden, hidden, note)


def _axis(title: str) -> dict[str, Any]:
    return {"title": {"text": title}, "zeroline": False}


def _chart(
    title: str, traces: list[dict[str, Any]], x_axis: dict[str, Any], y_axis: dict[str, Any], note: str
) -> dict[str, Any]:
    chart = figure(title, traces, x_axis, y_axis)
    chart["layout"]["showlegend"] = False
    return chart | {"note": note}
