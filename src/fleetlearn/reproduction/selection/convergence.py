"""Figures 2 to 5: the paper's four algorithms at work, each on one fleet."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fleetlearn.allocation import exact, paper
from fleetlearn.allocation.camera import Camera
from fleetlearn.allocation.subgradient import ascend
from fleetlearn.reproduction.selection.figure import Figure, able_fleet

_CLOSE = 0.05
_POWER_CAP_W = 0.5


def figures(random: np.random.Generator) -> Iterator[Figure]:
    fleet, whole, able = able_fleet(random, 5)
    chosen, best = exact.select(whole[able], 5, random)
    problem = whole[able[chosen]]
    optimum = problem.cost(*best).max()

    # The multiplier of a cap that doesn't bind stays at 0, so the cap is lowered and the deadlines are lifted.
    capped = replace(whole, deadline_s=np.full(len(whole), 60.0)).up_to_power(np.array(_POWER_CAP_W))
    steps = list(ascend(capped, best.iterations))
    gap = capped.cost(*steps[-1].best).max() / capped.cost(*exact.resources(capped, best.iterations)).max() - 1
    yield Figure(
        "Figure 2: Algorithm 1",
        "Every vehicle's multiplier converges.",
        f"With power capped at {_POWER_CAP_W} W, {len(steps)} steps end {abs(gap):.1%} above the optimum.",
        bool(gap < _CLOSE),
        ("step", "multiplier of the power cap"),
        list(range(1, len(steps) + 1)),
        {f"V{n + 1}": [step.multipliers[1, n] for step in steps] for n in range(len(whole))},
    )

    memories = np.array(list(paper.harmonies(problem, best.cpu_hz, best.power_w, random)))
    shown = np.unique(np.geomspace(1, len(memories), 200).astype(int))
    wanted = math.exp(-best.iterations)
    yield Figure(
        "Figure 3: Algorithm 2",
        "The memory narrows within about 20 improvisations, and converges to 0.0146.",
        f"It spans {np.ptp(memories[19]):.3f} after 20, and ends at {memories[-1, 0]:.4f}; "
        f"the optimum is {wanted:.4f}. Table II's deadlines rule out 0.0146.",
        bool(abs(memories[-1, 0] - wanted) < 1e-3),
        ("improvisation", "theta"),
        shown.tolist(),
        {"largest": memories[shown - 1].max(1).tolist(), "smallest": memories[shown - 1].min(1).tolist()},
        x_scale="decades",
    )

    runs = [[problem.cost(*found).max() for found in paper.alternations(problem, random)] for _ in range(5)]
    longest, ratios = max(map(len, runs)), [min(costs) / optimum for costs in runs]
    yield Figure(
        "Figure 4: Algorithm 3",
        "The cost converges in a few alternations.",
        f"Five starts end within {longest - 1} alternations, "
        f"at {min(ratios):.2f} to {max(ratios):.2f} times the optimum.",
        longest <= 10,
        ("alternation", "worst cost"),
        list(range(longest)),
        {f"start {n + 1}": costs for n, costs in enumerate(runs)} | {"optimum": [optimum] * longest},
        y_scale="log",
    )

    first = next(paper.additions(whole[able], 1, random))
    costs = {int(able[place]): cost for place, cost in first.costs.items()}
    blur_px, taken = Camera().blur_px(fleet["speed_mps"]), int(able[first.chosen[0]])
    cheapest = int(able[exact.select(whole[able], 1, random)[0][0]])
    yield Figure(
        "Figure 5: Algorithm 4's first choice",
        "Blurred vehicles are left out, and the cheapest of the others is added.",
        f"{len(whole) - len(able)} of {len(whole)} are too blurred or leave too soon. It adds V{taken + 1}; "
        f"the exact solver's cheapest is V{cheapest + 1}.",
        taken == cheapest,
        ("vehicle (blur in pixels)", "cost"),
        [f"V{n + 1} ({blur_px[n]:.1f})" for n in range(len(whole))],
        {"cost alone": [costs.get(n) for n in range(len(whole))]},
    )
