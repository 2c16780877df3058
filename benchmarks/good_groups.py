"""Whether GOOD finds the true groups among real image domains, and how it scores beside the other methods.

Give three image sets. Runs are kept in the output folder, so an interrupted benchmark goes on where it stopped.
"""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np

import fleetlearn
from fleetlearn.progress import silent
from fleetlearn.reproduction.good import domains
from fleetlearn.tasks.classify.task import read_dataset

MIXES = [(5, 5), (7, 3), (3, 3, 3), (5, 3, 2)]
ONE_DOMAIN, SAMPLES_EACH = (10,), 600
OUTAGE = {"units": [1, 4, 8], "start_s": 105, "end_s": 205}


def variants(units: tuple[int, ...]) -> dict[str, tuple[str, dict[str, object]]]:
    count = max(2, len(units))
    return {
        "good": ("good", {}),
        "good, K given": ("good", {"groups": count}),
        "told the groups": ("good", {"first_groups": domains.true_groups(units), "regroup": False}),
        "own models, K given": ("good", {"groups": count, "one_reference": False}),
        "a third down": ("good", {}),
        **{name: (name, {}) for name in ("fedavg", "gossip", "local")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs=3)
    parser.add_argument("--out", type=Path, default=Path("runs/good-groups"))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--only", nargs="+", help="variants to run; by default, all")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    sets = [read_dataset(path, domains.SIDE, silent) for path in arguments.data]
    arguments.out.mkdir(parents=True, exist_ok=True)
    for units in [*MIXES, ONE_DOMAIN]:
        results: dict[str, list[fleetlearn.Result]] = {}
        for seed in arguments.seeds:
            stem = f"{'-'.join(map(str, units))}-seed{seed}"
            data = arguments.out / f"{stem}.npz"
            if not data.exists():
                np.savez(data, **domains.deal(sets[: len(units)], units, SAMPLES_EACH, seed))
            for name, (method, own) in variants(units).items():
                if name in (arguments.only or [name]):
                    settings = domains.settings(data, units) | {"methods.good": own, "evaluation.every_s": 300}
                    settings["world.outages"] = [OUTAGE] * (name == "a third down")
                    out = arguments.out / f"{stem}-{name}"
                    result = fleetlearn.run("roadside", method, set=settings, seed=seed, out=out, jobs=arguments.jobs)
                    results.setdefault(name, []).append(result)
        for name, runs in results.items():
            found = sum(run.groups == domains.true_groups(units) for run in runs)
            accuracy = fmean(run.accuracy or 0 for run in runs)
            print(f"{units!s:10} {name:20} accuracy {accuracy:.1%}  true groups in {found} of {len(runs)}", flush=True)


if __name__ == "__main__":
    main()
