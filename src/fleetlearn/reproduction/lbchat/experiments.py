"""Making the runs, one on each core. Each has its own folder, so an interrupted study goes on where it stopped."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleetlearn.defaults import ROUTES
from fleetlearn.errors import InputError
from fleetlearn.experiment.driving import DrivingTest
from fleetlearn.experiment.folder import read_drive, read_run
from fleetlearn.learning.workers import available_cores
from fleetlearn.progress import Progress
from fleetlearn.reproduction.lbchat.claims import claims
from fleetlearn.reproduction.lbchat.findings import Findings, tables
from fleetlearn.reproduction.lbchat.published import VARIANTS


@dataclass(frozen=True)
class Scale:
    settings: dict[str, Any]
    seeds: int
    routes: int

    def score_file(self, run: Path) -> Path:
        return DrivingTest(routes=self.routes).file(run)


FULL = Scale({}, seeds=3, routes=ROUTES)
QUICK = Scale(
    {"duration": 180, "world.vehicles": 16, "task.drive_s": 180, "training.batch_size": 32, "evaluation.every_s": 15},
    seeds=1,
    routes=10,
)
TITLE = "LbChat, reproduced"
FILES = {f"{name}-{'lossy' if lossy else 'lossless'}": (name, lossy) for lossy in (True, False) for name in VARIANTS}
_MOST_AT_ONCE = 8  # each takes about 1.5 GB


def conduct(folder: Path, quick: bool, progress: Progress) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    scale = QUICK if quick else FULL
    runs = {folder / name / f"seed{seed}": (key, seed) for name, key in FILES.items() for seed in range(scale.seeds)}
    progress("experiments", 0)
    pool = ThreadPoolExecutor(min(available_cores(), _MOST_AT_ONCE))
    try:
        pending = [pool.submit(_run_and_drive, place, *key, seed, scale) for place, (key, seed) in runs.items()]
        for done, future in enumerate(as_completed(pending), 1):
            future.result()
            progress("experiments", done / len(runs))
    finally:
        pool.shutdown(cancel_futures=True)

    findings = Findings({}, {})
    for place, (key, _) in runs.items():
        findings.results.setdefault(key, []).append(read_run(place).result)
        findings.scores.setdefault(key, []).append(read_drive(scale.score_file(place)))
    values = findings.values() | {"claims": claims(findings) if scale.seeds > 1 else []}
    notes = [
        "Success is in percent: ours (95% interval) [published].",
        f"Seeds: {scale.seeds}, each on the same {scale.routes} routes for each task.",
        "SUMO and a small model stand in for CARLA and the paper's 52 MB model, whose size is charged on air.",
        *["This is a quick check on a small fleet, too short to confirm or refute anything."] * quick,
    ]
    return values | {"tables": tables(values), "notes": notes}, findings.charts()


def _run_and_drive(place: Path, name: str, lossy: bool, seed: int, scale: Scale) -> None:
    method = VARIANTS[name].method
    settings = scale.settings | {"radio.loss": "urban" if lossy else "none"}
    settings |= {f"methods.{method}.{key}": value for key, value in VARIANTS[name].settings.items()}
    if rate := VARIANTS[name].learning_rate:
        settings["training.learning_rate"] = rate
    assignments = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    _command("run", "city", f"--method={method}", f"--seed={seed}", "--jobs=1", f"--out={place}", *assignments)
    if not scale.score_file(place).exists():
        _command("drive", str(place), f"--routes={scale.routes}")


def _command(*arguments: str) -> None:
    """In a process of its own, since threads would wait for each other."""
    done = subprocess.run([sys.executable, "-P", "-m", "fleetlearn", *arguments], capture_output=True, text=True)
    if done.returncode == 2:
        raise InputError(done.stderr.rpartition("Error: ")[2].strip())
    if done.returncode:
        raise RuntimeError(f"fleetlearn {' '.join(arguments)} failed:\n{done.stderr[-2000:]}")
