import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.stats import binomtest

from fleetlearn.closed_loop.car import move, touching
from fleetlearn.closed_loop.cars import Cars
from fleetlearn.closed_loop.course import courses
from fleetlearn.closed_loop.drivers import BlindDriver
from fleetlearn.closed_loop.episodes import drive_courses
from fleetlearn.closed_loop.scores import wilson_interval
from fleetlearn.closed_loop.streets import EmptyStreets
from fleetlearn.tasks.driving.ground import Ground
from fleetlearn.tasks.driving.view import SMALL
from fleetlearn.world.maps import open_map
from fleetlearn.world.roads import STRAIGHT, Roads

TIMES_S = 0.5 * np.arange(1, 6)


def depth_of_overlap(*boxes):
    """By linear programming: how far inside both boxes some point lies. It is negative if none does."""
    sides, limits = [], []
    for x, y, heading, length, width in boxes:
        for quarter in range(4):
            normal = np.cos(heading + quarter * np.pi / 2), np.sin(heading + quarter * np.pi / 2)
            sides.append([*normal, 1])
            limits.append(np.dot(normal, (x, y)) + (width if quarter % 2 else length) / 2)
    return -linprog([0, 0, -1], sides, limits, bounds=(None, None)).fun


@given(st.floats(-4, 4), st.floats(-6, 6), st.floats(-4, 4), st.floats(-4, 4), st.floats(0.2, 12), st.floats(0.2, 3))
def test_a_car_touches_a_box_when_they_share_a_point(heading, x, y, turned, length, width):
    box = x, y, turned, length, width
    depth = depth_of_overlap((0, 0, heading, 4.5, 1.8), box)
    is_its_own = x == y == 0
    assert is_its_own or abs(depth) < 1e-6 or touching(np.array([[0, 0, heading]]), np.array([box]))[0] == (depth > 0)


def test_a_car_given_an_arc_drives_that_arc_at_that_speed():
    angles = 5 * TIMES_S / 20
    arc = 20 * np.column_stack([np.sin(angles), 1 - np.cos(angles)])[None]
    poses, speeds_mps = np.zeros((1, 3)), np.zeros(1)
    for _ in range(60):
        poses, speeds_mps = move(poses, speeds_mps, arc)
    assert np.hypot(poses[0, 0], poses[0, 1] - 20) == pytest.approx(20, rel=0.15)
    assert speeds_mps[0] == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize("waypoint", [0, np.nan, -3])
def test_a_car_brakes_no_harder_than_a_car_can_and_never_reverses(waypoint):
    _, speeds_mps = move(np.zeros((2, 3)), np.array([8.0, 1]), np.full((2, 5, 2), waypoint, float))
    assert speeds_mps.tolist() == [6, 0]


@pytest.mark.parametrize(
    ("kind", "roads", "turns"), [("straight", 3, {0}), ("one_turn", 3, {1}), ("navigation", 6, {2, 3, 4, 5})]
)
def test_routes_are_smooth_of_their_kind_and_fixed_by_their_seed(kind, roads, turns):
    town = Roads(open_map("town").network)
    found = courses(town, kind, 20, seed=0)
    for course in found:
        route = list(map(town.net.getEdge, course.edges))
        assert len(route) == roads
        assert sum(town.turn(*route[n : n + 2]) != STRAIGHT for n in range(roads - 1)) in turns
        assert np.linalg.norm(np.diff(course.points, axis=0), axis=1) == pytest.approx(0.5, abs=0.05)
    edges = [
        [course.edges for course in some] for some in (found, courses(town, kind, 5, 0), courses(town, kind, 5, 1))
    ]
    assert edges[0][:5] == edges[1] != edges[2]


@pytest.mark.parametrize("successes", [0, 3, 172, 200])
def test_the_interval_is_wilsons(successes):
    expected = binomtest(successes, 200).proportion_ci(method="wilson")
    assert wilson_interval(successes / 200, 200) == pytest.approx(tuple(expected), abs=1e-6)


def test_every_route_on_a_real_map_can_be_driven(shared):
    roads = Roads(shared / "maps" / "bologna_acosta" / "acosta_buslanes.net.xml")
    cars, ignore = Cars(courses(roads, "navigation", 60, seed=0)), lambda *_arguments: None
    outcomes = drive_courses(cars, list(range(60)), BlindDriver(), EmptyStreets(), Ground(roads), SMALL, ignore, ignore)
    assert set(outcomes) == {"arrived"}
