import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sumo
from sumolib.geomhelper import distancePointToPolygon

from fleetlearn.errors import InputError
from fleetlearn.files import digest
from fleetlearn.progress import silent
from fleetlearn.world import build
from fleetlearn.world.build import build_movement
from fleetlearn.world.maps import open_map
from fleetlearn.world.roads import Roads
from fleetlearn.world.roadside import roadside_units
from fleetlearn.world.scene import unpack_scenes
from fleetlearn.world.settings import WorldSettings
from fleetlearn.world.sumo_process import TrafficSpec, record


def movement_on(duration_s=60, seed=0, **world):
    return build_movement(WorldSettings(**world), duration_s, seed, silent)


@pytest.fixture
def highway(tmp_path):
    """A folder with a one-way road of 400 m, and a scenario that asks for output in four ways."""
    folder = tmp_path / "my roads"
    folder.mkdir()
    files = {
        "n.xml": '<nodes><node id="a" x="0" y="0"/><node id="b" x="200" y="0"/><node id="c" x="400" y="0"/></nodes>',
        "e.xml": '<edges><edge id="ab" from="a" to="b" speed="20"/><edge id="bc" from="b" to="c" speed="20"/></edges>',
        "demand.xml": '<routes><flow id="f" from="ab" to="bc" begin="100" end="900" period="9"/></routes>',
        "extra.xml": '<additional><include href="detectors.xml"/></additional>',
        "detectors.xml": '<additional><inductionLoop id="d" lane="ab_0" pos="9" period="9" file="d.xml"/></additional>',
        "run.sumocfg": '<configuration><n value="road.net.xml"/><r value="demand.xml"/><a value=" extra.xml"/>'
        '<begin value="100"/><end value="110"/><fcd-output value="fcd.xml"/><log value="log.txt"/>'
        '<device.rerouting.output value="weights.xml"/></configuration>',
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    netconvert = Path(sumo.SUMO_HOME, "bin", "netconvert")
    subprocess.run([netconvert, "-n", "n.xml", "-e", "e.xml", "-o", "road.net.xml"], cwd=folder, check=True)
    return folder


def test_the_towns_vehicles_drive_on_its_roads_at_town_speeds():
    movement = movement_on()
    assert movement.stays.tolist() == [[vehicle, 0, 60] for vehicle in range(32)]
    speeds = np.linalg.norm(np.diff(movement.xy.reshape(32, 61, 2), axis=1), axis=2)
    assert 3 < speeds.mean() < speeds.max() < 9
    net = Roads(open_map("town").network).net
    assert np.ptp(np.reshape(net.getBoundary(), (2, 2)), axis=0) == pytest.approx([979, 996], abs=1)
    shapes = [lane.getShape() for edge in net.getEdges() for lane in edge.getLanes() if lane.allows("passenger")]
    assert all(min(distancePointToPolygon(tuple(xy), shape) for shape in shapes) < 0.1 for xy in movement.xy[::200])


def test_a_plan_follows_the_route_but_not_its_true_timing():
    movement, ahead_s = movement_on(), np.arange(0, 16.0)
    errors_m = []
    for vehicle in range(32):
        plan, driven = movement.plan(vehicle, 0, ahead_s), movement.path(vehicle, np.arange(0, 60, 0.1))
        assert np.linalg.norm(plan[:, None] - driven, axis=2).min(1).max() < 15  # a junction's width
        errors_m.append(np.linalg.norm(plan[-1] - driven[150]))
    assert np.mean(errors_m) > 10


def test_traffic_is_recorded_once_for_a_seed_and_again_if_the_cache_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    recordings = []
    monkeypatch.setattr(build, "record", lambda *arguments: recordings.append(1) or record(*arguments))
    few = {"vehicles": 3, "cars": 0, "pedestrians": 0, "duration_s": 10}
    first, again = movement_on(**few), movement_on(**few)
    assert len(recordings) == 1
    next(tmp_path.glob("fleetlearn/movement-*")).write_bytes(b"PK damaged")
    assert (
        first.xy.tolist()
        == again.xy.tolist()
        == movement_on(**few).xy.tolist()
        != movement_on(seed=1, **few).xy.tolist()
    )
    assert len(recordings) == 3


def test_each_exit_of_a_junction_has_its_own_command():
    roads = Roads(open_map("town").network)
    for edge, exits in roads.exits.items():
        assert len({roads.turn(edge, out) for out in exits}) == len(exits)
    east = roads.net.getEdge("C3D3")
    assert [roads.turn(east, roads.net.getEdge(name)) for name in ("D3D4", "D3E3", "D3D2")] == [0, 1, 2]


def test_on_a_road_that_ends_vehicles_leave_and_enter_again(highway):
    movement = movement_on(map=str(highway / "road.net.xml"), vehicles=2, cars=0)
    assert len(movement.spans(0)) > 1
    assert (np.diff(movement.plan(0, int(movement.spans(0)[1][0]), np.arange(100.0))[:, 0]) >= 0).all()


def test_a_scenario_runs_without_writing_beside_itself_and_is_known_by_all_its_files(highway):
    before, identity = digest(highway), open_map(str(highway / "run.sumocfg")).identity
    assert movement_on(map=str(highway / "run.sumocfg"), vehicles=2).vehicles == 2
    assert digest(highway) == before
    (highway / "detectors.xml").write_text("<additional/>")
    assert open_map(str(highway / "run.sumocfg")).identity != identity


def town_scenario(options="", routes="", additional=""):
    Path("r.xml").write_text(f"<routes>{routes}</routes>")
    Path("a.xml").write_text(f"<additional>{additional}</additional>")
    files = f'<n value="{open_map("town").network}"/><r value="r.xml"/><a value="a.xml"/>'
    Path("town.sumocfg").write_text(f"<configuration>{files}{options}</configuration>")
    return str(Path("town.sumocfg").absolute())


def test_a_scenario_that_routes_its_vehicles_leaves_the_learners_walks_alone():
    routed = town_scenario('<device.rerouting.probability value="1"/><device.rerouting.period value="5"/>')
    assert movement_on(map=routed, vehicles=4).xy.tolist() == movement_on(vehicles=4, cars=0, pedestrians=0).xy.tolist()


def test_a_vehicle_that_a_rerouter_takes_off_its_walk_enters_again():
    edges = " ".join(edge.getID() for edge in list(Roads(open_map("town").network).exits)[::3])
    rerouter = f'<rerouter id="r" edges="{edges}"><interval><destProbReroute id="A0B0"/></interval></rerouter>'
    movement = movement_on(map=town_scenario(additional=rerouter), vehicles=8)
    assert len(movement.stays) > 8
    assert np.linalg.norm(movement.routes.at(movement.routes.progress[:, 0]) - movement.xy, axis=1).max() < 25


def test_a_vehicle_that_a_scenario_drops_for_waiting_tries_again(highway):
    config = highway / "run.sumocfg"
    config.write_text(config.read_text().replace("<begin", '<max-depart-delay value="0"/><begin'))
    assert len({*movement_on(map=str(config), vehicles=24, duration_s=200).stays[:, 0]}) == 24


def test_a_scene_has_no_passengers_and_stops_cars_at_either_kind_of_yellow():
    routes = '<vehicle id="bus" depart="triggered"><route edges="C3D3 D3E3 E3F3 F3G3 G3H3"/></vehicle>'
    routes += '<person id="rider" depart="0"><ride from="C3D3" to="G3H3" lines="bus"/></person>'
    routes += '<person id="walker" depart="0"><walk edges="A0B0 B0C0"/></person>'
    phase = f'<phase duration="99" state="{"Y" * 40}"/>'
    light = f'<tlLogic id="B6" programID="own" type="static">{phase}</tlLogic>'
    roads = open_map(town_scenario(routes=routes, additional=light))
    spec = TrafficSpec.of(roads, WorldSettings(), 0, 0, "scenes")
    scene = unpack_scenes(record("scenes", roads, spec, 1, silent))[0]
    assert (len(scene.vehicles), len(scene.pedestrians)) == (1, 1)
    junction = Roads(roads.network).net.getNode("B6").getCoord()
    assert (np.linalg.norm(scene.stop_lines[:, :2] - junction, axis=1) < 30).sum() == 4


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("demand.xml", None, "demand.xml, which does not exist"),
        ("demand.xml", '<routes><trip id="t" depart="100" from="ab" to="nowhere"/></routes>', "nowhere"),
        ("road.net.xml", "<net><edge", "not a whole SUMO network"),
        ("run.sumocfg", '<configuration><sped value="1"/></configuration>', "sped"),
        ("run.sumocfg", "<osm/>", "netconvert"),
    ],
)
def test_a_bad_map_is_refused_with_the_cause(highway, name, text, message):
    (highway / name).unlink() if text is None else (highway / name).write_text(text)
    with pytest.raises(InputError, match=message):
        movement_on(map=str(highway / "run.sumocfg"), vehicles=2)


@pytest.mark.parametrize("name", ["acosta_buslanes.net.xml", "run.sumocfg"])
def test_bologna_carries_a_fleet_and_stays_untouched(shared, name, tmp_path):
    folder = Path(shutil.copytree(shared / "maps" / "bologna_acosta", tmp_path / "bologna"))
    folder.chmod(0o755)
    before = digest(folder)
    movement = movement_on(map=str(folder / name))
    assert movement.vehicles == 32
    assert (np.ptp(movement.xy, axis=0) > 700).all()
    assert digest(folder) == before


def test_roadside_units_spread_over_the_junctions_or_stand_where_a_table_says(tmp_path):
    units, junctions = roadside_units(WorldSettings(rsus=9), None)[0], Roads(open_map("town").network).main_junctions()
    apart_m = np.linalg.norm(junctions[:, None] - units, axis=2)
    assert (apart_m.min(0) == 0).all()
    assert apart_m.min(1).max() < 330
    (tmp_path / "units.csv").write_text("name;Y;X\nnorth;900,5;10\n")
    assert roadside_units(WorldSettings(rsus=str(tmp_path / "units.csv")), None)[0].tolist() == [[10, 900.5]]
