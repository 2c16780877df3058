import json
import subprocess
import sys
from itertools import combinations, groupby
from pathlib import Path

import numpy as np
import pytest

from fleetlearn.errors import InputError
from fleetlearn.inspection import contacts, inspect
from fleetlearn.progress import silent
from fleetlearn.world.build import build_movement
from fleetlearn.world.settings import WorldSettings
from tests.fleets import save_blobs

COLUMNS = {
    "cabspotting": "lat,lon,-,time",
    "rome_taxi_february_head.txt": "id,time,lat_lon",
    "tdrive_1h_all.txt.gz": "id,time,lon,lat",
}
CAUSES = {"multicity": "Excel workbook", "netstate": "<netstate> file", "sind": "Git LFS pointer"}


def saved(tracks, name="trace.csv"):
    """Tracks are positions by second."""
    rows = [f"{car},{t},{x},{y}\n" for car, track in enumerate(tracks) for t, (x, y) in track.items()]
    Path(name).write_text("id,time,x,y\n" + "".join(rows))
    return name


def test_two_cars_that_pass_each_other():
    tracks = [{t: (10 * t, 0) for t in range(201)}, {t: (2005 - 10 * t, 30) for t in range(201)}]
    values = inspect(saved(tracks), model_mb=100, bandwidth_mbps=20).values
    expected = {"kind": "trace", "vehicles": 2, "duration_s": 200, "coordinates": "metres"}
    assert values.items() >= (expected | {"width_m": 2005, "height_m": 30, "median_speed_mps": 10}).items()
    # They close at 20 m/s over 1,000 m, and the model takes 40 s.
    expected = {"count": 1, "median_s": 50, "share_long_enough": 1, "share_long_enough_to_swap": 0}
    assert values["contacts"].items() >= expected.items()


def test_contacts_agree_with_a_look_at_every_pair_in_every_second(monkeypatch):
    random = np.random.default_rng(1)
    tracks = [dict(enumerate(500 + random.normal(0, 12, (90, 2)).cumsum(0), 5 * car)) for car in range(12)]
    durations_s = [
        len(list(run))
        for a, b in combinations(tracks, 2)
        for is_near, run in groupby(t + 1 in a and t in b and np.hypot(*a[t] - b[t]) <= 60 for t in a)
        if is_near
    ]
    found = inspect(saved(tracks), range_m=60, model_mb=10, bandwidth_mbps=8).values["contacts"]
    assert (found["count"], found["median_s"]) == (len(durations_s), np.median(durations_s))
    assert found["share_long_enough"] == pytest.approx(np.mean(np.array(durations_s) >= 10), abs=1e-4)
    monkeypatch.setattr(contacts, "_MOST_PAIR_SECONDS", 200)
    sampled = inspect("trace.csv", range_m=60).values["contacts"]
    assert sampled["is_sample"]
    assert sampled["count"] < found["count"]


def test_the_busiest_stretch_is_given_as_a_start_for_a_run():
    spans = [(0, 6000), (3000, 4200), (3000, 4300)]
    name = saved([{1000 + t: (t, 900 * car) for t in range(a, b + 1, 50)} for car, (a, b) in enumerate(spans)])
    values = inspect(name).values
    assert values["busiest"] == {"start_s": 3000, "length_s": 1200, "mean_present": 3}
    assert values["contacts"]["count"] == 0
    assert (
        build_movement(WorldSettings(trace=name, start_s=3000), 1200, 0, silent).stays[:, 1:].tolist()
        == [[0, 1200]] * 3
    )


def test_the_picture_lies_elsewhere_keeps_text_as_text_and_replaces_no_other_file():
    name = saved([{0: (0, 500), 9: (90, 500)}], "<img src=x>.csv")
    assert "<img src=x>" not in Path(inspect(name).values["picture"]).read_text()
    assert [path.name for path in Path().iterdir()] == [name]
    assert inspect(name, picture="a.html").values == inspect(name, picture="a.html").values
    Path("mine.html").write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        inspect(name, picture="mine.html")


def test_a_data_set_is_counted():
    path = save_blobs(Path("blobs.npz"))
    values, y = inspect(path).values, np.load(path)["y"]
    assert (values["kind"], list(values["class_counts"].values())) == ("dataset", np.bincount(y).tolist())


def test_the_command_reads_traces_and_maps_without_loading_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fleetlearn", "inspect"]
    trace = subprocess.run([*command, saved([{0: (0, 500), 9: (90, 500)}])], capture_output=True, text=True)
    town = subprocess.run([*command, "town", "--json"], capture_output=True, text=True)
    assert "10.0 m/s" in trace.stdout
    assert json.loads(town.stdout).items() >= {"kind": "map", "junctions": 64, "roads": 4 * 7 * 8}.items()
    assert "torch" not in trace.stderr + town.stderr


def test_real_traces_hold_what_they_are_known_to_and_carry_a_run(shared):
    for name, known in json.loads((shared / "traces" / "expected.json").read_text()).items():
        path, columns = shared / "traces" / name, COLUMNS.get(name)
        if "refuse" in known or columns:
            with pytest.raises(InputError, match="--columns" if columns else CAUSES[name.split("_")[0]]):
                inspect(path)
        if "refuse" in known:
            continue
        values = inspect(path, columns).values
        assert values["vehicles"] + values["dropped"].get("vehicles with only such fixes", 0) == known["vehicles"], name
        assert (values["coordinates"], values["duration_s"]) == (known["coordinates"], known["duration_s"]), name
        assert values["dropped"].get("persons") == known.get("persons"), name
        movement = build_movement(WorldSettings(trace=str(path), columns=columns, vehicles=8), 59, 0, silent)
        assert movement.duration_s == min(59, int(values["usable_s"])), name


def test_real_images_are_counted(shared):
    values = inspect(shared / "images" / "gtsrb_imagefolder").values
    assert (values["samples"], values["classes"], values["tracks"]) == (200, 10, 50)
