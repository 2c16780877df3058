import json
import math
from importlib.util import find_spec
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kstest, truncnorm

from fleetlearn import Camera, InputError, allocate, read_fleet
from fleetlearn.allocation.fleets import arriving_fleet, table_two_fleet
from fleetlearn.allocation.policies import ALLOCATIONS, SELECTIONS

SEEDS = st.integers(0, 2**32)
WEIGHTS = st.sampled_from([(0.5, 0.5), (0.9, 0.1), (0.05, 0.95), (1, 0), (0, 1)])
COVERAGES = st.sampled_from([11, 14, 30, 300])
ANY_BLUR = {"max_blur_px": math.inf}


def fleet_of(seed, count):
    return table_two_fleet(np.random.default_rng(seed), count)


def named(weights):
    return dict(zip(("time_weight", "energy_weight"), weights, strict=True))


def assert_sound(plan, fleet, count, coverage_m, weights=(0.5, 0.5), most_j=5, most_blur_px=math.inf):
    """Every constraint of Eq. 17, and every figure, from the paper's formulas."""
    assert len({vehicle.id for vehicle in plan.vehicles}) == count == len(fleet["speed_mps"]) - len(plan.excluded)
    assert 0 < plan.theta < 1
    iterations = -math.log(plan.theta)
    for vehicle in plan.vehicles:
        own = {name: values[int(vehicle.id)] for name, values in fleet.items()}
        cycles = iterations * own["data_bits"] * own["cycles_per_bit"]
        upload_s = own["model_bits"] / (own["link_state"] * math.sqrt(vehicle.power_w))
        time_s, energy_j = (
            cycles / vehicle.cpu_hz + upload_s,
            1e-27 * cycles * vehicle.cpu_hz**2 + vehicle.power_w * upload_s,
        )
        assert vehicle.time_s * own["speed_mps"] <= coverage_m - own["position_m"]
        assert 0 < vehicle.cpu_hz <= own["max_cpu_hz"]
        assert vehicle.power_w * upload_s <= most_j
        assert own["speed_mps"] * 10 / 11 <= most_blur_px
        cost = np.dot(weights, (time_s, energy_j)) / (1 - plan.theta)
        assert (vehicle.time_s, vehicle.energy_j, vehicle.cost) == pytest.approx((time_s, energy_j, cost), rel=1e-5)
    assert plan.cost == max(vehicle.cost for vehicle in plan.vehicles)


def test_it_finds_the_published_optima(shared):
    for case in json.loads((shared / "allocation" / "optima.json").read_text()):
        weights = named((case["time_weight"], case["energy_weight"]))
        fleet = read_fleet(shared / "allocation" / case["file"])
        plan = allocate(
            fleet, case["select"], case["coverage"], max_transmit_energy_j=case["max_transmit_energy"], **weights
        )
        assert plan.cost == pytest.approx(case["cost"], abs=1e-6)
        assert plan.theta == pytest.approx(case["theta"], abs=1e-4)


@pytest.mark.skipif(not find_spec("cvxpy"), reason="cvxpy has no build for this Python")
@settings(max_examples=30)
@given(SEEDS, st.integers(1, 5), COVERAGES, WEIGHTS, st.sampled_from([3, 5, 20]))
def test_a_fixed_set_costs_what_cvxpy_finds(seed, count, coverage_m, weights, most_j):
    from tests.allocation.reference import Convex

    fleet = fleet_of(seed, count)
    plan = allocate(fleet, count, coverage_m, max_transmit_energy_j=most_j, **named(weights), **ANY_BLUR)
    assert plan.cost == pytest.approx(
        Convex(count, *weights).least_cost(fleet, range(count), coverage_m, most_j), rel=2e-5
    )


@settings(max_examples=30)
@given(SEEDS, st.integers(1, 5), COVERAGES, WEIGHTS)
def test_the_selection_is_the_best_of_all_sets(seed, count, coverage_m, weights):
    def cost(chosen):
        some = {name: values[list(chosen)] for name, values in fleet.items()}
        return allocate(some, count, coverage_m, **named(weights), **ANY_BLUR).cost

    fleet = fleet_of(seed, 6)
    fleet["model_bits"] = fleet["model_bits"] * np.random.default_rng(seed).uniform(0.02, 1, 6)
    assert cost(range(6)) == pytest.approx(min(map(cost, combinations(range(6), count))), rel=1e-8)


@settings(max_examples=300)
@given(SEEDS, st.sampled_from(SELECTIONS), st.sampled_from(ALLOCATIONS), WEIGHTS, st.integers(0, 3))
def test_no_policy_breaks_a_constraint_or_beats_the_optimum(seed, selection, allocation, weights, decades):
    random, fleet = np.random.default_rng(seed), fleet_of(seed, 30)
    for name in ("data_bits", "model_bits", "max_cpu_hz"):
        fleet[name] = fleet[name] * 10 ** random.uniform(-decades, decades / 2, 30)
    fleet["speed_mps"][0] = 0
    plan = allocate(fleet, 4, 10, policy=f"{selection}+{allocation}", seed=seed, **named(weights))
    assert_sound(plan, fleet, 4, 10, weights, most_blur_px=16)
    assert plan.cost >= allocate(fleet, 4, 10, **named(weights)).cost * (1 - 1e-9)


