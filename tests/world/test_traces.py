import gzip
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import sumolib

from fleetlearn import content
from fleetlearn.errors import InputError
from fleetlearn.progress import silent
from fleetlearn.world.build import build_movement
from fleetlearn.world.settings import WorldSettings
from fleetlearn.world.traces import fcd, fcd_scanner
from tests.fleets import trace_text

CLEAN = trace_text({"early": (0, 10, 0), "long": (2, 20, 30), "brief": (15, 18, 60)})


def movement_of(path, duration_s=1200, **world):
    return build_movement(WorldSettings(trace=str(path), **world), duration_s, 0, silent)


@pytest.fixture
def written(tmp_path):
    def write(content, name="fcd.xml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def in_degrees(text):
    """The same trace near 60 degrees north, where a degree is 55,800 m across and 111,412 m high."""
    text = re.sub(r' x="(\d+)"', lambda m: f' x="{10 + int(m[1]) / 55_800:.8f}"', text)
    return re.sub(r' y="(\d+)"', lambda m: f' y="{60 + int(m[1]) / 111_412:.8f}"', text)


def test_vehicles_come_and_go_and_move_between_fixes(written):
    movement = movement_of(written(CLEAN))
    assert (movement.names, movement.duration_s) == (["early", "long", "brief"], 20)
    assert [movement.spans(node) for node in range(3)] == [[(0, 10)], [(2, 20)], [(15, 18)]]
    np.testing.assert_array_equal(movement.path(1, np.array([1, 2.5, 20])), [[np.nan] * 2, [1025, 30], [1200, 30]])
    assert movement.present(16)[0].tolist() == [1, 2]


def test_a_window_and_a_count_choose_those_who_stay_longest(written):
    movement = movement_of(written(CLEAN), duration_s=9, start_s=8, vehicles=1)
    assert (movement.names, movement.spans(0), movement.xy[0].tolist()) == (["long"], [(0, 9)], [1080, 30])


SAME_TRACE = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines first": lambda text: "\n\n" + text,
    "clock times": lambda text: re.sub(r'time="(\d+).00"', lambda m: f'time="1:07:00:{int(m[1]):02}"', text),
    "late start": lambda text: re.sub(r'time="(\d+).00"', lambda m: f'time="{25200.5 + int(m[1])}"', text),
    "persons": lambda text: text.replace("</timestep>", '<person id="p" x="1" y="2"/></timestep>'),
    "repeated rows": lambda text: re.sub(r"(<vehicle.*\n)", r"\1\1", text),
    "unclosed": lambda text: text.removesuffix("</fcd-export>\n") + '<timestep time="21"><vehicle id="lo',
    "no speeds": lambda text: text.replace(' speed="10"', ""),
    "degrees": in_degrees,
    "degrees with neither header nor speeds": lambda text: in_degrees(text).replace(' speed="10"', ""),
    "metres under a header that claims degrees": lambda text: text.replace(
        "<fcd-export>", '<!-- <fcd-output.geo value="true"/> --><fcd-export>'
    ),
    "UTF-16": lambda text: text.encode("utf-16"),
    "gzipped under a plain name": lambda text: gzip.compress(text.encode()),
    "degrees flagged only in the header": lambda text: (
        in_degrees(text)
        .replace(' speed="10"', "")
        .replace("<fcd-export>", '<!-- <fcd-output.geo value="true"/> --><fcd-export>')
    ),
}


@pytest.mark.parametrize("form", SAME_TRACE)
def test_a_trace_reads_the_same_however_it_was_written(form, written):
    clean, other = movement_of(written(CLEAN)), movement_of(written(SAME_TRACE[form](CLEAN), "other.xml"))
    assert other.names == clean.names
    np.testing.assert_array_equal(other.stays, clean.stays)
    np.testing.assert_allclose(other.xy - other.xy[0], clean.xy - clean.xy[0], atol=0.1)


