"""Convoy beside its rivals, on seeds that nothing was tuned on. Finished runs are kept, so it can be resumed."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import fleetlearn
from fleetlearn.experiment.folder import read_drives
from fleetlearn.report.statistics import estimate

SEEDS, ROUTES = range(5), 100
SAMPLES = {"share_samples": True}
SIGNS_RATE = {"training.learning_rate": 0.014, "training.warmup_s": 200}
"""On seed 100 it was the best of those tried, for each method alike."""
SPARSE_RATE = {"training.learning_rate": 0.004, "training.warmup_s": 100}


class Row(NamedTuple):
    method: str
    duration_s: int
    settings: dict[str, Any] = {}  # noqa: RUF012
    """A key without a dot is the method's."""
    seeds: range = SEEDS
    drives: bool = False

    @property
    def label(self) -> str:
        return " ".join(
            [self.method, f"{self.duration_s}s", *(f"{key}={value}" for key, value in self.settings.items())]
        )


ABLATIONS = [{}, {"in_packets": False}, {"catch_up": False}, {"by_experience": False}, {"bits": 8}, {"bits": 4}]
ABLATIONS += [{"world.rsus": 9}]
STUDIES = {
    "city": [
        Row("convoy", 600),
        Row("lbchat", 1200, drives=True),
        Row("convoy", 1200, drives=True),
        Row("cached-dfl", 1200, seeds=range(1)),
        *(Row(ceiling, 600, seeds=range(1)) for ceiling in ("fedavg", "centralised")),
    ],
    "signs": [
        Row("convoy", 600, SAMPLES | SIGNS_RATE),
        Row("lbchat", 1200, SIGNS_RATE),
        Row("convoy", 600, SIGNS_RATE),
        *(Row(method, 1200, SIGNS_RATE) for method in ("gossip", "dfl-dds", "cached-dfl")),
        Row("powerloss", 1200, SIGNS_RATE, range(1)),
        *(Row(ceiling, 600, SIGNS_RATE, range(1)) for ceiling in ("fedavg", "centralised")),
    ],
    "shared": [Row("convoy", 300), Row("lbchat", 600)],
    "real": [Row("convoy", 300), Row("lbchat", 300)],
    "sparse": [
        Row("convoy", 1200, SAMPLES | SPARSE_RATE),
        *(Row(method, 1200, SPARSE_RATE) for method in ("lbchat", "convoy", "gossip")),
        Row("convoy", 1200, SPARSE_RATE | {"by_experience": False}),
    ],
    "short-range": [Row("convoy", 300, {"world.rsus": units}, range(3)) for units in (0, 16)],
    "ablations": [Row("convoy", 300, settings, range(3)) for settings in ABLATIONS],
}


def scenario(study: str, options: argparse.Namespace) -> dict[str, Any]:
    """How it differs from `city`."""
    signs = {"task.name": "classify", "task.data": options.data, "task.model": "cnn", "task.split": "dirichlet"}
    signs |= {"radio.model_mb": 52, "training.batch_size": 16}
    changes: dict[str, dict[str, Any]] = {
        "signs": signs | {"world.map": options.map},
        "shared": {"radio.shared_channel": True},
        "short-range": {"radio.range_m": 100},
        "real": {"radio.model_mb": 0, "radio.sample_kb": 0},
        "sparse": signs | {"world.trace": options.trace, "world.start_s": options.start_s},
    }
    return changes.get(study, {})


def measure(study: str, row: Row, seed: int, options: argparse.Namespace) -> dict[str, float | None]:
    settings = scenario(study, options) | {"duration": row.duration_s, "evaluation.every_s": row.duration_s}
    settings |= {key if "." in key else f"methods.{row.method}.{key}": value for key, value in row.settings.items()}
    out = options.out / study / f"{row.label} {seed}"
    result = fleetlearn.run("city", row.method, set=settings, seed=seed, jobs=1, out=out)
    found = {"loss": result.loss} if result.accuracy is None else {"accuracy %": 100 * result.accuracy}
    found |= {"GB": result.bytes_sent / 1e9, "thousand samples": result.samples_shared / 1e3}
    if row.drives:
        score = (read_drives(out) or fleetlearn.drive(out, routes=ROUTES))[0]
        found |= {f"{task} %": 100 * score.success(task) for task in score.outcomes}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", type=Path, help="Bologna's acosta_buslanes.net.xml")
    parser.add_argument("data", type=Path, help="GTSRB, as a .npz file")
    parser.add_argument("trace", type=Path, help="a sparse real trace")
    parser.add_argument("--start-s", type=int, default=2582, help="where its busiest 1,200 s begin")
    parser.add_argument("--study", choices=STUDIES, action="append", help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs/convoy"))
    options = parser.parse_args()
    rows = [(study, row) for study in options.study or STUDIES for row in STUDIES[study]]
    with ProcessPoolExecutor() as pool:
        pending = [[pool.submit(measure, study, row, seed, options) for seed in row.seeds] for study, row in rows]
        for (study, row), futures in zip(rows, pending, strict=True):
            runs = [future.result() for future in futures]
            print(f"{study}: {row.label}")
            for name in runs[0]:
                mean, half = estimate(name, [run[name] for run in runs]).values()
                print(f"    {name:18}{mean:9.3f}" + (f" ± {half:.3f}" if half else ""), flush=True)


if __name__ == "__main__":
    main()
