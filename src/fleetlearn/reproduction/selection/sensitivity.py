"""Figures 8 to 10: one vehicle's optimum, as its data, processor and place change."""

from collections.abc import Iterator

import numpy as np

from fleetlearn.allocation.plan import allocate
from fleetlearn.arrays import Array
from fleetlearn.reproduction.selection.figure import Figure

# The middle of Table II's ranges, but slow and near the entrance, so that its deadline binds only in Figure 10.
_VEHICLE = {
    "speed_mps": 3,
    "position_m": 1,
    "data_bits": 840_000,
    "cycles_per_bit": 1250,
    "model_bits": 1e6,
    "link_state": 4e6,
    "max_cpu_hz": 2e9,
}


def figures() -> Iterator[Figure]:
    sizes_kb, links = np.linspace(60, 150, 10), (3e6, 4e6, 5e6)
    found = _sweep([[{"data_bits": 8000 * kb, "link_state": link} for kb in sizes_kb] for link in links])
    for part, measure in (("a", "energy_j"), ("b", "time_s")):
        values = found[measure]
        yield Figure(
            f"Figure 8{part}: data and link",
            "It rises with the data, ever more slowly, and falls with a better link.",
            f"From {values[1, 0]:.2f} at 60 kB to {values[1, -1]:.2f} at 150 kB, on the middle link.",
            _rises(values) and _rises(-np.diff(values)) and _rises(-values.T),
            ("data (kB)", _TITLES[measure]),
            sizes_kb.tolist(),
            {f"link state {link:g}": row.tolist() for link, row in zip(links, values, strict=True)},
        )

    tops_ghz, weights = np.linspace(0.3, 1.5, 13), (0.2, 0.5, 0.8)
    found = _sweep([[{"max_cpu_hz": 1e9 * ghz, "energy_weight": weight} for ghz in tops_ghz] for weight in weights])
    for part, measure, sign, said in (
        ("a", "time_s", -1, "Time falls as the top frequency rises, and rises with the weight of energy."),
        ("b", "energy_j", 1, "Energy rises with the top frequency, and falls with the weight of energy."),
    ):
        values = found[measure]
        yield Figure(
            f"Figure 9{part}: top frequency and weights",
            said,
            f"From {values[1, 0]:.2f} to {values[1, -1]:.2f} at equal weights, and level once the top is not wanted.",
            _rises(sign * values) and _rises(-sign * values.T),
            ("top frequency (GHz)", _TITLES[measure]),
            tops_ghz.tolist(),
            {f"energy weight {weight}": row.tolist() for weight, row in zip(weights, values, strict=True)},
        )

    places_m, speeds = np.linspace(1, 9, 9), (5, 10, 15)
    found = _sweep([[{"position_m": place, "speed_mps": speed} for place in places_m] for speed in speeds])
    for part, measure, sign, way in (("a", "cost", 1, "rises"), ("b", "time_s", -1, "falls")):
        values = found[measure]
        yield Figure(
            f"Figure 10{part}: position and speed",
            f"It {way} nearer the exit, and at a higher speed.",
            f"From {values[1, 0]:.2f} at 1 m to {values[1, -1]:.2f} at 9 m, at 10 m/s.",
            _rises(sign * values) and _rises(sign * values.T),
            ("distance from the entrance (m)", _TITLES[measure]),
            places_m.tolist(),
            {f"{speed} m/s": row.tolist() for speed, row in zip(speeds, values, strict=True)},
            y_scale="log" if measure == "cost" else "linear",
        )


_TITLES = {"time_s": "time of a round (s)", "energy_j": "energy of a round (J)", "cost": "cost"}


def _sweep(changes: list[list[dict[str, float]]]) -> dict[str, Array]:
    def optimum(change: dict[str, float]) -> dict[str, float]:
        weight = change.get("energy_weight", 0.5)
        return vars(allocate(_VEHICLE | change, 1, 10, time_weight=1 - weight, energy_weight=weight).vehicles[0])

    found = [list(map(optimum, row)) for row in changes]
    return {measure: np.array([[each[measure] for each in row] for row in found]) for measure in _TITLES}


def _rises(rows: Array) -> bool:
    """Whether none falls, beyond the solver's precision, and all end higher."""
    return bool((np.diff(rows) > -1e-4).all() and (rows[:, -1] >= rows[:, 0]).all())
