"""The study's tables and charts."""

from statistics import fmean
from typing import Any

import numpy as np
import torch

from fleetlearn.arrays import Array
from fleetlearn.experiment.folder import NODES, read_rows
from fleetlearn.experiment.results import Result
from fleetlearn.report.charts import chart
from fleetlearn.report.summary import size
from fleetlearn.tasks.classify.models import cnn

LAYOUTS = {"Ring, 30 rounds": "ring", "Full mesh, 15 rounds": "full"}
_OTHER_TESTS = 500


def summarise(
    runs: dict[str, dict[str, list[Result]]], data: dict[str, Array], names: list[str], groups: list[list[int]]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """`runs` holds each table's rows, each with a run for each seed."""
    published = {"GOOD": runs["Full mesh, 15 rounds"]["GOOD"]}
    runs = {table: rows if table in LAYOUTS else published | rows for table, rows in runs.items()}
    figures = [
        {"table": table, "variant": label, **_figures(results, data, groups)}
        for table, rows in runs.items()
        for label, results in rows.items()
    ]
    tables: dict[str, list[dict[str, str]]] = {}
    for each in figures:
        row = {"variant": each["variant"], "mean": f"{100 * each['accuracy']:.1f}"}
        row |= {name: f"{100 * value:.1f}" for name, value in zip(_apart(names), each["by_domain"], strict=True)}
        row["on the other domain"] = f"{100 * each['other_domain']:.1f}"
        row["true groups"] = f"{each['true_groups']} of {each['seeds']}"
        row |= {"transmissions": f"{each['transmissions']:,.0f}", "sent": size(each["bytes_sent"])}
        tables.setdefault(each["table"], []).append(row)
    charts = [chart(rows, "models_received", "accuracy") | {"title": table} for table, rows in runs.items()]
    return {"figures": figures, "tables": tables}, charts


def _apart(names: list[str]) -> list[str]:
    return [f"{number}: {name}" for number, name in enumerate(names, 1)]


def _figures(results: list[Result], data: dict[str, Array], groups: list[list[int]]) -> dict[str, Any]:
    own = np.array([[float(row["accuracy"]) for row in read_rows(result.out / NODES)] for result in results])
    return {
        "seeds": len(results),
        "accuracy": float(own.mean()),
        "by_domain": [float(own[:, group].mean()) for group in groups],
        "other_domain": fmean(_on_others(result, data, group) for result in results for group in groups),
        "true_groups": sum(result.groups == groups for result in results),
        "transmissions": fmean(result.models_received for result in results),
        "bytes_sent": fmean(result.bytes_sent for result in results),
    }


@torch.no_grad()
def _on_others(result: Result, data: dict[str, Array], group: list[int]) -> float:
    """The accuracy of a group's models on test images of the units outside it."""
    rows = np.flatnonzero(data["split"] & ~np.isin(data["node"], group))
    rows = rows[:: -(-len(rows) // _OTHER_TESTS)]
    images = torch.from_numpy(data["x"][rows]).permute(0, 3, 1, 2) / 255
    model, scores = cnn(images.shape[1:], int(data["y"].max()) + 1), []
    for unit in group:
        model.load_state_dict(result.weights(unit))
        scores.append(np.mean(model(images).argmax(1).numpy() == data["y"][rows]))
    return fmean(scores)
