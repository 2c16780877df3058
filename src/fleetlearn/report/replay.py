"""The fleet on its map over time: who was where, who was sending to whom, and each node's loss."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from fleetlearn.experiment.folder import LEDGER, NODE_METRICS, read_places, read_rows
from fleetlearn.experiment.places import MOST_TRACKS
from fleetlearn.experiment.results import Result, thinned
from fleetlearn.report.statistics import by_point

_MOST_RUNS, _MOST_LINKS, _MOST_SCORINGS = 6, 12_000, 60


def replay_section(results: Sequence[Result]) -> dict[str, Any]:
    """The first seed of the first few methods and points. Runs that moved alike share their places."""
    firsts = [
        (run, ", ".join(filter(None, [run.method, point, f"seed {run.seed}"])))
        for point, runs in by_point(results).items()
        for run in runs
        if run.seed == runs[0].seed
    ]
    worlds: list[Any] = []
    runs = []
    for run, name in sorted(firsts[:_MOST_RUNS], key=lambda pair: pair[0].ideal or not pair[0].bytes_sent):
        if (places := read_places(run.out)) not in worlds:
            worlds.append(places)
        place_of = {str(each["node"]): place for place, each in enumerate(places["nodes"])}
        links = _links(run, places["times_s"], place_of)
        runs.append({"name": name, "world": worlds.index(places), "links": links, **_losses(run, place_of)})
    losses = sorted(loss for run in runs for row in run["losses"][1:] or run["losses"] for loss in row if loss)
    scale = [losses[len(losses) // 50], losses[-1 - len(losses) // 20]] if losses else [0, 1]
    return {"worlds": worlds, "runs": runs, "scale": scale, "most_vehicles": MOST_TRACKS, "most_links": _MOST_LINKS}


def _links(run: Result, times_s: list[float], place_of: dict[str, int]) -> list[tuple[int, ...]]:
    """The first and last moment of each transfer of a model or samples, its two ends, and whether it arrived."""
    links: dict[tuple[int, ...], None] = {}
    stride = 1
    for row in read_rows(run.out / LEDGER):
        if row["content"] in ("model", "samples") and row["sender"] in place_of and row["receiver"] in place_of:
            first, last = (bisect_right(times_s, float(row[end])) - 1 for end in ("start_s", "end_s"))
            ends = sorted(place_of[row[end]] for end in ("sender", "receiver"))
            if hash(link := (first, last, *ends, int(row["outcome"] == "delivered"))) % stride == 0:
                links[link] = None
            if len(links) > _MOST_LINKS:
                stride *= 2
                links = {link: None for link in links if hash(link) % stride == 0}
    return list(links)


def _losses(run: Result, place_of: dict[str, int]) -> dict[str, Any]:
    all_s = [point["time_s"] for point in run.curve]
    kept: dict[Any, list[float | None]] = {time_s: [None] * len(place_of) for time_s in thinned(all_s, _MOST_SCORINGS)}
    for row in read_rows(run.out / NODE_METRICS):
        if row["node"] in place_of and float(row["time_s"]) in kept and math.isfinite(loss := float(row["loss"])):
            kept[float(row["time_s"])][place_of[row["node"]]] = float(f"{loss:.3g}")
    return {"scored_s": list(kept), "losses": list(kept.values())}
