"""Each method in the simulator and as real processes, on one scenario: python benchmarks/rehearsal.py [METHOD...]"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import fleetlearn

NODES, DURATION_S, CLASSES, FEATURES = 6, 240, 6, 12
METHODS = ("gossip", "lbchat", "edge", "good", "convoy")


def scenario(folder: Path) -> dict[str, object]:
    """Vehicles that circle two roadside units at different speeds, each with few of the classes."""
    random = np.random.default_rng(0)
    y = np.arange(6000) % CLASSES
    np.savez(
        folder / "data.npz", x=random.normal(size=(CLASSES, FEATURES))[y] + random.normal(size=(6000, FEATURES)), y=y
    )
    rows = [
        f"v{n},{t},{400 * np.cos(n + t * (6 + 2 * n) / 400):.1f},{250 * np.sin(n + t * (6 + 2 * n) / 400):.1f}"
        for n in range(NODES)
        for t in range(DURATION_S + 1)
    ]
    (folder / "trace.csv").write_text("\n".join(["id,time,x_m,y_m", *rows]))
    (folder / "two.csv").write_text("x,y\n-250,0\n250,0\n")
    (folder / "six.csv").write_text("\n".join(["x,y", *(f"{100 * n},0" for n in range(NODES))]))
    return {
        "duration": DURATION_S,
        "world": {"trace": folder / "trace.csv", "rsus": folder / "two.csv"},
        "radio": {"range_m": 350, "model_mb": 5},
        "task": {"name": "classify", "data": folder / "data.npz", "split": "dirichlet", "dirichlet_alpha": 0.2},
        "training": {"batch_size": 16, "steps_per_second": 2, "learning_rate": 0.003},
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        usual = scenario(folder)
        print(f"Alone: {fleetlearn.run(method='local', set=usual, out=folder / 'local').accuracy:.2%}")
        print("| method | accuracy, simulated | rehearsed | models received, simulated | rehearsed | wall time, s |")
        for method in sys.argv[1:] or METHODS:
            units = {"world.learners": "rsus", "world.rsus": folder / "six.csv"} if method == "good" else {}
            simulated, rehearsed = (
                start(method=method, set=usual | units, out=folder / f"{method}-{start.__name__}")
                for start in (fleetlearn.run, fleetlearn.rehearse)
            )
            print(
                f"| `{method}` | {simulated.accuracy:.2%} | {rehearsed.accuracy:.2%} | {simulated.models_received:.0f} "
                f"| {rehearsed.models_received:.0f} | {simulated.wall_s:.1f} and {rehearsed.wall_s:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
