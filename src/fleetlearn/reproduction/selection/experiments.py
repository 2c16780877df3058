"""All the figures, with whether each shows what the paper says."""

import json
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fleetlearn.files import replacing
from fleetlearn.progress import Progress
from fleetlearn.reproduction.selection import comparison, convergence, sensitivity

TITLE = "Vehicle selection and resource allocation, reproduced"
FILES = ("figures.json",)
_FIGURES = 13


def conduct(folder: Path, quick: bool, progress: Progress) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    one_fleet, many_fleets = np.random.default_rng(0).spawn(2)
    fleets, figures = 20 if quick else 200, []
    progress("figures", 0)
    for figure in chain(convergence.figures(one_fleet), comparison.figures(many_fleets, fleets), sensitivity.figures()):
        figures.append(figure)
        progress("figures", len(figures) / _FIGURES)
    verdicts = {True: "holds", False: "differs", None: ""}
    rows = [{"figure": each.name, "the paper's claim": verdicts[each.holds], "here": each.ours} for each in figures]
    notes = [
        "Fleets follow the paper's Table II. It gives no model size, top frequency, transmit energy or weights: "
        "these are 1 Mbit, 1 to 2.5 GHz, 5 J and 0.5 each.",
        "The paper's figures are compared by what its text says of them.",
    ]
    values = {"figures": list(map(asdict, figures)), "tables": {"Findings": rows}, "notes": notes}
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / FILES[0]) as draft:
        draft.write_text(json.dumps(values["figures"], indent=1), encoding="utf-8")
    return values, [figure.chart() for figure in figures]
