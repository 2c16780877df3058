from collections import Counter
from pathlib import Path

import libsumo
import numpy as np
import pytest

from fleetlearn.closed_loop.cars import Cars
from fleetlearn.closed_loop.course import courses
from fleetlearn.closed_loop.drivers import BlindDriver
from fleetlearn.closed_loop.episodes import drive_courses
from fleetlearn.closed_loop.expert import Expert
from fleetlearn.closed_loop.streets import SumoStreets
from fleetlearn.tasks.driving.ground import Ground
from fleetlearn.tasks.driving.view import SMALL
from fleetlearn.world import maps
from fleetlearn.world.roads import Roads
from fleetlearn.world.sumo_process import TrafficSpec
from fleetlearn.world.traffic import Traffic


@pytest.fixture
def avenues():
    """A grid with three lanes each way, 3.2 m apart."""
    options = "--grid --grid.number 4 --grid.length 150 --default.lanenumber 3 --no-turnarounds -o avenues.net.xml"
    maps._run("netgenerate", *options.split()).check_returncode()
    return Path("avenues.net.xml").absolute()


def driven(network, chosen, is_expert, others=0, options=None):
    """The outcomes, and SUMO's time at the end."""
    roads, cars = Roads(network), Cars(chosen)
    traffic = Traffic(roads, TrafficSpec(str(network), options or {}, 0, others, 0, 0, 0, "test"), 1000, Path.cwd())

    def watch(*_seen):
        assert libsumo.simulation.getTime() < 1500

    try:
        streets = (Expert if is_expert else SumoStreets)(traffic)
        driver, order = streets if is_expert else BlindDriver(), list(range(len(chosen)))
        outcomes = drive_courses(cars, order, driver, streets, Ground(roads), SMALL, watch, watch)
        return Counter(outcomes), libsumo.simulation.getTime()
    finally:
        libsumo.close()


def test_any_lane_of_the_road_is_on_the_route(avenues):
    (course,) = courses(Roads(avenues), "straight", 1, seed=0)
    assert course.lane == 0
    left = np.diff(course.points[:2], axis=0)[0] @ [[0, 2], [-2, 0]]
    poses = np.column_stack([course.points[0] + np.outer([-3, 0, 6.4, 8.4], left), np.zeros(4)])
    assert Cars([course] * 4).advance(np.arange(4), poses, np.zeros(4)) == pytest.approx([3, 0, 0, 2], abs=0.01)


@pytest.mark.parametrize("is_expert", [True, False])
def test_a_car_starts_beside_a_queue_that_outlasts_it(avenues, is_expert):
    (course,) = courses(Roads(avenues), "straight", 1, seed=0)
    Path("queue.xml").write_text(
        f'<routes><vehicle id="v" depart="0" departLane="2" departPos="stop"><route edges="{course.edges[0]}"/>'
        f'<stop lane="{course.edges[0]}_2" endPos="{course.start_m}" duration="2000"/></vehicle></routes>'
    )
    outcomes, end_s = driven(avenues, [course], is_expert, options={"route-files": "queue.xml"})
    assert outcomes == {"arrived": 1}
    assert 300 < end_s < 400


@pytest.mark.parametrize("options", [{}, {"max-depart-delay": "0"}], ids=str)
def test_the_expert_gets_through_a_real_map_with_several_lanes(shared, options):
    network = shared / "maps" / "bologna_acosta" / "acosta_buslanes.net.xml"
    outcomes, _ = driven(network, courses(Roads(network), "navigation", 50, seed=0), True, 60, options)
    assert outcomes["arrived"] >= 46
    assert outcomes["off_route"] == 0
