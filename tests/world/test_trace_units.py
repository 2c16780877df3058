"""Time and length units, object types, mesoscopic output and GPX."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from fleetlearn.errors import InputError
from fleetlearn.inspection import inspect
from fleetlearn.progress import silent
from fleetlearn.world import maps
from fleetlearn.world.build import build_movement
from fleetlearn.world.settings import WorldSettings
from fleetlearn.world.traces.recording import open_trace


def write_table(header, format_time=str, metres_per_unit=1.0, speed="", period_s=1.0):
    """Write two vehicles that drive at 10 m/s for 80 periods. `format_time` receives the sample index."""
    rows = [
        f"{name},{format_time(index)},{(500 + 10 * index * period_s) / metres_per_unit:.4f},{y}{speed}\n"
        for index in range(81)
        for name, y in (("a", 1000), ("b", 1010))
    ]
    Path("trace.csv").write_text(f"{header}\n" * bool(header) + "".join(rows))
    return Path("trace.csv")


def create_clock(clock_format, start="13:05:58", period_s=1):
    origin = datetime.strptime(start, "%H:%M:%S")
    return lambda index: (origin + timedelta(seconds=index * period_s)).strftime(clock_format)


NGSIM = "Vehicle_ID,Global_Time,Local_X,Local_Y,v_Vel"
VALID_TABLES = {
    "steps": ("id,step,x,y,speed", {"speed": ",10", "period_s": 0.1}, {}),
    "frames and km/h": ("id,frame,x,y,speed", {"speed": ",36", "period_s": 0.1}, {}),
    "frames listed as time": (
        "id,frame,x,y,xVelocity,yVelocity",
        {"speed": ",-6,8", "period_s": 0.04},
        {"columns": "id,time,x,y"},
    ),
    "frames titled time": ("id,time,x,y,speed", {"speed": ",10", "period_s": 0.05}, {}),
    "given frame rate": ("id,timestep,x,y", {"period_s": 0.1}, {"frame_rate_hz": 10}),
    "listed frames": ("", {"period_s": 0.5}, {"columns": "id,frame,x,y", "frame_rate_hz": 2}),
    "fractional steps": ("id,timestep,x,y", {"format_time": lambda index: index / 2, "period_s": 0.5}, {}),
    "milliseconds": ("id,time,x,y,speed", {"format_time": lambda index: 1000 * index, "speed": ",10"}, {}),
    "nanoseconds": ("", {"format_time": lambda index: (5 + index) * 10**9}, {"columns": "id,time_ns,x,y"}),
    "mph": ("id,time,x,y,speed", {"speed": ",22.37"}, {}),
    "feet and mph": ("id,time,x,y,speed_mph", {"metres_per_unit": 0.3048, "speed": ",22.37"}, {}),
    "listed feet": ("", {"metres_per_unit": 0.3048}, {"columns": "id,time,x_ft,y_ft"}),
    "NGSIM": (
        NGSIM,
        {"format_time": lambda index: 1118846980000 + 1000 * index, "metres_per_unit": 0.3048, "speed": ",32.81"},
        {},
    ),
    "stated units override speed": ("id,time_s,x_m,y_m,speed", {"speed": ",700"}, {}),
    "seconds of the day": ("id,time,x,y", {"format_time": lambda index: 130_500 + index}, {}),
    "hhmmss": ("id,time,x,y", {"format_time": create_clock("%H%M%S")}, {}),
    "hhmmss at midnight": ("id,time,x,y", {"format_time": create_clock("%H%M%S.00", "23:59:30")}, {}),
    "hhmmss each minute": ("id,time,x,y", {"format_time": create_clock("%H%M%S", period_s=60), "period_s": 60}, {}),
    "mm:ss": ("id,time,x,y", {"format_time": create_clock("%M:%S", "00:00:01")}, {}),
    "mm:ss and speed": ("id,time,x,y,speed", {"format_time": create_clock("%M:%S"), "speed": ",10"}, {}),
    "listed mm:ss": ("", {"format_time": create_clock("%M:%S.0")}, {"columns": "id,time_mmss,x,y"}),
    "hh:mm": ("id,time,x,y", {"format_time": create_clock("%H:%M", "00:01:00", 60), "period_s": 60}, {}),
    "listed hhmm": (
        "",
        {"format_time": create_clock("%H%M", period_s=60), "period_s": 60},
        {"columns": "id,time_hhmm,x,y"},
    ),
}


@pytest.mark.parametrize("case", VALID_TABLES)
def test_table_units_resolve_to_seconds_and_metres(case):
    header, table_options, options = VALID_TABLES[case]
    facts = open_trace(write_table(header, **table_options), **options).facts
    expected = (80 * table_options.get("period_s", 1), 10)
    assert (facts.duration_s, facts.median_speed_mps) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("header", "table_options", "options", "message"),
    [
        ("id,step,x,y", {}, {}, "no speed column .*--frame-rate-hz"),
        ("id,frame,x,y", {}, {"columns": "id,time,x,y"}, "--frame-rate-hz"),
        ("id,frame,x,y,speed", {"speed": ",170"}, {}, "17 or 4.72 or 7.6 Hz"),
        ("id,time,x,y,speed", {"speed": ",700"}, {}, "70 times the speed"),
        ("id,time,x,y", {"format_time": lambda index: 1000 * index}, {}, "time_ms"),
        ("id,time,x,y", {"format_time": create_clock("%M:%S")}, {}, "time_hhmm or time_mmss"),
        ("id,time,x,y", {"format_time": create_clock("%M:%S", "00:59:30")}, {}, "restart at a full hour"),
        ("id,time,x,y", {"format_time": create_clock("%H%M", period_s=60)}, {}, "skip 60 to 99"),
        ("id,time,x,y", {"format_time": lambda index: 130_500 + index // 9 * 100}, {}, "seconds or hhmmss"),
        ("id,time,x,y", {}, {"columns": "id,time_hhmmss,x,y"}, "does not have the format hhmmss"),
        ("label,step,x,y", {}, {}, "no header names the id"),
        ("speed,step,x,y", {}, {}, "no header names the id"),
        ("id,time_ms,x,y", {}, {"frame_rate_hz": 10}, "not frame numbers"),
    ],
)
def test_ambiguous_units_are_rejected_with_hint(header, table_options, options, message):
    with pytest.raises(InputError, match=message):
        open_trace(write_table(header, **table_options), **options)


def test_frame_rate_is_inferred_from_rounded_positions_in_degrees():
    time_s = np.arange(200) / 25
    latitudes, speeds = 47 + (5 * time_s + time_s**2) / 111_170, 5 + 2 * time_s
    rows = (
        f"a,{index},{lat:.7f},8,{speed:.2f}\n" for index, (lat, speed) in enumerate(zip(latitudes, speeds, strict=True))
    )
    Path("trace.csv").write_text("id,frame,lat,lon,speed\n" + "".join(rows))
    assert open_trace(Path("trace.csv")).facts.duration_s == 7.96


def test_frame_rate_reaches_inspect_and_runs():
    path = write_table("id,frame,x,y", period_s=0.1)
    assert [inspect(path, frame_rate_hz=rate).values["duration_s"] for rate in (10, 20)] == [8, 4]
    assert build_movement(WorldSettings(trace=str(path), frame_rate_hz=10), 60, 0, silent).duration_s == 8


def test_persons_and_static_objects_are_dropped():
    vehicles = ["vehicle.audi.a2", "DEFAULT_VEHTYPE", "moped", "pedelec", "construction_vehicle", "people_mover"]
    persons = ["walker.pedestrian.0001", "ped_pedestrian", "TYPE_PEDESTRIAN", "human.pedestrian.adult", "Person"]
    static = ["traffic.traffic_light", "traffic.stop", "static.prop.bin", "TrafficCone", "background", "TYPE_SIGN"]
    rows = (f"{name},{t},{500 + 10 * t},500,{name}\n" for name in vehicles + persons + static for t in range(3))
    Path("trace.csv").write_text("id,time,x,y,object_type\n" + "".join(rows))
    recording = open_trace(Path("trace.csv"))
    assert set(recording.names[recording.vehicle]) == set(vehicles)
    assert recording.facts.dropped == {"persons": 5, "static objects": 6}


@pytest.mark.parametrize(("is_xml", "duration_s"), [(True, 20), (False, 60)])
def test_mesoscopic_positions_are_interpolated(is_xml, duration_s):
    positions = [(t, 500 + t // 10 * 130) for t in range(duration_s + 1)]
    text = "id,time,x,y,speed\n" + "".join(f"a,{t},{x},500,13\n" for t, x in positions)
    if is_xml:
        steps = "".join(f'<timestep time="{t}"><vehicle id="a" x="{x}" y="500"/></timestep>' for t, x in positions)
        text = f'<!-- <fcd-output value="f"/><mesosim value="true"/> --><fcd-export>{steps}</fcd-export>'
    Path("trace").write_text(text)
    recording = open_trace(Path("trace"))
    np.testing.assert_allclose(recording.x, 500 + 13 * np.arange(duration_s + 1))
    assert (recording.facts.teleports, recording.facts.dropped) == (0, {})


@pytest.mark.parametrize(("name", "period_s"), [("fcd.xml", 0.5), ("fcd.csv", 1), ("fcd.csv", 5)])
def test_mesoscopic_sumo_output_advances_through_junctions(name, period_s):
    maps._run("netgenerate", "--grid", "--grid.number", "4", "--grid.length", "400", "-o", "grid.net.xml")
    Path("cars.xml").write_text('<routes><flow id="f" number="8" period="3" begin="0" from="A0B0" to="C0D0"/></routes>')
    options = f"-n grid.net.xml -r cars.xml --mesosim --step-length 0.5 --device.fcd.period {period_s}"
    maps._run("sumo", *options.split(), "--fcd-output", name).check_returncode()
    recording = open_trace(Path(name))
    assert (recording.facts.vehicles, recording.facts.teleports) == (8, 0)
    assert np.diff(recording.x)[recording.is_leg[:-1]].min() >= 0
    assert recording.facts.median_speed_mps == pytest.approx(13, abs=3.5)


def write_gpx(name, start_times):
    tracks = (
        "".join(
            f'<trkpt lat="{47 + t * 10 / 111_170:.7f}" lon="8"><time>2024-03-01T{start.format(t)}</time></trkpt>'
            for t in range(20)
        )
        for start in start_times
    )
    body = "".join(f"<trk><name>Zürich</name><trkseg>{points}</trkseg></trk>" for points in tracks)
    declaration = '<?xml version="1.0" encoding="ISO-8859-1"?>'
    text = f'{declaration}<gpx version="1.1" xmlns="http://www.topografix.com/GPX/1/1">{body}</gpx>'
    Path(name).write_text(text, encoding="latin-1")
    return Path(name)


def test_gpx_tracks_are_vehicles():
    facts = open_trace(write_gpx("tracks.gpx", ["15:00:{:02}-07:00", "22:00:{:02}Z"])).facts
    assert (facts.vehicles, facts.duration_s, facts.median_speed_mps) == pytest.approx((2, 19, 10), abs=0.02)
    Path("fleet").mkdir()
    write_gpx("fleet/a.gpx", ["10:00:{:02}Z", "10:05:{:02}Z"])
    write_gpx("fleet/b.gpx", ["10:00:{:02}"])
    recording = open_trace(Path("fleet"))
    assert (recording.names.tolist(), recording.facts.duration_s) == (["a", "b"], 319)
    with pytest.raises(InputError, match="no <trkpt> with an ISO 8601 <time>"):
        open_trace(write_gpx("route.gpx", []))
