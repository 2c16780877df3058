"""Driving side, OpenDRIVE, and demand outside route files."""

from pathlib import Path

import pytest

from fleetlearn.inspection import inspect
from fleetlearn.progress import silent
from fleetlearn.world.build import build_movement
from fleetlearn.world.driving_side import find_left_hand_positions
from fleetlearn.world.maps import open_map
from fleetlearn.world.roads import Roads
from fleetlearn.world.settings import WorldSettings
from fleetlearn.world.sumo_process import TrafficSpec

LANE = '<lane id="{}" type="driving"><width sOffset="0" a="3.5" b="0" c="0" d="0"/></lane>'


def write_opendrive(rule="RHT", has_left_lane=True):
    left = f"<left>{LANE.format(1)}</left>" * has_left_lane
    Path("road.xodr").write_text(
        f'<OpenDRIVE><header revMajor="1" revMinor="6"/><road length="300" id="1" junction="-1" rule="{rule}">'
        '<planView><geometry s="0" x="0" y="0" hdg="0" length="300"><line/></geometry></planView>'
        f'<lanes><laneSection s="0">{left}<center><lane id="0" type="none"/></center>'
        f"<right>{LANE.format(-1)}</right></laneSection></lanes></road></OpenDRIVE>"
    )
    return "road.xodr"


def get_lane_y_by_direction(setting):
    shapes = [edge.getLanes()[-1].getShape() for edge in Roads(open_map(setting).network).exits]
    return {"east" if shape[-1][0] > shape[0][0] else "west": (shape[0][1] + shape[-1][1]) / 2 for shape in shapes}


@pytest.mark.parametrize(("lon", "lat", "is_left_hand"), [(-1.55, 52.4, True), (13.4, 52.5, False)])
def test_osm_driving_side_follows_country(lon, lat, is_left_hand):
    Path("street.osm").write_text(
        f'<osm version="0.6"><node id="1" lon="{lon}" lat="{lat}"/><node id="2" lon="{lon + 0.004}" lat="{lat}"/>'
        '<way id="3"><nd ref="1"/><nd ref="2"/><tag k="highway" v="residential"/></way></osm>'
    )
    lane_y = get_lane_y_by_direction("street.osm")
    assert (lane_y["east"] > lane_y["west"]) == inspect("street.osm").values["is_left_hand"] == is_left_hand


def test_driving_side_is_correct_near_borders():
    left = {"Dover": (1.31, 51.13), "Hong Kong": (114.17, 22.32), "Nong Khai": (102.74, 17.87), "Tokyo": (139.7, 35.7)}
    left |= {"Ubon": (104.85, 15.24), "Nairobi": (36.82, -1.29), "Delhi": (77.2, 28.6), "Paramaribo": (-55.2, 5.85)}
    right = {"Calais": (1.86, 50.95), "Shenzhen": (114.06, 22.55), "Vientiane": (102.63, 17.98), "sea": (0, 0)}
    right |= {"Hanoi": (105.85, 21.03), "Vinh": (105.68, 18.67), "Gibraltar": (-5.35, 36.14), "Kigali": (30.06, -1.95)}
    cities = left | right
    is_left_hand = find_left_hand_positions(list(cities.values()))
    assert [name for name, is_left in zip(cities, is_left_hand, strict=True) if is_left] == list(left)


@pytest.mark.parametrize("rule", ["RHT", "LHT"])
def test_opendrive_follows_traffic_rule(rule):
    values = inspect(write_opendrive(rule)).values
    assert (values["roads"], values["road_length_m"], values["is_left_hand"]) == (2, 600, rule == "LHT")
    lane_y = get_lane_y_by_direction("road.xodr")
    assert lane_y["east"] - lane_y["west"] == pytest.approx(3.5 if rule == "LHT" else -3.5, abs=0.1)
    one_way = get_lane_y_by_direction(write_opendrive(rule, has_left_lane=False))
    assert list(one_way) == ["west" if rule == "LHT" else "east"]


@pytest.mark.parametrize("has_demand", [True, False])
def test_demand_in_additional_file_replaces_background_traffic(has_demand):
    network = open_map(write_opendrive()).network
    flow = '<flow id="f" begin="0" number="20" period="3"><route edges="-1"/></flow>'
    Path("flows.xml").write_text(f"<additional>{flow if has_demand else f'<!-- {flow} -->'}</additional>")
    Path("extra.xml").write_text('<additional><include href="flows.xml"/></additional>')
    Path("run.sumocfg").write_text(f'<configuration><n value="{network}"/><a value="extra.xml"/></configuration>')
    spec = TrafficSpec.of(open_map("run.sumocfg"), WorldSettings(), 1, 0, "traffic")
    assert (spec.cars, spec.scaled(2).options.get("scale")) == ((0, "2.0") if has_demand else (50, None))
    if has_demand:
        assert build_movement(WorldSettings(map="run.sumocfg", vehicles=1), 20, 0, silent).vehicles == 1
