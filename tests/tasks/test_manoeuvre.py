import json
from pathlib import Path

import numpy as np
import pytest
import torch

import fleetlearn
from fleetlearn.tasks.classify.scores import BALANCED_ACCURACY
from fleetlearn.tasks.manoeuvre import MANOEUVRES, sightings
from fleetlearn.world.maps import open_map
from fleetlearn.world.movement import Movement
from fleetlearn.world.roads import Roads
from fleetlearn.world.roadside import roadside_units
from fleetlearn.world.settings import WorldSettings

SHORT = {"duration": 61, "task.drive_s": 300, "world.cars": 100, "world.rsus": 6}


def one_vehicle(*steps):
    xy = np.cumsum([(0, 0), *steps], axis=0).astype(float)
    return Movement(["v"], np.array([[0, 0, len(steps)]]), xy, 100)


@pytest.mark.parametrize(
    ("now", "then", "name"),
    [
        ((0, 8), (1, 8), "carry on"),
        ((0, 8), (0, 0), "stop"),
        ((0, 0), (0, 0), "wait"),
        ((0, 0), (0, 2), "move off"),
        ((0, 8), (-8, 0), "turn left"),
        ((-8, 0), (0, 8), "turn right"),
    ],
)
def test_a_sample_holds_the_past_alone_and_is_labelled_by_what_follows(now, then, name):
    data = sightings(one_vehicle(*[now] * 4, *[then] * 3), np.array([[1, 2], [900, 0]]), 60)
    assert (data.node.tolist(), [MANOEUVRES[label] for label in data.y]) == ([0], [name])
    unit_ahead, unit_left = {(0, 8): (-30, -1), (0, 0): (1, 2), (-8, 0): (-33, -2)}[now]
    assert data.x[0].tolist() == pytest.approx([unit_ahead, *[np.hypot(*now)] * 4, unit_left, 0, 0, 0, 0])


def test_no_second_of_a_track_is_in_both_a_training_and_a_test_sample():
    data = sightings(one_vehicle(*[(1, 0)] * 100), np.zeros((1, 2)), 1000)
    assert (-data.x[~data.is_test, 0].min() + 3, -data.x[data.is_test, 0].max() - 4) == (79, 80)


def test_balanced_accuracy_counts_each_class_that_is_present_once():
    logits, labels = torch.eye(4)[[0, 0, 0, 0, 0, 2]], torch.tensor([0, 0, 0, 0, 2, 2])
    assert BALANCED_ACCURACY.score(BALANCED_ACCURACY.count(logits, labels)) == 0.75


def test_corridor_units_stand_between_the_junctions_of_one_road_and_the_others_at_junctions():
    positions, names = roadside_units(WorldSettings(rsus=10, corridor_share=0.5), None)
    to_junction_m = np.linalg.norm(positions[:, None] - Roads(open_map("town").network).main_junctions(), axis=2).min(1)
    assert names[4:6] == ["corridor4", "crossroad5"]
    assert to_junction_m[:5].min() > 40 and not to_junction_m[5:].any()
    assert np.ptp(positions[:5], axis=0).min() < 40


def test_the_roadside_scenario_runs_good_on_its_units():
    result = fleetlearn.run("roadside", set=SHORT | {"world.outages": [{"units": [1], "start_s": 9, "end_s": 20}]})
    assert (result.method, result.nodes) == ("good", 6)
    assert sorted(unit for group in result.groups for unit in group) == list(range(6))
    assert result.metrics["balanced_accuracy"] > result.curve[0]["balanced_accuracy"] + 0.1
    assert json.loads((result.out / "places.json").read_text())["nodes"][1]["track"][0][15] is None
    again = fleetlearn.run(result.out / "scenario.toml", "good")
    assert again.curve == result.curve


def test_the_users_links_come_from_a_table():
    Path("links.csv").write_text("Links\nFrom;To\n0;1\n2;1\n")
    result = fleetlearn.run("roadside", set=SHORT | {"radio.backhaul": "links.csv", "duration": 1})
    assert json.loads((result.out / "places.json").read_text())["wires"] == [[0, 1], [1, 2]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"world.outages": [{"units": [6]}]}, "no unit 6"),
        ({"world.outages": [{"unit": [1]}]}, "Did you mean units"),
        ({"world.outages": [{"units": [1], "start_s": 5, "end_s": 2}]}, "after its start_s"),
        ({"world.outages": [{"links": [[0, 2]]}], "radio.backhaul": "ring"}, "no wire joins"),
        ({"radio.backhaul": [[0, 6]]}, "0 to 6 is not a link"),
        ({"radio.backhaul": "rnig"}, "Did you mean ring"),
        ({"methods.good.groups": "two"}, "from 1 up"),
        ({"method": "edge"}, "needs vehicles"),
        ({"world.learners": "vehicles"}, "roadside scenario"),
        ({"task.sight_m": 0.01}, "too few vehicles"),
    ],
)
def test_a_roadside_scenario_that_cannot_work_is_refused_with_the_cause(settings, message):
    with pytest.raises(fleetlearn.InputError, match=message):
        fleetlearn.run("roadside", set=SHORT | settings)
