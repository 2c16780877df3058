"""Charts of roadside units that learn: their scores of each other, their groups, and how each does."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fleetlearn.experiment.folder import NODES, read_log, read_places, read_rows
from fleetlearn.experiment.results import Result
from fleetlearn.report.charts import COLOURS, axis, figure, line, text
from fleetlearn.report.statistics import by_method
from fleetlearn.report.summary import starred, words

_MOST_UNITS = 100


def unit_charts(results: Sequence[Result], score: str, units_learn: bool) -> list[dict[str, Any]]:
    """Groups are shown for the first run that has any."""
    found = []
    if grouped := next((run for run in results if run.groups and run.nodes <= _MOST_UNITS), None):
        log, places = list(read_log(grouped.out)), read_places(grouped.out)
        found = [*_score_matrix(log), _groups_over_time(log, places), _map(grouped.groups or [], places)]
        found = [chart | {"title": f"{chart['title']} ({grouped.method}, seed {grouped.seed})"} for chart in found]
    if units_learn and results[0].nodes <= _MOST_UNITS:
        found.append(_each_unit(results, score))
    return found


def _score_matrix(log: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = {entry["node"]: entry["scores"] for entry in log if "scores" in entry and "group" not in entry}
    rows = {unit: row for unit, row in sorted(rows.items()) if isinstance(row, dict) and row.get(str(unit))}
    units = list(map(str, rows))
    shares = [[row[to] / row[str(unit)] if to in row else None for to in units] for unit, row in rows.items()]
    trace = {"type": "heatmap", "x": units, "y": units, "z": shares, "colorscale": "Cividis", "xgap": 1, "ygap": 1}
    chart = figure("Scores", [trace], _units_axis("unit scored"), _units_axis("scoring unit", downward=True))
    return [chart | {"note": "Each unit's latest fDBD scores, over its own. Higher is more alike."}] * bool(rows)


def _groups_over_time(log: list[dict[str, Any]], places: dict[str, Any]) -> dict[str, Any]:
    changes = iter([entry for entry in log if "group" in entry])
    nodes, times_s = places["nodes"], places["times_s"]
    first_member: dict[int, int] = {}
    columns, change = [], next(changes, None)
    for moment, end_s in enumerate(times_s[1:]):
        while change and change["time_s"] < end_s:
            first_member[change["node"]], change = min(change["group"], default=change["node"]), next(changes, None)
        columns.append([None if each["track"][0][moment] is None else first_member.get(each["node"]) for each in nodes])
    labels = sorted({label for column in columns for label in column if label is not None})
    final = sorted(set(first_member.values()))
    shade = {label: n % len(COLOURS) for n, label in enumerate([*final, *(n for n in labels if n not in final)])}
    trace = {
        "type": "heatmap",
        "x": times_s,
        "y": [str(each["node"]) for each in nodes],
        "z": [[shade.get(label) for label in row] for row in zip(*columns, strict=True)],
        "colorscale": [[n / (len(COLOURS) - 1), colour] for n, colour in enumerate(COLOURS)],
        **{"zmin": 0, "zmax": len(COLOURS) - 1, "showscale": False, "ygap": 2, "hoverinfo": "x+y"},
    }
    chart = figure("Groups over time", [trace], axis("time_s"), _units_axis("unit", downward=True))
    return chart | {"note": "At any one time, units of one colour are a group. A gap is an outage."}


def _map(groups: list[list[int]], places: dict[str, Any]) -> dict[str, Any]:
    last = {
        each["node"]: [next((value for value in reversed(axis) if value is not None), None) for axis in each["track"]]
        for each in places["nodes"]
    }
    names = {each["node"]: text(each["name"]) for each in places["nodes"]}
    wires = [[value for a, b in places["wires"] for value in (last[a][n], last[b][n], None)] for n in (0, 1)]
    traces: list[dict[str, Any]] = [
        {"x": x, "y": y, "name": name, "mode": "lines", "hoverinfo": "skip", "line": {"color": colour, "width": width}}
        for name, (x, y), colour, width in (("roads", places["roads"], "#ccc", 3), ("wires", wires, "#777", 0.4))
        if x
    ]
    for number, group in enumerate(groups):
        trace: dict[str, Any] = line(f"group {number + 1}", number) | {
            "mode": "markers+text",
            "textposition": "top center",
        }
        x, y = zip(*map(last.__getitem__, group), strict=True)
        marker = trace["marker"] | {"size": 14, "maxdisplayed": 0}
        traces.append(trace | {"x": x, "y": y, "text": group, "hovertext": [names[n] for n in group], "marker": marker})
    plain = {"showgrid": False, "zeroline": False}
    return figure("Final groups", traces, plain | {"title": {"text": "metres"}}, plain | {"scaleanchor": "x"})


def _each_unit(results: Sequence[Result], score: str) -> dict[str, Any]:
    traces = []
    for number, (name, runs) in enumerate(by_method(results).items()):
        tables = [list(read_rows(run.out / NODES)) for run in runs]
        means = [fmean(float(row[score]) for row in rows) for rows in zip(*tables, strict=False)]
        look = line(starred(name, runs[0].ideal), number)
        x, y = [text(row["name"]) for row in tables[0]], [mean if mean == mean else None for mean in means]
        traces.append({"type": "bar", "name": look["name"], "marker": {"color": look["line"]["color"]}, "x": x, "y": y})
    return figure(f"Each unit's {words(score)}", traces, {"type": "category"}, axis(score))


def _units_axis(title: str, downward: bool = False) -> dict[str, Any]:
    return {"title": {"text": title}, "type": "category", "autorange": "reversed" if downward else True}
