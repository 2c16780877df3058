import tomllib
from pathlib import Path

import pytest

import fleetlearn
from fleetlearn import InputError
from fleetlearn.experiment.entries import entries
from fleetlearn.experiment.loading import Source
from fleetlearn.experiment.scenario import BUILT_IN, Scenario
from fleetlearn.methods import LbChat


def scenario(source="city", **overrides):
    return Source(source, overrides).scenario()


def test_only_the_built_in_driving_model_is_charged_the_papers_sizes(small):
    def sizes(overrides):
        radio = scenario(**overrides).radio
        return radio.model_mb, radio.sample_kb

    assert [sizes({}), sizes(small), sizes(small | {"radio.model_mb": 52})] == [(52, 4), (0, 0), (52, 0)]


def test_paths_are_relative_to_their_file_or_else_to_the_working_folder(tmp_path):
    Path("study").mkdir()
    for name in ("study/a.npz", "b.xml"):
        Path(name).touch()
    Path("study/s.toml").write_bytes('\ufeff[task]\r\nname = "Classify"\r\ndata = "a.npz"\r\n'.encode())
    loaded = scenario("study/s.toml", **{"world.trace": "b.xml", "radio.loss": "Highway"})
    assert (loaded.task.data, loaded.world.trace) == (str(tmp_path / "study/a.npz"), str(tmp_path / "b.xml"))
    assert (loaded.task.name, loaded.radio.loss) == ("classify", "highway")


@pytest.mark.parametrize("name", BUILT_IN)
def test_init_writes_the_same_scenario_with_every_method_and_overwrites_nothing(name):
    path = fleetlearn.init(name, "mine.toml")
    assert scenario(path).model_copy(update={"methods": {}}) == scenario(name)
    assert tomllib.loads(path.read_text())["methods"]["lbchat"] == LbChat().model_dump()
    with pytest.raises(InputError, match="exists"):
        fleetlearn.init(name, "mine.toml")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"world.vehicels": 3}, "world.vehicels is not a setting. Did you mean vehicles?"),
        ({"vehicles": 3}, "Did you mean world.vehicles?"),
        ({"world.vehicles": 0}, "world.vehicles cannot be 0"),
        ({"world.vehicles": True}, "world.vehicles cannot be True"),
        ({"duration": float("nan")}, "duration cannot be nan"),
        ({"duration.s": 3}, "duration"),
        ({"radio": 3}, "radio is a table"),
        ({"training.optimizer": "adamm"}, "Did you mean adam?"),
        ({"radio.loss": "urbn"}, "Did you mean urban?"),
        ({"radio.loss": [[1, 2, 3]]}, "pairs"),
        ({"world.map": "nowhere.net.xml"}, "nowhere.net.xml does not exist"),
        ({"task.name": "classify"}, "task.data is missing"),
        ({"task.split": "dirichlet"}, "Set task.name=classify"),
        ({"task.model": "resnet"}, "Did you mean resnet18"),
        ({"evaluation.every_s": 0.001}, "points"),
        ({"methods.lbchat.coreset": 3}, "methods.lbchat.coreset is not a setting. Did you mean coreset_size?"),
        ({"methods.gossip.share": 2}, "methods.gossip.share cannot be 2"),
        ({"methods.lbcaht.budget_s": 3}, "Did you mean lbchat?"),
        ({"world.vehicles": 10_000, "duration": 100_000}, "Lower one"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_work(overrides, message):
    work = []
    with pytest.raises(InputError) as refusal:
        fleetlearn.run(set=overrides, progress=lambda *report: work.append(report))
    assert message in str(refusal.value)
    assert not work
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("duration = 5\n\n[radio]\nrange_m = -1\n", "s.toml, line 4: radio.range_m"),
        ("[world]\ncars = 1\n[Radio]\nrange_m = 1\n", "s.toml, line 3: Radio is not a setting. Did you mean radio?"),
        ("[methods.gossip]\nshear = 0.1\n", "s.toml, line 2: methods.gossip.shear"),
        ("[training]\nlearning_rate = 0,001\n", "line 2"),
    ],
)
def test_a_fault_in_a_file_is_named_with_its_line(text, message):
    Path("s.toml").write_text(text)
    with pytest.raises(InputError) as refusal:
        fleetlearn.run("s.toml")
    assert message in str(refusal.value)


def test_a_method_is_named_once_and_takes_its_table():
    assert entries(["LbChat"], Scenario(methods={"lbchat": {"budget_s": 3}}), str)[0].method == LbChat(budget_s=3)
    with pytest.raises(InputError, match="once"):
        entries(["gossip", "Gossip"], Scenario(methods={}), str)
