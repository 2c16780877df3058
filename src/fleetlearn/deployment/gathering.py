"""Nodes' folders, copied to one place, as a run folder that a report can be made from."""

import json
import math
import shutil
from bisect import bisect_right
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import tomli_w

from fleetlearn.errors import InputError
from fleetlearn.experiment import folder as run_folder
from fleetlearn.experiment.results import Result, tenths, thinned
from fleetlearn.live.device.records import ABOUT, FIRST_CHECK_TIME, FORMAT, read_outcomes

GATHERED = "gathered"
_MOST_POINTS = 300
_TOTALS = {"bytes_sent": "sent_bytes", "models_received": "models_delivered"}


@dataclass(frozen=True)
class _Node:
    folder: Path
    about: dict[str, Any]
    curve: list[dict[str, float]]
    outcomes: Counter[str]

    def at(self, time_s: float) -> dict[str, float]:
        count = bisect_right(self.curve, time_s, key=lambda point: point["time_s"])
        return self.curve[count - 1] if count else {}


def gather(folder: Path) -> None:
    """If the folder is a node's, or holds some up to two levels down, write their run into it."""
    if run_folder.is_run(folder):
        return
    found = [path.parent for depth in ("", "*/", "*/*/") for path in sorted(folder.glob(depth + ABOUT))]
    if not found:
        return
    nodes = sorted((node for node in map(_read, found) if node.curve), key=lambda node: node.about["number"])
    if not any("loss" in point for node in nodes for point in node.curve):
        raise InputError(f"No node in {folder} has scored its model yet. Give them data, and wait for publish.every_s.")
    for one, other in pairwise(nodes):
        if one.about["number"] == other.about["number"]:
            raise InputError(
                f"{one.folder} and {other.folder} are both node {one.about['number']}, copied twice or from two "
                "fleets. Move one away."
            )
    out = folder / GATHERED
    if out.exists() and not (out / f".{GATHERED}").exists():
        raise InputError(f"{out} holds other files, and the nodes' results belong there. Move it away.")
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    (out / f".{GATHERED}").touch()
    _write(nodes, out)


def _read(path: Path) -> _Node:
    try:
        about = json.loads((path / ABOUT).read_bytes())
        if about["format"] > FORMAT:
            raise InputError(f"{path} was written in format {about['format']}. Upgrade fleetlearn to read it.")
        about = {key: about[key] for key in ("name", "number", "method", "model_bytes", "config")}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path / ABOUT} is damaged. Copy the node's folder again.") from error
    curve = []
    for line in (line for file in path.glob("curve*.jsonl") for line in file.read_bytes().splitlines()):
        with suppress(ValueError):  # a power cut may leave half a line
            curve.append(json.loads(line))
    curve.sort(key=lambda point: point["time_s"])
    return _Node(path, about, curve, read_outcomes(path, curve[-1] if curve else {}))


def _write(nodes: list[_Node], out: Path) -> None:
    all_s = sorted({point["time_s"] for node in nodes for point in node.curve})
    start_s = min(all_s[0], *(node.curve[-1].get(FIRST_CHECK_TIME, math.inf) for node in nodes))
    first_s = min(point["time_s"] for node in nodes for point in node.curve if "loss" in point)
    times_s = thinned(all_s[all_s.index(first_s) :], _MOST_POINTS)
    curve = [{"time_s": round(t - start_s, 3), **_fleet([node.at(t) for node in nodes])} for t in times_s]
    lasts, config = [node.curve[-1] for node in nodes], nodes[0].about["config"]
    result = Result(
        method="+".join(sorted({node.about["method"] for node in nodes})),
        seed=config["seed"],
        runtime="devices",
        nodes=sum("loss" in last for last in lasts),
        simulated_s=round(all_s[-1] - start_s),
        wall_s=all_s[-1] - start_s,
        samples_trained=sum(node.curve[-1]["steps"] * node.about["config"]["training"]["batch_size"] for node in nodes),
        **{name: value for name, value in curve[-1].items() if name != "time_s"},
        **{
            name: sum(last[name] for last in lasts)
            for name in ("models_sent", "samples_shared", "chats", "updates_refused")
        },
        messages_dropped=sum(last.get("messages_dropped", 0) for last in lasts),
        tenths={name: tenths([last[name] for last in lasts if name in last]) for name in ("loss", "accuracy")},
        model_outcomes=sum((node.outcomes for node in nodes), Counter()),
        model_bytes=nodes[0].about["model_bytes"],
        charged_model_bytes=nodes[0].about["model_bytes"],
        curve=curve,
        out=out,
    )
    rows = [
        {
            "node": node.about["number"],
            "name": node.about["name"],
            "final_samples": last["samples"],
            "steps": last["steps"],
        }
        | {name: last.get(name, math.nan) for name in ("loss", "accuracy")}
        for node, last in zip(nodes, lasts, strict=True)
    ]
    run_folder.write_table(out / run_folder.NODES, rows)
    run_folder.write_table(out / run_folder.METRICS, curve)
    tables = {name: config[name] for name in ("task", "training", "methods")}
    scenario = tables | {
        "world": {"map": "real devices", "learners": "vehicles"},
        "task": tables["task"] | {"name": "classify"},
    }
    (out / run_folder.SCENARIO).write_text(tomli_w.dumps(scenario), encoding="utf-8")
    (out / run_folder.VERSIONS).write_text(json.dumps({"fleetlearn": version("fleetlearn")}), encoding="utf-8")
    run_folder.write_result(out, result, run_folder.Identity(*[GATHERED] * 4))


def _fleet(points: list[dict[str, float]]) -> dict[str, Any]:
    scores = {name: [point[name] for point in points if name in point] for name in ("loss", "accuracy")}
    means = {name: fmean(values) if values else None for name, values in scores.items()}
    return means | {name: sum(point.get(own, 0) for point in points) for name, own in _TOTALS.items()}
