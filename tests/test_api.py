from pathlib import Path

import pytest

import fleetlearn


def test_every_public_name_is_offered_and_leads_to_its_object():
    assert [getattr(fleetlearn, name).__name__ for name in dir(fleetlearn)] == sorted(fleetlearn.__all__)


def test_a_tilde_is_the_home_folder_in_every_call(small, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert fleetlearn.init("demo", "~/mine.toml") == tmp_path / "home/mine.toml"
    result = fleetlearn.run("~/mine.toml", "local", set=small, out="~/run")
    assert fleetlearn.load("~/run") == [result]
    assert fleetlearn.write_report("~/run") == tmp_path / "home/run/report.html"


@pytest.mark.parametrize("base", ["Method", "Gossip"])
def test_a_setting_without_a_type_is_explained(base):
    Path("mine.py").write_text(f"from fleetlearn.methods import {base}\nclass Mine({base}):\n    share = 0.1\n")
    with pytest.raises(fleetlearn.InputError, match=r"mine.py, line 2: share has no type.*`share: float = "):
        fleetlearn.run(method="mine.py:Mine")


def test_a_misspelt_task_name_with_a_model_gets_a_suggestion(small):
    with pytest.raises(fleetlearn.InputError, match=r"Did you mean classify\?"):
        fleetlearn.run("demo", "local", set=small | {"task.name": "clasify", "task.model": "mlp"})


def test_a_truncated_json_file_of_a_run_is_named(small):
    fleetlearn.run("demo", "local", set=small, out="run")
    Path("run/places.json").write_text("{")
    with pytest.raises(fleetlearn.InputError, match=r"places\.json is not valid JSON"):
        fleetlearn.write_report("run")
