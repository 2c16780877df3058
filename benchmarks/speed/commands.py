"""Every command and method on a small and a large input, and where an LbChat run's time goes."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from fleets import command, fleet

import fleetlearn
from fleetlearn.allocation.fleets import table_two_fleet
from fleetlearn.experiment.folder import write_table
from fleetlearn.learning.trainer import FleetTrainer
from fleetlearn.methods import BUILT_IN
from fleetlearn.sim.compute import Compute
from fleetlearn.sim.scoring import Scorer

SIZES = {"small": (8, 30), "large": (100, 60)}


def commands(folder: Path) -> None:
    seconds: dict[str, list[float]] = {}
    for size, (vehicles, duration_s) in SIZES.items():
        settings, out, table = fleet(vehicles, duration_s, folder), folder / size, folder / f"{size}-fleet.csv"
        columns = {"id": np.arange(vehicles**2)} | table_two_fleet(np.random.default_rng(0), vehicles**2)
        write_table(table, [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])
        timed = {
            "inspect": command("inspect", settings["world.trace"]),
            "run --method gossip": command("run", "--method=gossip", f"--out={out}-run", settings=settings),
            "compare, 2 methods x 2 seeds": command(
                "compare", "--methods=local,gossip", "--seeds=2", f"--out={out}", settings=settings
            ),
            "report": command("report", out),
            "report --export": command("report", out, "--export"),
            "allocate, of 64 and 10,000": command("allocate", table, "--select", vehicles // 2, "--coverage=100"),
            "enrol": command(
                "enrol", f"{out}-keys", *(f"car{n}" for n in range(vehicles)), "--data", settings["task.data"]
            ),
        }
        for name, finished in timed.items():
            seconds.setdefault(name, []).append(finished.seconds)
        for name in BUILT_IN:
            started = time.perf_counter()
            fleetlearn.run(method=name, set=settings, out=f"{out}-{name}")
            seconds.setdefault(f"{name}, in Python", []).append(time.perf_counter() - started)
    for arguments in (["--help"], ["methods"], ["init", "city", folder / "scenario.toml"]):
        seconds[str(arguments[0])] = [command(*arguments).seconds]
    print(f"{'seconds':32}" + "".join(f"{f'{size}: {n} for {s} s':>22}" for size, (n, s) in SIZES.items()))
    for name, own in seconds.items():
        print(f"{name:32}" + "".join(f"{value:22.2f}" for value in own))


def lbchat(folder: Path) -> None:
    spent: Counter[str] = Counter()

    def timing(owner: type, name: str, label: str) -> Any:
        work: Callable[..., Any] = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            try:
                return work(*arguments)
            finally:
                spent[label] += time.perf_counter() - started

        return mock.patch.object(owner, name, timed)

    with (
        timing(FleetTrainer, "advance", "training"),
        timing(Compute, "_run", "losses and top-k for chats"),
        timing(Scorer, "score", "held-out scores"),
    ):
        result = fleetlearn.run("city", "lbchat", out=folder / "city")
    spent["the method's own code, radio and engine"] = result.wall_s - spent.total()
    print(f"lbchat in city: {result.wall_s:.1f} s, loss {result.loss}")
    for label, seconds in spent.items():
        print(f"  {label:42}{seconds:6.1f} s, {seconds / spent['training']:4.0%} of training")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fleetlearn.run(set=fleet(4, 10, Path(scratch)), out=Path(scratch, "warm-up"))
        commands(Path(scratch))
        lbchat(Path(scratch))
