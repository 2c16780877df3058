import json
import subprocess
import sys
from pathlib import Path

import pytest

from fleetlearn.cli.app import main
from fleetlearn.methods import BUILT_IN

RUN_FIELDS = {
    *("method", "seed", "nodes", "simulated_s", "wall_s", "samples_trained", "loss", "accuracy", "bytes_sent"),
    *("models_sent", "models_received", "samples_shared", "curve", "groups", "out"),
}


@pytest.fixture
def cli(monkeypatch, capfd):
    def call(*arguments, settings=()):
        assignments = [word for key in settings for word in ("--set", f"{key}={settings[key]}")]
        monkeypatch.setattr(sys, "argv", ["fleetlearn", *arguments, *assignments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return call


def test_a_new_user_inits_a_scenario_and_drives_the_town():
    command = Path(sys.executable).with_name("fleetlearn")
    subprocess.run([command, "init", "demo", "mine.toml"], check=True)
    short = ["--set", "duration=30", "--set", "world.vehicles=6", "--set", "task.drive_s=30"]
    done = subprocess.run([command, "run", "mine.toml", "--json", *short], capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    assert result.keys() >= RUN_FIELDS
    assert (result["method"], result["nodes"], result["accuracy"]) == ("lbchat", 6, None)
    assert result["loss"] < 0.8 * result["curve"][0]["loss"]
    assert result["samples_shared"] > 0
    assert "lbchat: done" in done.stderr


def test_help_and_refusals_need_no_torch():
    for arguments in (["--help"], ["run", "--set", "speed=3"]):
        command = [sys.executable, "-X", "importtime", "-m", "fleetlearn", *arguments]
        imports = subprocess.run(command, capture_output=True, text=True).stderr
        assert "typer" in imports
        assert "torch" not in imports
        assert "numpy" not in imports or arguments != ["--help"]


def test_compare_prints_a_table_and_the_report_which_report_writes_again(cli, small):
    status, out, _ = cli("compare", "--methods", "local, fedavg", "--seeds", "2", "--out", "out", settings=small)
    assert status == 0
    assert [line.split()[0] for line in out.splitlines() if "% ±" in line] == ["local", "fedavg*"]
    page = Path(out.splitlines()[-1].removeprefix("Report: "))
    written = page.read_text()
    page.unlink()
    assert json.loads(cli("report", "out", "--json")[1]) == {"report": str(page)}
    assert page.read_text() == written


def test_with_json_what_the_users_code_prints_goes_to_standard_error(cli, small):
    Path("noisy.py").write_text(
        "import fleetlearn, os\nprint('hello')\nos.write(1, b'there')\nclass Noisy(fleetlearn.Method): pass\n"
    )
    _, out, err = cli("compare", "--methods", "noisy.py:Noisy", "--methods", "gossip", "--json", settings=small)
    assert [result["method"] for result in json.loads(out)] == ["Noisy", "gossip"]
    assert json.loads(out)[0]["curve"][0].keys() >= {"time_s", "loss", "accuracy", "bytes_sent"}
    assert "hello" in err


def test_methods_lists_every_method_with_its_settings(cli):
    assert [method["name"] for method in json.loads(cli("methods", "--json")[1])] == list(BUILT_IN)
    assert "coreset_size = 150" in cli("methods")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--method", "lbchta"], "Did you mean lbchat?"),
        (["run", "--method", "local,gossip"], "compare --methods local,gossip"),
        (["run", "--method", "mine.py"], "file.py:name"),
        (["run", "--set", "duration=-.5"], "cannot be -0.5"),
        (["run", "ctiy"], "Did you mean city?"),
        (["run", "--set", "duration"], "KEY=VALUE"),
        (["run", "--set", "duration=long"], "duration cannot be 'long'"),
        (["run", "--seed", "-1"], "--seed"),
        (["compare", "--seeds", "0"], "--seeds"),
        (["compare", "--jobs", "0"], "--jobs"),
        (["report", "nowhere"], "no finished run"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(cli, arguments, message):
    status, out, err = cli(*arguments, "--json")
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
