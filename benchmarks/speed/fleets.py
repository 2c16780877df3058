"""Made-up fleets of any size at the town's density, and commands that are timed with their peak memory."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

VEHICLES_PER_KM2, SPEED_MPS, FEATURES = 32, 6, 196


class Finished(NamedTuple):
    seconds: float
    peak_bytes: int
    answer: Any


def fleet(vehicles: int, duration_s: int, folder: Path) -> dict[str, Any]:
    """The settings of vehicles that wander within a square, and learn ten classes of feature vectors."""
    random, side_m = np.random.default_rng(0), 1000 * (vehicles / VEHICLES_PER_KM2) ** 0.5
    heading = random.uniform(0, 2 * np.pi, (vehicles, 1)) + random.normal(0, 0.15, (vehicles, duration_s + 1)).cumsum(1)
    xy = random.uniform(0, side_m, (2, vehicles, 1)) + SPEED_MPS * np.stack([np.cos(heading), np.sin(heading)]).cumsum(
        2
    )
    xy = side_m - abs(xy % (2 * side_m) - side_m)
    rows = np.column_stack([*np.indices(heading.shape).reshape(2, -1), *xy.reshape(2, -1)])
    trace, data, units = (folder / f"{vehicles}-{duration_s}{end}" for end in (".csv", ".npz", "-units.csv"))
    np.savetxt(trace, rows, "%d,%d,%.1f,%.1f", header="id,time,x,y", comments="")
    np.savetxt(units, random.uniform(0, side_m, (1 + vehicles // 16, 2)), "%.0f,%.0f", header="x,y", comments="")
    y = np.arange(200 + 20 * vehicles) % 10
    x = random.normal(size=(10, FEATURES))[y] + 4 * random.standard_normal((len(y), FEATURES), np.float32)
    np.savez(data, x=x.astype(np.float32), y=y, split=np.arange(len(y)) < 200)
    return {
        "duration": duration_s,
        "world.trace": str(trace),
        "world.rsus": str(units),
        "task.name": "classify",
        "task.data": str(data),
        "training.batch_size": 16,
        "radio.model_mb": 52,
    }


def command(*arguments: object, settings: dict[str, Any] | None = None) -> Finished:
    assignments = [f"--set={key}={json.dumps(value)}" for key, value in (settings or {}).items()]
    started = time.perf_counter()
    words = [sys.executable, "-m", "fleetlearn", *map(str, arguments), *assignments]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(words)} failed")
    return Finished(time.perf_counter() - started, 1024 * usage.ru_maxrss, "--json" in words and json.loads(output))