@pytest.mark.parametrize(("seed", "weights", "most_j"), [(0, (0.5, 0.5), 5), (1, (0.95, 0.05), 0.4), (2, (1, 0), 5)])
def test_the_papers_solver_is_near_the_optimum_where_no_deadline_binds(seed, weights, most_j):
    fleet, options = fleet_of(seed, 6), named(weights) | {"max_transmit_energy_j": most_j} | ANY_BLUR
    ours, theirs = (allocate(fleet, 3, 500, solver=solver, **options) for solver in ("exact", "paper"))
    assert_sound(theirs, fleet, 3, 500, weights, most_j)
    assert 1 - 1e-9 <= theirs.cost / ours.cost <= 1.05


@pytest.mark.parametrize("policy", ["optimal", "aos", "ros"])
@pytest.mark.parametrize("weights", [(0.5, 0.5), (0, 1)])
def test_the_papers_solver_keeps_deadlines_that_bind(policy, weights):
    fleet = fleet_of(3, 3)
    plan = allocate(fleet, 2, 11, solver="paper", policy=policy, **named(weights), **ANY_BLUR)
    assert_sound(plan, fleet, 2, 11, weights)


@pytest.mark.parametrize("coverage_m", [12, 500])
@pytest.mark.parametrize("seed", range(5))
def test_aos_and_ros_optimise_the_random_draw_of_nos(seed, coverage_m):
    aos, ros, nos = (
        allocate(fleet_of(seed, 9), 3, coverage_m, policy=policy, seed=seed, **ANY_BLUR)
        for policy in ("aos", "ros", "nos")
    )
    aos_resources, nos_resources = (
        [(vehicle.cpu_hz, vehicle.power_w) for vehicle in plan.vehicles] for plan in (aos, nos)
    )
    assert (aos_resources, ros.theta) == (nos_resources, nos.theta)
    assert max(aos.cost, ros.cost) <= nos.cost * (1 + 1e-9)


def test_the_baselines_select_the_slowest_and_those_nearest_the_entrance():
    fleet = fleet_of(0, 9)
    for policy, column in (("VBS", "speed_mps"), ("pbs", "position_m")):
        chosen = {int(vehicle.id) for vehicle in allocate(fleet, 3, 50, policy=policy, **ANY_BLUR).vehicles}
        assert chosen == set(fleet[column].argsort()[:3])


FIVE = {
    "id": ["good", "fast", "leaving", "hurried", "slow link"],
    "speed_mps": [5, 18, 10, 10, 5],
    "position_m": [0, 0, 99.99, 99, 0],
    "data_bits": 8e5,
    "cycles_per_bit": 1000,
    "model_bits": 1e6,
    "link_state": [4e6, 4e6, 4e6, 4e6, 1e6],
    "max_cpu_hz": 2e9,
}


def test_each_vehicle_left_out_has_its_reason():
    assert {each.id: each.reason for each in allocate(FIVE, 1, 100).excluded} == {
        "fast": "too blurred",
        "leaving": "cannot finish in time",
        "hurried": "cannot finish in time",
        "slow link": "costlier",
    }


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"select": 4}, r"Only 3 of the 5 .* Too blurred: fast \(16.36 .* in time: leaving \(it stays 0.001 s"),
        ({"speed_mps": [5, -1, 1, 1, 1]}, {}, "Vehicle fast: speed_mps is negative"),
        ({"data_bits": [1, 1, None, 1, 1]}, {}, "Vehicle leaving: data_bits is missing"),
        ({"link_state": math.inf}, {}, "Vehicle good: link_state is not finite"),
        ({"max_cpu_hz": 0}, {}, "max_cpu_hz is 0"),
        ({"model_bits": [1, 2]}, {}, "equally long"),
        ({"id": list("abcda")}, {}, "id a occurs more than once"),
        ({}, {"time_weight": 0, "energy_weight": 0}, "both 0"),
        ({}, {"coverage_m": math.nan}, "coverage is nan"),
        ({}, {"select": 1.5}, "whole number"),
        ({}, {"policy": "randm"}, "Did you mean random"),
    ],
)
def test_bad_input_is_refused_with_the_vehicle_and_the_cause(change, options, message):
    with pytest.raises(InputError, match=message):
        allocate(FIVE | change, **{"select": 1, "coverage_m": 100} | options)


def test_blur_is_how_far_a_pinhole_image_moves():
    camera, moved_m, angle = Camera(angle_deg=30, start_px=100), 20 / 200, math.radians(30)
    focal_px = 10 / 0.011
    end_px = focal_px * (100 * 5 / focal_px + moved_m * math.cos(angle)) / (5 + moved_m * math.sin(angle))
    assert camera.blur_px(20) == pytest.approx(end_px - 100)
    assert Camera().blur_px(11) == pytest.approx(10)


def test_speeds_are_truncated_gaussian_and_poisson_arrivals_obey_littles_law():
    speeds = truncnorm(-11 / 5, 11 / 5, 13, 5)
    assert kstest(fleet_of(0, 5000)["speed_mps"], speeds.cdf).pvalue > 0.01
    random = np.random.default_rng(0)
    counts = [len(arriving_fleet(random, 2, 100)["speed_mps"]) for _ in range(2000)]
    assert [np.mean(counts), np.var(counts)] == pytest.approx([2 * speeds.expect(lambda v: 100 / v)] * 2, rel=0.07)
