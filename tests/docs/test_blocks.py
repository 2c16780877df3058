"""Each page's commands and examples run in order, as a reader would run them, but on a small fleet."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import sumo
import typer

import fleetlearn
from fleetlearn.cli.app import app, main
from fleetlearn.cli.options import with_ray_address
from tests.docs.pages import PAGES, ROOT, blocks, text
from tests.fleets import save_trace

SMALL = {
    "duration": 6,
    "world.vehicles": 6,
    "world.cars": 10,
    "world.pedestrians": 0,
    "task.drive_s": 20,
    "training.batch_size": 4,
    "evaluation.samples": 8,
}
UNITS = {"world.rsus": "units.csv", "task.drive_s": 100, "task.sight_m": 1000}
NEEDS_MORE = re.compile(r"^(reproduce|rehearse|drive) |--ray|device=cuda")
"""Commands that take long, or need many processes, a cluster or a GPU. They are only checked here."""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The files that the pages take a reader to have."""
    folder, random = tmp_path_factory.mktemp("reader"), np.random.default_rng(0)
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("signs", "gtsrb", "units"):
        x, y = random.integers(256, size=(90, 32, 32, 3), dtype=np.uint8), np.arange(90) // 6 % 3
        np.savez(folder / name, x=x, y=y, node=np.arange(90) % 6, split=np.arange(90) >= 72)
    for name in ("fcd.xml", "fcd.xml.gz"):
        save_trace(folder / name, {f"v{n}": (0, 120, 50 * n) for n in range(6)})
    (folder / "units.csv").write_text("x,y\n" + "".join(f"{1200 + 100 * n},100\n" for n in range(6)))
    rows = (f"{frame},{n},{frame * 0.4},{4 * n}\n" for frame in range(500) for n in range(3))
    (folder / "tracks.csv").write_text("frame,id,x_m,y_m\n" + "".join(rows))
    (folder / "taxis").mkdir()
    for n in range(3):
        fixes = (f"{37.7 + n / 1000} {-122.4 + t % 600 / 1e5} 0 {1211000000 + t}\n" for t in range(0, 54_100, 60))
        (folder / "taxis" / f"cab{n}.txt").write_text("".join(fixes))
    grid = ["--grid", "--grid.number=4", "--output-file=district.net.xml"]
    subprocess.run([Path(sumo.SUMO_HOME, "bin/netgenerate"), *grid], cwd=folder, check=True, capture_output=True)
    shutil.copy(folder / "district.net.xml", folder / "acosta_buslanes.net.xml")
    return folder


def shrinking(words):
    """Options that make a command short. Of two that disagree, the later holds."""
    if words[0] not in ("run", "compare"):
        return []
    settings, scenario = dict(SMALL), Path(words[1] if words[1:] else "city")
    if not re.search(r"world\.(map|trace)=", " ".join(words)):  # a trace spares starting SUMO
        settings |= {"world.trace": "fcd.xml"} | (UNITS if scenario.name in ("edge", "roadside") else {})
    if scenario.name == "edge" or (scenario.is_file() and 'data = "signs"' in scenario.read_text()):
        settings["task.data"] = "signs.npz"
    return ["--jobs=1", *["--seeds=1"] * ("--seeds" in words), *(f"--set={key}={settings[key]}" for key in settings)]


class Reader:
    def __init__(self, monkeypatch, capfd):
        self.monkeypatch, self.capfd = monkeypatch, capfd

    def follow(self, page):
        for language, code in blocks(page):
            if named := re.match(r"# (\w+\.(py|toml))\n", code):
                Path(named[1]).write_text(code)
            if language:
                getattr(self, language)(code)
        return self.capfd.readouterr().out

    def python(self, code):
        exec(code, {"__name__": "__main__"})

    def py(self, code):
        compile(code, "a block", "exec")

    def csv(self, code):
        Path("fleet.csv").write_text(code)

    def toml(self, code):
        if "project" not in tomllib.loads(code):
            Path("block.toml").write_text(code)
            self.check(["run", "block.toml"])

    def sh(self, code):
        script = re.match(r"python - <<'END'\n(.*?)^END\n", code, re.DOTALL | re.MULTILINE)
        if script:
            self.python(script[1])
        for line in code[script.end() if script else 0 :].replace("\\\n", " ").splitlines():
            match shlex.split(line, comments=True):
                case ["fleetlearn", *words]:
                    self.command(words)
                case ["make", target]:
                    assert f"\n{target}:" in text("Makefile")
                case ["cp", source, folder]:
                    shutil.copy(source, folder)
                case ["scp", "-rp", folder, _]:
                    shutil.copytree(folder, Path(folder).name)
                case ["python", "-m", module, *_]:
                    assert (ROOT / f"{module.replace('.', '/')}.py").exists()
                case ["python", file, *_]:
                    assert (ROOT / file).exists()
                case [program, *_]:
                    assert program in ("source", "pip", "curl"), f"Say here how to test: {line}"

    def command(self, words):
        if NEEDS_MORE.search(" ".join(words)):
            self.check(words)
        elif words[0] == "node":
            self.stand_in_for_a_node(Path(words[1]))
        else:
            assert self.status([*words, *shrinking(words)]) == 0, words

    def check(self, words):
        """A command checks all that it is given before it looks at its folder, so a wrong one makes a dry run."""
        name, *arguments = with_ray_address(words)
        typer.main.get_command(app).commands[name].make_context(name, arguments)
        here = words[: words.index("--ray")] if "--ray" in words else words
        if name == "drive":
            assert fleetlearn.load(words[1])
        assert self.status([name, "examples", *here[2:]] if name == "drive" else [*here, "--out", "examples"]) == 2
        out, error = self.capfd.readouterr()
        assert re.search("examples (already holds other files|holds no finished run)", error), error
        print(out, end="")

    def stand_in_for_a_node(self, config):
        """A node needs its machine's interface; `tests/live` runs real ones. This publishes its starting weights."""
        assert tomllib.loads(config.read_text())["network"]["interface"]
        (config.parent / "state").mkdir(exist_ok=True)
        shutil.copy(config.parent / "start.safetensors", config.parent / "state/model.safetensors")

    def status(self, words):
        self.monkeypatch.setattr(sys, "argv", ["fleetlearn", *words])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code


@pytest.fixture
def reader(inputs, monkeypatch, capfd):
    shutil.copytree(inputs, ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())
    yield Reader(monkeypatch, capfd)
    sys.modules.pop("net", None)


def test_the_tutorial_adds_a_method_to_its_sweep_and_exports_it(reader):
    printed = reader.follow("docs/tutorial.md")
    assert len(fleetlearn.load("runs/ranges")) == 6
    assert "Cautious {'radio.range_m': 500} 0" in printed
    assert {path.suffix for path in Path("runs/ranges").glob("[ft]*/*")} == {".pdf", ".svg", ".tex", ".csv"}


def test_the_allocation_example_chooses_the_two_cheapest(reader):
    assert "['bus', 'car']" in reader.follow("docs/allocate-a-fleet.md")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and Path(page).stem not in ("tutorial", "allocate-a-fleet")]
)
def test_a_pages_blocks_run(page, reader):
    reader.follow(page)


def test_the_commands_of_the_demo_and_of_the_examples_are_sound(reader):
    for path in (ROOT / "Makefile", *ROOT.glob("examples/*.py"), *ROOT.glob("examples/*.toml")):
        (command,) = re.findall(r"fleetlearn ((?:run|compare) .*)", path.read_text())
        reader.check(shlex.split(command))
