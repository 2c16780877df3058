"""The time and the energy that each policy of the `edge` method needs to reach one accuracy.

Finished runs are kept in `--out`, so it can be resumed.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import fleetlearn

SEEDS = (0, 1, 2)
DURATIONS_S = (1440, 2880, 8640)
POLICIES: dict[str, dict[str, object]] = {
    "the default": {},
    "optimal, taking turns": {"share_time": False},
    **{
        policy: {"policy": policy, "take_turns": False, "share_time": False}
        for policy in ("optimal", "random+nos", "random", "vbs", "pbs", "ros", "aos", "nos")
    },
}


def needed(name: str, seed: int, options: argparse.Namespace) -> tuple[float, float]:
    """The rate is constant, so a run that falls short is made again for longer and begins the same."""
    settings = {"world.map": options.map, "task.data": options.data, "methods.edge": POLICIES[name]}
    settings |= {"training.schedule": "constant", "evaluation.samples": 16}
    for duration_s in DURATIONS_S:
        out = options.out / f"{name} {seed} {duration_s}"
        curve = fleetlearn.run("edge", set=settings | {"duration": duration_s}, seed=seed, jobs=1, out=out).curve
        points = np.array([[point.get(key) or 0 for key in ("accuracy", "time_s", "energy_j")] for point in curve])
        for after in np.flatnonzero(points[:, 0] >= options.accuracy):
            around = points[after - 1 : after + 1].T
            time_s, energy_j = (float(np.interp(options.accuracy, around[0], spent)) for spent in around[1:])
            return time_s, energy_j
    return np.inf, np.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--accuracy", type=float, default=0.5)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/edge-policies"))
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs) as pool:
        pending = {name: [pool.submit(needed, name, seed, options) for seed in SEEDS] for name in POLICIES}
        for name, futures in pending.items():
            time_s, energy_j = np.array([future.result() for future in futures]).T
            measures = {"time (s)": time_s, "energy (J)": energy_j, "weighted": (time_s + energy_j) / 2}
            shown = (
                f"{key} {each.mean():,.0f} ({each.min():,.0f}-{each.max():,.0f})" for key, each in measures.items()
            )
            print(f"{name:26}", *shown, sep="  ", flush=True)


if __name__ == "__main__":
    main()
