"""The two-domain experiment, its sweeps and its ablations. Each run has its own folder, so a study can be resumed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fleetlearn import api
from fleetlearn.errors import InputError
from fleetlearn.experiment.results import Result
from fleetlearn.files import digest, replacing
from fleetlearn.progress import Progress
from fleetlearn.reproduction.good import domains, findings
from fleetlearn.tasks.classify.signs import drawn_house_numbers, drawn_signs
from fleetlearn.tasks.classify.task import read_dataset


class Variant(NamedTuple):
    table: str
    label: str
    method: str = "good"
    settings: dict[str, Any] | None = None
    backhaul: str = "full"

    @property
    def folder(self) -> str:
        return "-".join(f"{self.backhaul} {self.label}".lower().replace(",", "").replace("=", "").split())


UNITS, ROUNDS, ROUND_S, BATCH_SIZE = (5, 5), {"ring": 30, "full": 15}, 10, 32
_PLAIN = {"groups": 1, "weighted_merge": False, "regroup_every": 10**6}
_COMPARED = [
    ("GOOD", "good", None),
    ("federated averaging", "fedavg", {"round_s": ROUND_S}),
    ("plain gossip", "good", _PLAIN),
    ("pairwise gossip", "gossip", None),
    ("local", "local", None),
]
VARIANTS = [
    *(Variant(table, *each, backhaul) for table, backhaul in findings.LAYOUTS.items() for each in _COMPARED),
    *(Variant("alpha", f"alpha = {alpha}", settings={"alpha": alpha}) for alpha in (1, 20)),
    *(Variant("M", f"M = {rounds}", settings={"regroup_every": rounds}) for rounds in (1, 3, 10)),
    Variant("Ablations", "no weighting", settings={"weighted_merge": False}),
    Variant("Ablations", "no regrouping", settings={"regroup": False}),
    Variant("Ablations", "neither", settings={"weighted_merge": False, "regroup": False}),
    Variant("Ablations", "scored under own models, as published", settings={"one_reference": False}),
]
TITLE = "GOOD, reproduced"
_DATA = "images.npz"
FILES = (_DATA, *(variant.folder for variant in VARIANTS))
_SUPPLYING = (
    "The paper uses CIFAR-10 and SVHN. To do so, save each as a .npz with x (N x 32 x 32 x 3, uint8), y and split "
    "(0 train, 1 test), and give --data cifar10.npz --data svhn.npz. docs/good.md has the lines that do it."
)


def conduct(
    folder: Path, quick: bool, progress: Progress, data: Sequence[Path] = ()
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    arrays = _deal(folder, data, 100 if quick else 10_000, progress)
    epoch_steps = np.count_nonzero(~arrays["split"]) / sum(UNITS) / BATCH_SIZE
    shared = domains.settings(folder / _DATA, UNITS) | {
        "training": {"batch_size": BATCH_SIZE, "steps_per_second": epoch_steps / ROUND_S},
        "methods.good": {"groups": len(UNITS), "round_s": ROUND_S},
        "evaluation.samples": 32 if quick else 128,
    }
    seeds = range(1 if quick else 3)
    runs: dict[str, dict[str, list[Result]]] = {}
    for number, variant in enumerate(VARIANTS):
        progress("experiments", number / len(VARIANTS))
        settings = shared | {"duration": ROUNDS[variant.backhaul] * ROUND_S + 1, "radio.backhaul": variant.backhaul}
        settings |= {f"methods.{variant.method}.{key}": value for key, value in (variant.settings or {}).items()}
        results = api.compare("roadside", [variant.method], set=settings, seeds=seeds, out=folder / variant.folder)
        for failed in (result for result in results if result.error):
            raise RuntimeError(f"{failed.out} failed: {failed.error}")
        runs.setdefault(variant.table, {})[variant.label] = results
    progress("experiments", 1)
    names = [path.stem for path in data] or ["drawn signs", "drawn house numbers"]
    values, charts = findings.summarise(runs, arrays, names, domains.true_groups(UNITS))
    notes = [
        f"Ten units, five for each of {' and '.join(names)}, train one epoch a round. K = 2, alpha = 5 and M = 5 "
        f"unless a row says otherwise. Seeds: {len(seeds)}. Sweeps and ablations are on the full mesh.",
        "Accuracy is in percent, on each unit's own test set. Transmissions count models that arrive, with those for "
        "scoring. Plain gossip has GOOD's rounds in one group; pairwise gossip swaps with a neighbour every second.",
        "The paper trains ResNet-18, and reports about 83 on CIFAR-10 and 95 on SVHN, against 62 and 91 for federated "
        "averaging. A small CNN stands in here.",
        _SUPPLYING,
        *["This is a quick check on a hundred images for each unit, too few to confirm or refute anything."] * quick,
    ]
    return values | {"notes": notes}, charts


def _deal(folder: Path, data: Sequence[Path], most_samples: int, progress: Progress) -> dict[str, Any]:
    if data and (len(data) != len(UNITS) or not all(path.exists() for path in data)):
        raise InputError(f"--data: give two image sets that exist, not {' and '.join(map(str, data))}. {_SUPPLYING}")
    sets = [read_dataset(str(path), domains.SIDE, progress) for path in data] or [drawn_signs(), drawn_house_numbers()]
    arrays = domains.deal(sets, UNITS, most_samples, seed=0)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / _DATA) as draft:
        np.savez(draft, allow_pickle=False, **arrays)
        if (folder / _DATA).exists() and digest(draft) != digest(folder / _DATA):
            raise InputError(f"--out: {folder} holds a study of other data. Choose another folder.")
    return arrays
