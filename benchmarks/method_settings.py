"""Held-out loss on a short driving scenario, with one setting changed at a time.

The seeds are not those of any reported result. Finished runs are kept in `--out`, so it can be resumed.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import fleetlearn

SEEDS = (100, 101)
SCENARIO = {"duration": 400, "evaluation.every_s": 400}
_RATE = "training.learning_rate"
# For each method, the settings that its changes start from, and the values to try.
TRIALS: dict[str, tuple[dict[str, object], dict[str, list[object]]]] = {
    "lbchat": (
        {"dropped_as_zeros": False, "least_chance": 0.5, "time_value": 0.001},
        {
            "dropped_as_zeros": [True],
            "least_chance": [0],
            "time_value": [0.005],
            "norm_penalty": [0.01],
            "balance_penalty": [0.1],
            _RATE: [0.002, 0.008],
        },
    ),
    "proxskip": (
        {"probability": 0.3, "correction": 1},
        {"probability": [0.1, 1], "correction": [0, 0.5], _RATE: [0.008]},
    ),
    "rsu-l": (
        {"every_s": 2, "share": 0.5, "world.rsus": 4},
        {"every_s": [60], "share": [0.25, 0.75], "world.rsus": [16], _RATE: [0.008]},
    ),
    "dfl-dds": ({"round_s": 15}, {"round_s": [5, 30, 60], _RATE: [0.002, 0.008]}),
    "powerloss": (
        {"validation_share": 0.1, "budget_s": 15},
        {"validation_share": [0.03], "budget_s": [5, 30], _RATE: [0.002, 0.008]},
    ),
}
CHANGES: list[tuple[str, dict[str, object]]] = [
    (method, change)
    for method, (_, tried) in TRIALS.items()
    for change in [{}, *({key: value} for key, values in tried.items() for value in values)]
]


def label(method: str, change: dict[str, object]) -> str:
    return " ".join([method, *(f"{key}={value}" for key, value in change.items())])


def one_run(method: str, change: dict[str, object], seed: int, out: Path) -> fleetlearn.Result:
    changed = TRIALS[method][0] | change
    settings = SCENARIO | {key if "." in key else f"methods.{method}.{key}": value for key, value in changed.items()}
    return fleetlearn.run("city", method, set=settings, seed=seed, jobs=1, out=out / f"{label(method, change)} {seed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/method-settings"))
    out = parser.parse_args().out
    with ProcessPoolExecutor() as pool:
        pending = [[pool.submit(one_run, *change, seed, out) for seed in SEEDS] for change in CHANGES]
        for change, futures in zip(CHANGES, pending, strict=True):
            results = [future.result() for future in futures]
            losses = "  ".join(f"{result.loss:.3f}" for result in results)
            received = fmean(result.models_received / result.models_sent for result in results)
            print(f"{label(*change):32}  loss {losses}  models received {received:.0%}", flush=True)


if __name__ == "__main__":
    main()
