"""The page's charts again, by Matplotlib, at the size of a paper's column."""

import html
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, MaxNLocator, NullFormatter, PercentFormatter

from fleetlearn.arrays import Array

_MARKERS = {"circle": "o", "square": "s", "diamond": "D", "triangle-up": "^", "cross": "P", "x": "X", "star": "*"}
_DASHES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-."}
_STYLE: Any = {"font.size": 8, "text.parse_math": False, "pdf.fonttype": 42, "svg.fonttype": "none"}


def draw(chart: dict[str, Any], *paths: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(3.5, 2.9), layout="constrained")
        axes, layout, handles = figure.subplots(), chart["layout"], {}
        bars = [trace for trace in chart["data"] if trace.get("type") == "bar"]
        for trace in chart["data"]:
            if trace.get("type") == "heatmap":
                _heatmap(figure, axes, trace)
            elif trace.get("fill"):
                axes.fill(trace["x"], _numbers(trace["y"]), color=trace["line"]["color"], alpha=0.15, linewidth=0)
            else:
                is_bar = trace.get("type") == "bar"
                handles[trace["name"]] = _bar(axes, trace, bars, "barmode" in layout) if is_bar else _line(axes, trace)
        for name in "xy":
            _axis(axes, name, layout[f"{name}axis"])
        if handles:
            labels = list(map(html.unescape, handles))
            figure.legend(handles.values(), labels, loc="outside upper center", ncols=2, frameon=False, fontsize=7)
        axes.set_title(chart.get("at", ""), fontsize=7)
        axes.spines[["top", "right"]].set_visible(False)
        for path in paths:
            figure.savefig(path)


def _numbers(values: list[Any]) -> Array:
    return np.array(values, float)


def _line(axes: Axes, trace: dict[str, Any]) -> Any:
    is_text = any(isinstance(value, str) for value in trace["x"])
    x, y = list(map(html.unescape, trace["x"])) if is_text else _numbers(trace["x"]), _numbers(trace["y"])
    look, colour = trace["line"], trace["line"]["color"]
    if "error_y" in trace:
        axes.errorbar(x, y, trace["error_y"]["array"], fmt="none", ecolor=colour, elinewidth=0.7, capsize=2)
    return axes.plot(
        x,
        y,
        color=colour,
        linewidth=0.6 * look["width"],
        linestyle=_DASHES[look.get("dash", "solid")] if "lines" in trace["mode"] else "none",
        marker=_MARKERS[trace["marker"]["symbol"]] if "markers" in trace["mode"] else "",
        markersize=trace.get("marker", {}).get("size", 0) / 2,
        markevery=max(1, len(y) // 10) if "lines" in trace["mode"] else 1,
    )[0]


def _bar(axes: Axes, trace: dict[str, Any], bars: list[dict[str, Any]], is_stacked: bool) -> Any:
    number, places = bars.index(trace), np.arange(len(trace["x"]), dtype=float)
    axes.set_xticks(places, list(map(html.unescape, trace["x"])), rotation=30, ha="right")
    width = 0.8 if is_stacked else 0.8 / len(bars)
    below = sum(_numbers(other["y"]) for other in bars[:number]) if is_stacked else 0
    places += 0 if is_stacked else width * (number + 0.5) - 0.4
    return axes.bar(places, _numbers(trace["y"]), width, bottom=below, color=trace["marker"]["color"])


def _heatmap(figure: Figure, axes: Axes, trace: dict[str, Any]) -> None:
    rows, z = np.arange(len(trace["y"])), _numbers(trace["z"])
    edges = np.arange(len(rows) + 1) - 0.5
    if trace.get("showscale", True):
        figure.colorbar(axes.pcolormesh(edges, edges, z, cmap=trace["colorscale"].lower()))
        axes.set_xticks(rows, trace["x"])
    else:
        colours = ListedColormap([colour for _, colour in trace["colorscale"]])
        axes.pcolormesh(trace["x"], edges, z, cmap=colours, vmin=-0.5, vmax=colours.N - 0.5, rasterized=True)
    axes.set_yticks(rows, trace["y"])
    axes.invert_yaxis()


def _axis(axes: Axes, name: str, settings: dict[str, Any]) -> None:
    axis = getattr(axes, f"{name}axis")
    axis.set_label_text(html.unescape(settings.get("title", {}).get("text", "")))
    if settings.get("type") == "log":
        getattr(axes, f"set_{name}scale")("log")
        axis.set_major_formatter(FormatStrFormatter("%g"))
        axis.set_minor_formatter(NullFormatter())
    low, high = sorted(axis.get_view_interval())
    if 1 < len(ticks := [value for value in settings.get("tickvals") or () if low <= value <= high]) <= 12:
        axis.set_ticks(ticks[:: 1 + (name == "x" and len(ticks) > 6)])
    elif settings.get("type") == "log" and high < 10 * low:  # the default locator labels only powers of 10
        axis.set_major_locator(MaxNLocator(4))
    if settings.get("tickformat") == "~s":
        axis.set_major_formatter(EngFormatter(settings.get("ticksuffix", "")))
    elif settings.get("tickformat", "").endswith("%"):
        axis.set_major_formatter(PercentFormatter(1))
    if "scaleanchor" in settings:
        axes.set_aspect("equal")
