import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
from pyproj import Geod

from fleetlearn.errors import InputError
from fleetlearn.files import digest
from fleetlearn.progress import silent
from fleetlearn.world import maps
from fleetlearn.world.build import build_movement
from fleetlearn.world.maps import open_map
from fleetlearn.world.roads import Roads
from fleetlearn.world.settings import WorldSettings

PLACES = {1: (13.400, 52.5), 2: (13.404, 52.5), 3: (13.408, 52.5), 4: (13.404, 52.503)}
STREETS = "".join(
    [
        '<osm version="0.6">',
        *(f'<node id="{node}" lon="{lon}" lat="{lat}"/>' for node, (lon, lat) in PLACES.items()),
        '<way id="8"><nd ref="1"/><nd ref="2"/><nd ref="3"/><tag k="highway" v="residential"/></way>',
        '<way id="9"><nd ref="2"/><nd ref="4"/><tag k="highway" v="residential"/></way></osm>',
    ]
)


def written(name, text):
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return str(Path(name).absolute())


def units(text, **world):
    return build_movement(
        WorldSettings(rsus=written("units.csv", text), learners="rsus", **world), 1, 0, silent
    ).roadside


@pytest.mark.parametrize("name", ["streets.osm", "a, b.osm.gz"])
def test_an_extract_is_converted_once_and_away_from_itself(name, monkeypatch):
    network = open_map(written(name, STREETS)).network
    net = Roads(network).net
    across_m = np.hypot(*np.subtract(net.getNode("1").getCoord(), net.getNode("3").getCoord()))
    assert across_m == pytest.approx(Geod(ellps="WGS84").inv(*PLACES[1], *PLACES[3])[2], abs=0.5)
    assert [path.name for path in Path().iterdir()] == [name]
    monkeypatch.setattr(maps, "_run", None)
    assert open_map(name).network == network


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STREETS.replace("residential", "footway"), "netconvert makes no network"),
        (STREETS[:-30], "not complete XML"),
        ('<!DOCTYPE osm [<!ENTITY a "b">]>' + STREETS, "entities"),
        ("\0\0\0\x0d\n\tOSMHeader", "osmium"),
    ],
    ids=range(4),
)
def test_a_bad_extract_is_refused_with_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        open_map(written("streets.osm", text))


def test_a_real_extract_carries_a_fleet_and_stays_untouched(shared):
    Path("maps").mkdir()
    extract = shutil.copy(shared / "maps" / "city_extract.osm", "maps")
    before = digest(Path("maps"))
    movement = build_movement(WorldSettings(map=extract, vehicles=4, cars=4, pedestrians=4), 30, 0, silent)
    assert (movement.vehicles, digest(Path("maps"))) == (4, before)


def test_units_in_degrees_stand_where_the_map_has_that_place():
    streets = written("streets.osm", STREETS)
    junction = Roads(open_map(streets).network).net.getNode("2").getCoord()
    np.testing.assert_allclose(units("Latitude;Longitude\n52,500;13,404\n", map=streets), [junction], atol=0.05)
    assert units("x,y,lat,lon\n1,2,52.5,13.404\n", map=streets).tolist() == [[1, 2]]
    with pytest.raises(InputError, match="swap the two columns"):
        units("lon,lat\n52.5,13.404\n", map=streets)


def test_a_network_may_name_its_projection_by_an_epsg_code(monkeypatch):
    monkeypatch.setenv("PROJ_DATA", str(Path.cwd()))  # as another program may have left it
    made = maps._run("netconvert", "--osm-files", written("s.osm", STREETS), "--proj", "EPSG:25833", "-o", "s.net.xml")
    made.check_returncode()
    junction = Roads(Path("s.net.xml")).net.getNode("2").getCoord()
    np.testing.assert_allclose(units("lat,lon\n52.5,13.404\n", map="s.net.xml"), [junction], atol=0.05)
    assert build_movement(WorldSettings(map="s.net.xml", vehicles=1, cars=0), 5, 0, silent).vehicles == 1


def test_units_go_with_a_trace_only_in_its_own_kind_of_coordinates():
    degrees = written("degrees.csv", "id,time,lon,lat\na,0,13.4,52.5\na,20,13.404,52.5\na,40,13.404,52.503\n")
    metres = written("metres.csv", "id,time,x,y\na,0,500,500\na,20,600,500\n")
    start = build_movement(WorldSettings(trace=degrees), 40, 0, silent).xy[0]
    np.testing.assert_allclose(units("lat,lon\n52.5,13.4\n", trace=degrees), [start])
    with pytest.raises(InputError, match="Give the columns lat and lon"):
        units("x,y\n1,2\n", trace=degrees)
    for world in ({"trace": metres}, {"map": "town"}):
        with pytest.raises(InputError, match="no projection"):
            units("lat,lon\n52.5,13.4\n", **world)
