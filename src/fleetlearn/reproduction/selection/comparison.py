"""Figures 6 and 7: the policies, solved exactly. Random draws give costs no finite mean, so these are medians."""

from collections.abc import Iterator

import numpy as np

from fleetlearn.allocation.fleets import arriving_fleet
from fleetlearn.allocation.policies import Policy
from fleetlearn.allocation.problem import Problem
from fleetlearn.arrays import Array
from fleetlearn.reproduction.selection.figure import Figure, able_fleet, able_of

_SELECTIONS = {"proposed": "optimal", "VBS": "vbs", "PBS": "pbs", "random": "random"}
_ALLOCATIONS = {"proposed": "optimal", "AOS": "aos", "ROS": "ros", "NOS": "nos"}
_ROAD_M = 100


def figures(random: np.random.Generator, fleets: int) -> Iterator[Figure]:
    def costs(policy: str, count: int, fleet: dict[str, Array], problem: Problem, able: Array) -> Array:
        ranks = fleet["speed_mps"][able], fleet["position_m"][able]
        chosen, found = Policy.named(policy).decide(problem[able], count, *ranks, "exact", random)
        return problem[able[chosen]].cost(*found)

    drawn, counts = [able_fleet(random, 8) for _ in range(fleets)], range(1, 9)
    worst = {
        name: [float(np.median([costs(policy, count, *each).max() for each in drawn])) for count in counts]
        for name, policy in _SELECTIONS.items()
    }
    at_four = {name: row[3] for name, row in worst.items()}
    yield Figure(
        "Figure 6: selection",
        "The proposed selection costs least, VBS and PBS a little less than random, and the gaps close with more.",
        f"For 4 vehicles: {_listed(at_four)}. For 8: {_listed({name: row[-1] for name, row in worst.items()})}.",
        at_four["proposed"] < min(at_four["VBS"], at_four["PBS"])
        and max(at_four["VBS"], at_four["PBS"]) < at_four["random"]
        and worst["random"][-1] / worst["proposed"][-1] < at_four["random"] / at_four["proposed"],
        ("vehicles selected", f"worst cost (median of {fleets} fleets)"),
        list(counts),
        worst,
    )

    each_vehicle = np.array([[costs(policy, 5, *each) for each in drawn] for policy in _ALLOCATIONS.values()])
    summary = {
        name: np.median(measure(each_vehicle, axis=2), axis=1).tolist()
        for name, measure in (("best", np.min), ("average", np.mean), ("worst", np.max))
    }
    proposed, aos, ros, nos = summary["worst"]
    yield Figure(
        "Figure 7: allocation",
        "The proposed scheme costs least, then ROS, then AOS, and NOS far more.",
        f"The worst of 5 vehicles' costs: {_listed(dict(zip(_ALLOCATIONS, summary['worst'], strict=True)))}. "
        "Variables that a scheme does not optimise are drawn uniformly from their feasible ranges.",
        proposed < ros < aos < nos,
        ("scheme", f"cost (median of {fleets} fleets)"),
        list(_ALLOCATIONS),
        summary,
    )

    rates, medians = [1, 2, 4, 8], dict[str, list[float]]()
    for rate in rates:
        passing = (arriving_fleet(random, rate, _ROAD_M) for _ in range(fleets // 2))
        enough = [(fleet, *found) for fleet in passing if len((found := able_of(fleet, _ROAD_M))[1]) >= 4]
        for name, policy in _SELECTIONS.items():
            medians.setdefault(name, []).append(float(np.median([costs(policy, 4, *each).max() for each in enough])))
    first, *_, last = medians["proposed"]
    yield Figure(
        f"Poisson arrivals on {_ROAD_M} m of road",
        "Vehicles arrive as a Poisson process; no figure varies its rate.",
        f"More traffic gives more choice: the cost of 4 falls from {first:.2f} to {last:.2f}.",
        None,
        ("arrivals each second", "worst cost (median)"),
        rates,
        medians,
    )


def _listed(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in values.items())
