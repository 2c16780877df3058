"""The engine alone, and how time and memory grow with the fleet and with the run's length, all under `gossip`."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from fleets import Finished, command, fleet


def gossip(settings: dict[str, Any], folder: Path) -> Finished:
    command("inspect", settings["world.trace"])  # so that the run finds it in the cache
    finished = command("run", "--method=gossip", "--json", f"--out={folder}/run", settings=settings)
    shutil.rmtree(folder / "run")
    return finished


def main(folder: Path) -> None:
    untrained = fleet(1000, 200, folder) | {"training.steps_per_second": 1e-4, "evaluation.every_s": 200}
    run = gossip(untrained, folder).answer
    print(
        f"1,000 vehicles, training off: {run['simulated_s'] / run['wall_s']:.1f} simulated seconds a second, ", end=""
    )
    print(f"with {run['chats'] / run['simulated_s']:.0f} chats in each")
    for vehicles, duration_s in ((100, 30), (1000, 30), (10_000, 30), (100, 300)):
        _, peak_bytes, run = gossip(fleet(vehicles, duration_s, folder), folder)
        own_bytes, each_us = 3 * vehicles * run["model_bytes"], 1e6 * run["wall_s"] / vehicles / duration_s
        print(
            f"{vehicles:6,} vehicles for {duration_s:3} s: {each_us:4.0f} microseconds a vehicle-second, "
            f"{peak_bytes / 1e9:.2f} GB at the peak, of which models and optimisers {own_bytes / 1e9:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
