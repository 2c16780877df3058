import gzip
from datetime import datetime, timedelta
from pathlib import Path

import duckdb
import numpy as np
import pytest
from pyproj import Geod

from fleetlearn.errors import InputError
from fleetlearn.world.settings import WorldSettings
from fleetlearn.world.trace import trace_movement
from fleetlearn.world.traces.recording import open_trace

ROWS = [(name, t, 1000.25 + 12.5 * t, y) for t in range(0, 40, 4) for name, y in (("007", 2000.125), ("b", 2300.5))]
EVENING = datetime(2024, 2, 29, 23, 59, 44)


def table(header="id,time,x,y", row=lambda *cells: ",".join(map(str, cells)), rows=ROWS):
    return "".join(f"{line}\n" for line in [header, *(row(*cells) for cells in rows)] if line)


def timed(spell, header="id,time,x,y"):
    return table(header, lambda name, t, x, y: f"{name},{spell(t)},{x},{y}")


def dated(form, header="id,time,x,y", start=EVENING):
    return timed(lambda t: (start + timedelta(seconds=t)).strftime(form), header)


def opened(content, columns=None):
    Path("trace.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_trace(Path("trace.csv"), columns)


def rows_of(recording):
    columns = recording.names[recording.vehicle], recording.time_s.round(3), recording.x.round(6), recording.y.round(6)
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


SAME_TRACE = {
    "clean": table(),
    "windows": "\ufeff" + table().replace("\n", "\r\n"),
    "UTF-16 with tabs": table().replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(table().encode()),
    "decimal commas": table().replace(",", ";").replace(".", ","),
    "thousands": table("id;time;x;y", lambda name, t, x, y: f"{name};{t};{x:,};{y:,}"),
    "blanks": "# " + table().replace(",", " \t "),
    "titles": "Drive test, May\n\n,,,\n" + table("Vehicle ID,Time (s),X [m],Y [m]").replace("\nb", "\n\n,,,\nb"),
    "unsorted and repeated": table(rows=ROWS[::-1] + ROWS[:3]),
    "row numbers": table("id,y,x,t,veh_id", lambda name, t, x, y: f"{t}{y},{y},{x},{t},{name}"),
    "kilometres": table("id,time,x_km,y_km", lambda name, t, x, y: f"{name},{t},{x / 1000},{y / 1000}"),
    "gaps and persons": table("id,time,x,y,type") + "b,41,NaN,,car\n,42,,,\np,0,5,5,pedestrian\n",
    "SUMO's tags": table("vehicle_id,timestep_time,vehicle_x,vehicle_y,vehicle_tag").replace("5\n", "5,vehicle\n")
    + "p,0,5,5,person\np,4,6,5,person\nc,0,9,9,container\n",
    "named milliseconds": timed(lambda t: 100 + 1000 * t, "id,timestamp_ms,x,y"),
    "epoch seconds": timed(lambda t: 1_700_000_000 + t),
    "epoch milliseconds": timed(lambda t: (1_700_000_000 + t) * 1000),
    "clocks past midnight": dated("%H:%M:%S"),
    "twelve hours": dated("%m/%d/%Y %I:%M:%S %p", start=EVENING - timedelta(days=5)),
    "ISO": dated("%Y-%m-%dT%H:%M:%S.%fZ"),
    "day first": dated("%d/%m/%Y %H:%M:%S"),
    "dots": dated("%d.%m.%y %H:%M:%S", start=datetime(2024, 2, 1, 23, 59, 44)),
    "month names": dated("%a %d %b %Y %H:%M:%S GMT"),
    "compact": dated("%Y%m%d%H%M%S"),
    "a date column": dated("%Y/%m/%d,%H:%M:%S", "id,date,time,x,y"),
    "midnight as a date": dated("%Y-%m-%d %H:%M:%S").replace(" 00:00:00", ""),
    "from midnight": dated("%Y-%m-%d %H:%M:%S", start=datetime(2024, 3, 1)).replace(" 00:00:00", ""),
    "one doubtful date": dated("01/02/2024 %H:%M:%S", start=datetime(2024, 1, 1, 9)),
    "summer time": timed(
        lambda t: f"2024-03-31 01:59:{40 + t}+01" if t < 20 else f"2024-03-31 03:00:{t - 20:02}+02:00"
    ),
}


@pytest.mark.parametrize("form", SAME_TRACE)
def test_a_table_reads_the_same_however_it_was_saved(form):
    assert rows_of(opened(SAME_TRACE[form])) == sorted(ROWS)


def test_parquet_reads_as_text_does():
    Path("t.csv").write_text(dated("%Y-%m-%d %H:%M:%S"))
    duckdb.sql("COPY (FROM 't.csv') TO 't.parquet'")
    assert rows_of(open_trace(Path("t.parquet"))) == sorted(ROWS)
    with pytest.raises(InputError, match="not an intact table"):
        opened(Path("t.parquet").read_bytes()[:-20])


def test_listed_columns_replace_a_missing_or_unusual_header():
    for header in ("", "Drive test,,,", "wer,wann,ost,nord"):
        with pytest.raises(InputError, match=r"--columns .*world\.columns"):
            opened(table(header))
        assert rows_of(opened(table(header), "id,time,x,y")) == sorted(ROWS)


def test_in_a_folder_each_file_is_a_vehicle():
    Path("cars").mkdir()
    Path("cars/README.md").write_text("Two cars")
    Path("cars/empty.txt").touch()
    Path("cars/007.txt").write_text(table("y x time", lambda _, t, x, y: f"{y} {x} {t}", ROWS[::2]))
    Path("cars/b.csv").write_text(table("time,x,y", lambda _, t, x, y: f"{t},{x},{y}", ROWS[1::2]))
    assert rows_of(open_trace(Path("cars"))) == sorted(ROWS)
    Path("cars/c.csv").write_text("time,x,y\n0,1,1\n\n1,one,1\n")
    with pytest.raises(InputError, match=r'c\.csv, line 4: .* x is "one"'):
        open_trace(Path("cars"))


def lon_lat(x, y, lon=151.2):
    return Geod(ellps="WGS84").fwd(lon, -33.9, np.degrees(np.arctan2(x, y)), np.hypot(x, y))[:2]


@pytest.mark.parametrize(
    ("header", "cells", "columns", "lon"),
    [
        ("id,time,Latitude,Longitude", "{1},{0}", None, 151.2),
        ("id,time,lat,lng", "{1},{0}", None, 179.987),
        ("id,time,x,y", "{0},{1}", None, 151.2),
        ("id,time,x,y", "{1},{0}", None, 151.2),
        ("", "POINT({1} {0})", "id,time,lat_lon", 151.2),
    ],
)
def test_degrees_keep_their_true_distances(header, cells, columns, lon):
    text = table(header, lambda name, t, x, y: f"{name},{t},{cells.format(*lon_lat(x, y, lon))}")
    read, true = (np.array([row[2:] for row in rows]) for rows in (rows_of(opened(text, columns)), sorted(ROWS)))
    np.testing.assert_allclose(read - read[0], true - true[0], atol=0.15)


def test_small_metres_are_not_taken_for_degrees():
    rows = [(name, t, 40 + t / 4, y / 100) for name, t, _, y in ROWS]
    assert not opened(table(rows=rows)).facts.projection


def test_wild_fixes_are_dropped_and_counted():
    rows = [(name, 1.7e9 + t, *lon_lat(x, y)) for name, t, x, y in ROWS]
    t = 1.7e9
    rows += [("b", t + 1, 0, 0), ("z", t, 0, 0), ("b", t + 9, 10, 50), ("b", t + 18, 151.4, -33.9), ("b", 0, 151, -33)]
    recording = opened(table("id,time,lon,lat", rows=rows))
    assert (recording.facts.vehicles, len(recording.x), recording.facts.duration_s) == (2, len(ROWS), 36)
    assert recording.facts.dropped == {
        "fixes years from the rest": 1,
        "fixes at (0, 0)": 2,
        "fixes over 100 km from the middle of the rest": 1,
        "fixes leaping away from their track": 1,
        "vehicles with only such fixes": 1,
    }


def test_sparse_vehicles_drive_between_fixes_but_are_absent_across_long_gaps():
    times_s = {
        "stray": [-90_000],
        "often": [*range(0, 600, 10), *range(800, 1500, 10)],
        "seldom": [0, 600, 1200, 1800, 2400, 6000, 6600],
    }
    opened(table(rows=[(name, t, 500 + abs(t) / 2, 500) for name, own in times_s.items() for t in own]))
    movement = trace_movement(open_trace(Path("trace.csv")), WorldSettings(), 7000)
    assert [movement.spans(node) for node in range(2)] == [[(0, 590), (800, 1490)], [(0, 2400), (6000, 6600)]]
    assert movement.path(1, np.array([900.0])).tolist() == [[950, 500]]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (dated("%d/%m/%Y %H:%M:%S", start=datetime(2024, 2, 1, 23, 59, 44)), None, "line 10: .*day or the month first"),
        (dated("%M:%S.0"), None, "not a time"),
        (dated("%H:%M:%S") + "b,soon,1,1\n", None, 'line 22: .* time is "soon"'),
        (table(rows=[("a", f"{n // 2 % 24}:{n % 2 * 3}0", 500 + n, 500) for n in range(60)]), None, "Add the date"),
        (timed(lambda t: 45_000 + t / 86_400), None, "too fast"),
        (timed(lambda t: t * 1e8), None, "more than 10 years"),
        (table().replace("2300.5", "\x1b[2J", 1), None, r'line 3: .* y is "\\x1b'),
        (table("id,time,lat,lon"), None, "not on Earth"),
        (table("id,time,lon,lat", lambda name, t, *_: f"{name},{t},39.9,116.4"), None, "Swap lat and lon"),
        (table("fahrzeug,time,x,y"), None, "no header names the id"),
        (table(), "id,time,x,why", "'why' is not a column"),
        (table(), "id,time,x,lat", "each once"),
        (table(), "id,-,time,x,y", "no row fits"),
        ("id,time,x,y\n" + "1" * 3_000_000, None, "a line of over"),
        (b"PK\x03\x04", None, "Excel"),
    ],
    ids=range(15),
)
def test_a_bad_table_is_refused_with_the_cause(text, columns, message):
    with pytest.raises(InputError, match=message):
        opened(text, columns)