def test_a_gzipped_trace_that_was_cut_short_gives_what_it_holds(written, caplog):
    whole = gzip.compress(trace_text({"a": (0, 3000, 0)}).encode())
    assert movement_of(written(whole, "whole.xml.gz"), 5000).duration_s == 3000
    assert 1000 < movement_of(written(whole[: len(whole) // 2], "half.xml.gz"), 5000).duration_s < 2000
    assert "cut short" in caplog.text


def test_a_vehicle_is_absent_across_a_gap_or_a_teleport(written):
    gap = re.sub(r'<vehicle id="long" x="1(0[6-9]|1[01])0".*\n', "", CLEAN)
    assert movement_of(written(gap)).spans(1) == [(2, 5), (12, 20)]
    teleport = re.sub(r'(id="long" x=")(11[5-9]0|1200)', r"\g<1>\g<2>0", CLEAN)
    assert movement_of(written(teleport)).spans(1) == [(2, 14), (15, 20)]


def test_a_plan_without_a_route_keeps_the_current_velocity(written):
    stops = re.sub(r'(id="long" x=")(11[1-9]0|1200)', r"\g<1>1100", CLEAN)
    assert movement_of(written(stops)).plan(1, 10, np.array([0, 5.0])).tolist() == [[1100, 30], [1150, 30]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no table"),
        ("<fcd-export>\n<timestep time=0>", "line 2: this is not complete XML"),
        ("<fcd-export>" + "<a>" * 99, "nested"),
        ("<fcd-export><!--" + " " * 9_000_000, "over 8 MB long"),
        (gzip.compress(b"<fcd-export>" + b" " * 40_000_000), "times its size"),
        ("<netstate/>", "<netstate> file, not floating car data"),
        ("<fcd-export><timestep time='0'/></fcd-export>", "no vehicles"),
        (CLEAN.replace(' y="0"', "", 1), "line 4: <vehicle> lacks the attribute 'y'"),
        (CLEAN.replace('x="1000"', 'x="1000,5"'), "line 4"),
        (CLEAN.replace('x="1000"', 'x="nan"'), "not a finite number"),
        (re.sub(r' x="[^"]*"', ' x="10.1"', in_degrees(CLEAN)), "metres or degrees"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><fcd-export>&b;</fcd-export>', "entities"),
        (trace_text({"a": (0, 0, 0)}), "whole second"),
    ],
    ids=range(13),
)
def test_a_bad_trace_is_refused_with_the_cause(text, message, written):
    with pytest.raises(InputError, match=message):
        movement_of(written(text))


LONG = trace_text({f"v{n}": (n, 40 + n, 7 * n) for n in range(9)}).replace('x="11', 'x="-1.1')
PLAIN = {
    "as SUMO writes it": LONG,
    "windows": LONG.replace("\n", "\r\n"),
    "on one line": LONG.replace("\n", ""),
    "another order": re.sub(r'(id="\w+") (x="\S+") (y="\S+")', r'\3 max_x="5" \2 \1', LONG),
    "other things": LONG.replace("</timestep>", '<person id="é" x="1" y="2" /><container id="c"/></timestep>'),
    "empty steps": LONG.replace("</timestep>", '</timestep><timestep time="99"/>'),
}
NOT_PLAIN = {
    "comments": LONG.replace('<vehicle id="v8"', '<!-- </timestep><vehicle id="no" x="1" y="1"/> --><vehicle id="v8"'),
    "single quotes": LONG.replace('"v8"', "'v8'"),
    "references": LONG.replace('"v8"', '"v&amp;8"'),
    "exponents": LONG.replace('y="56"', 'y="5.6e1"'),
    "long numbers": LONG.replace('y="56"', 'y="56.12345678901234567890"'),
    "riders": re.sub(r'(<vehicle id="v8".*)/>', r'\1><person id="p"/></vehicle>', LONG),
}


@pytest.mark.parametrize("form", PLAIN | NOT_PLAIN)
def test_the_scanner_agrees_with_a_whole_xml_parser(form, written, monkeypatch):
    text, scans, scan = (PLAIN | NOT_PLAIN)[form], [], fcd_scanner.scan
    monkeypatch.setattr(content, "_PIECE_BYTES", 700)
    monkeypatch.setattr(fcd, "_RUN_BYTES", 700)
    monkeypatch.setattr(fcd_scanner, "scan", lambda run: scans.append(scan(run)) or scans[-1])
    fixes = fcd.read_fcd(written(text), silent)
    assert list(zip(np.array(fixes.names)[fixes.vehicle], fixes.time_s, fixes.x, fixes.y, strict=True)) == [
        (car.get("id"), float(step.get("time")), float(car.get("x")), float(car.get("y")))
        for step in ElementTree.fromstring(text)
        for car in step.iter("vehicle")
    ]
    assert len(scans) > 5
    assert all(scans) == (form in PLAIN)


def test_a_fault_after_scanned_lines_is_given_its_own_line(written, monkeypatch):
    monkeypatch.setattr(content, "_PIECE_BYTES", 700)
    monkeypatch.setattr(fcd, "_RUN_BYTES", 700)
    lines = LONG.splitlines()
    number = max(number for number, line in enumerate(lines) if 'id="v3"' in line)
    lines[number] = lines[number].replace(" y=", " z=")
    with pytest.raises(InputError, match=f"line {number + 1}: <vehicle> lacks"):
        fcd.read_fcd(written("\n".join(lines)), silent)


NS2 = """# made by hand
$ns_ at 10.0 "$node_(0) setdest 30 140 5"
$ns_ at 2.0 "$node_(0) setdest 300 400 10"
$node_(0) set Y_ 0
$node_(0) set X_ 0
$node_(1) set X_ 7
$node_(1) set Y_ 8
$ns_ at 1.0 "$god_ set-dist 0 1 1"
$ns_ at 5.0 "$node_(1) set X_ 2007"
"""


def test_ns2_nodes_head_for_a_place_until_they_arrive_or_get_another_order(written):
    movement = movement_of(written(NS2, "scene"))
    way = np.array([30 - 48, 140 - 64]) / np.hypot(18, 76)
    expected = [[0, 0], [0, 0], [24, 32], [48, 64], [48, 64] + 50 * way]
    np.testing.assert_allclose(movement.path(0, np.array([0, 2, 6, 10, 20.0])), expected)
    assert movement.spans(1) == [(0, 5), (6, 25)]
    assert movement.path(1, np.array([4, 9.0])).tolist() == [[7, 8], [2007, 8]]
    with pytest.raises(InputError, match=r"line 3: .* plain numbers"):
        movement_of(written(NS2.replace("300", "$x"), "scene"))


def test_sumos_ns2_export_gives_samples_of_vehicles_that_come_and_go(written):
    orders = "".join(f'$ns_ at {t}.0 "$node_(0) setdest {10 * t} 5 0.00"\n' for t in range(3, 9))
    movement = movement_of(written("$node_(0) set X_ 30\n$node_(0) set Y_ 5\n" + orders, "export.tcl"))
    assert movement.xy.tolist() == [[x, 5] for x in range(30, 90, 10)]


def test_a_real_trace_agrees_with_sumolibs_reader(shared):
    path = shared / "traces" / "vanet_fl_city.xml"
    movement = movement_of(path)
    for step, vehicle in list(
        sumolib.xml.parse_fast_nested(str(path), "timestep", ["time"], "vehicle", ["id", "x", "y"])
    )[::97]:
        (position,) = movement.path(movement.names.index(vehicle.id), np.array([float(step.time)]))
        assert position.tolist() == pytest.approx([float(vehicle.x), float(vehicle.y)])


def test_real_degrees_give_the_distances_of_the_same_run_in_metres(shared):
    degrees, metres = (movement_of(shared / "traces" / f"cologne8_{kind}.xml.gz") for kind in ("geo", "hms"))
    from_first = [np.linalg.norm(movement.xy - movement.xy[0], axis=1) for movement in (degrees, metres)]
    np.testing.assert_allclose(*from_first, atol=1.5)
    assert np.ptp(movement_of(shared / "traces" / "serverless_vec.xml").xy, axis=0).max() < 100
