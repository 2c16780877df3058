"""A stored run is reused only while the files that it read are unchanged."""

import importlib
import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fleetlearn
from fleetlearn import InputError
from fleetlearn.experiment import method_identity, versions
from fleetlearn.experiment.entries import Entry
from fleetlearn.learning.worker_pool import Task, WorkerPool
from fleetlearn.methods import BUILT_IN, Gossip
from fleetlearn.provenance.hooks import record_accesses
from tests.fleets import blobs

STORED = Path(__file__).parents[1] / "stored" / "release-0.1.0"
METHOD = """
import functools, glob, importlib, json, os, pathlib, fleetlearn
{}
class Mine(fleetlearn.Method):
    async def run(self, node):
        node.log(rate=float({}))
"""
TASK = """
import numpy as np, torch, fleetlearn
def task(fleet):
    arrays = np.load(fleet.options["stem"] + ".npz")
    samples = torch.utils.data.TensorDataset(torch.tensor(arrays["x"]), torch.tensor(arrays["y"]))
    return fleetlearn.Task(torch.nn.Linear(6, 3), samples, samples)
"""
# For each way to read a value: the module's prelude, the expression, and the file that holds the value.
READERS = {
    "import": ("from project.rates import RATE", "RATE", "project/rates.py"),
    "transitive import": ("from project import wrapper", "wrapper.RATE", "project/rates.py"),
    "dynamic import": ("", "importlib.import_module('project.rates').RATE", "project/rates.py"),
    "read at import": ("RATE = json.load(open('rate.json'))", "RATE", "rate.json"),
    "read in run": ("", "pathlib.Path('rate.json').read_text()", "rate.json"),
    "memoised read": ("read = functools.cache(lambda: open('rate.json').read())", "read()", "rate.json"),
    "native read": ("from safetensors.torch import load_file", "load_file('rate.bin')['rate']", "rate.bin"),
}


@pytest.fixture
def settings(small, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("fleetlearn.report.page.get_plotlyjs", lambda: "")
    yield small | {"duration": 2, "training.backend": "reference"}
    for name in [name for name in sys.modules if name.partition(".")[0] == "project"]:
        del sys.modules[name]


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_rate(rate):
    write_file("project/rates.py", f"RATE = {rate}")
    write_file("rate.json", str(rate))
    save_file({"rate": torch.tensor(rate)}, "rate.bin")


def write_method(prelude, expression):
    write_file("project/wrapper.py", "from .rates import RATE")
    write_file("methods/mine.py", METHOD.format(prelude, expression))


def run_method(settings, **options):
    return fleetlearn.run(method="methods/mine.py:Mine", **{"set": settings, "out": "out", "jobs": 1} | options)


def get_rate(result):
    return json.loads((result.out / "log.jsonl").read_text().splitlines()[0])["rate"]


@pytest.mark.parametrize(
    ("reader", "jobs"), [*((reader, 1) for reader in READERS), ("dynamic import", 2), ("read in run", 2)]
)
def test_changed_file_is_named_and_only_affected_runs_are_rerun(reader, jobs, settings):
    def compare(**options):
        methods = "local,methods/mine.py:Mine"
        return fleetlearn.compare(methods=methods, set=settings, seeds=2, jobs=jobs, out="out", **options)

    prelude, expression, path = READERS[reader]
    write_method(prelude, expression)
    write_rate(1)
    first = compare()
    write_rate(1)
    assert compare() == first

    write_rate(2)
    with pytest.raises(
        InputError, match=rf"{path} \(modified\)\. .* 2 of 4 .*Mine-seed0, Mine-seed1\..*--rerun-changed"
    ):
        compare()
    second = compare(rerun_changed=True)
    assert second[:2] == first[:2]
    assert list(map(get_rate, second[2:])) == [2, 2]
    assert list(map(get_rate, fleetlearn.load("out/.superseded/1"))) == [1, 1]
    assert compare() == second


def test_edited_method_file_is_named_and_each_old_run_is_archived(settings):
    for rate in (1, 2, 3):
        write_method("", rate)
        if rate > 1:
            with pytest.raises(InputError, match=r"mine\.py \(modified\)"):
                run_method(settings)
        assert get_rate(run_method(settings, rerun_changed=True)) == rate
    assert [get_rate(*fleetlearn.load(f"out/.superseded/{index}")) for index in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    "expression", ["len(glob.glob('*.txt'))", "len(list(pathlib.Path().glob('*.txt')))", "os.path.exists('new.txt')"]
)
def test_created_file_is_detected_and_unrelated_file_is_not(expression, settings):
    write_method(f"RATE = {expression}", "RATE")
    first = run_method(settings)
    write_file("unrelated.md", "")
    assert run_method(settings) == first
    write_file("new.txt", "")
    with pytest.raises(InputError, match=r"\.txt \(created\)"):
        run_method(settings)
    assert (get_rate(first), get_rate(run_method(settings, rerun_changed=True))) == (0, 1)


def test_file_that_run_writes_is_not_a_dependency(settings):
    write_method("", "pathlib.Path('log.txt').write_text('1') + len(open('log.txt').read())")
    first = run_method(settings)
    write_file("log.txt", "edited")
    assert run_method(settings) == first


def test_swept_data_file_affects_only_its_own_runs(settings):
    def write_data(stem, seed):
        np.savez(stem, **dict(zip("xy", blobs(60, seed=seed), strict=True)))

    def compare(**options):
        overrides = {key: value for key, value in settings.items() if key != "task.data"} | {
            "task.name": "task.py:task"
        }
        sweep = {"task.options.stem": ["a", "b"]}
        return fleetlearn.compare(methods="local", set=overrides, sweep=sweep, seeds=2, jobs=1, out="out", **options)

    write_file("task.py", TASK)
    write_data("a", 0)
    write_data("b", 1)
    first = compare()
    write_data("a", 1)
    with pytest.raises(InputError, match=r"a\.npz \(modified\)\. This affects 2 of 4"):
        compare()
    second = compare(rerun_changed=True)
    assert second[2:] == first[2:]
    assert [result.loss for result in second[:2]] == [result.loss for result in first[2:]]


def test_outdated_run_outside_the_command_is_not_pooled(settings):
    write_method(*READERS["read in run"][:2])
    write_rate(1)
    options = {"methods": "methods/mine.py:Mine", "set": settings, "jobs": 1, "out": "out"}
    fleetlearn.compare(seeds=[0], **options)
    write_rate(2)
    with pytest.raises(InputError, match="Mine-seed0"):
        fleetlearn.compare(seeds=[1], **options)
    fleetlearn.compare(seeds=[1], rerun_changed=True, **options)
    assert [(result.seed, get_rate(result)) for result in fleetlearn.load("out")] == [(1, 2)]


def test_rerun_changed_does_not_archive_another_scenario(settings):
    fleetlearn.run(method="local", set=settings, out="out")
    with pytest.raises(InputError, match="another scenario"):
        fleetlearn.run(method="local", set=settings | {"duration": 3}, out="out", rerun_changed=True)
    assert not Path("out/.superseded").exists()


def test_copied_project_is_compared_with_its_own_files(settings, tmp_path, monkeypatch):
    Path("original").mkdir()
    monkeypatch.chdir("original")
    write_method(*READERS["read at import"][:2])
    write_rate(1)
    wall_s = run_method(settings).wall_s
    shutil.copytree(".", tmp_path / "copy")
    write_rate(3)
    monkeypatch.chdir(tmp_path / "copy")
    assert run_method(settings).wall_s == wall_s
    write_rate(2)
    with pytest.raises(InputError, match=r"copy/rate\.json \(modified\)"):
        run_method(settings)


def test_class_imported_before_the_call_records_its_imports_and_config(settings):
    write_rate(1)
    prelude = "from project.rates import RATE\ndef parse(): return json.load(open('rate.json'))\nFACTOR = parse()"
    write_file("project/preloaded.py", METHOD.format(prelude, "RATE * FACTOR"))
    cls = importlib.import_module("project.preloaded").Mine
    fleetlearn.run(method=cls, set=settings, out="out")
    write_rate(2)
    with pytest.raises(InputError, match=r"rates\.py \(modified\), .*rate\.json \(modified\)"):
        fleetlearn.run(method=cls, set=settings, out="out")


def read_in_worker(_context, path):
    return os.getpid(), Path(path).read_text()


def test_read_in_training_worker_is_recorded():
    write_file("sample.txt", "1")
    with record_accesses() as recording:
        pool = WorkerPool(None, 2)
        pool.start()
        ((pid, _),) = pool.run_tasks([Task(read_in_worker, ("sample.txt",), affinity=1)])
        pool.close()
        assert pid != os.getpid()
        assert [access[:2] for access in recording.get_accesses()] == [("read", str(Path("sample.txt").absolute()))]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("methods/gossip.py", "1 of 2 stored runs: gossip-seed0"),
        ("sim/clock.py", "2 of 2"),
        ("methods/lbchat.py", None),
    ],
)
def test_edited_fleetlearn_source_affects_the_runs_that_use_it(path, expected, settings, monkeypatch):
    options = {"methods": "local,gossip", "set": settings, "jobs": 1, "out": "out"}
    first = fleetlearn.compare(**options)
    monkeypatch.setitem(versions.SOURCE_DIGESTS, path, "edited")
    if expected:
        with pytest.raises(InputError, match=f"source file {path}. This affects {expected}"):
            fleetlearn.compare(**options)
    else:
        assert fleetlearn.compare(**options) == first


def test_resume_rejects_checkpoint_whose_config_changed(settings):
    write_method(*READERS["read at import"][:2])
    write_rate(1)
    settings |= {"duration": 20, "method": "methods/mine.py:Mine"}

    def interrupt(work, fraction):
        if work == "Mine" and fraction >= 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_method(settings, checkpoint_s=0, progress=interrupt)
    write_rate(2)
    with pytest.raises(InputError, match=r"--resume: .*rate\.json \(modified\)"):
        run_method(settings, resume=True)
    write_rate(1)
    assert run_method(settings, resume=True).resumed_s


def test_mixed_library_versions_are_reported_and_can_be_rerun(settings, caplog):
    write_method("import jinja2", 1)
    options = {"methods": "methods/mine.py:Mine", "set": settings, "jobs": 1, "out": "out"}
    fleetlearn.compare(**options)
    path = Path("out/Mine-seed0/versions.json")
    installed = json.loads(path.read_text())
    assert "jinja2" in installed
    path.write_text(json.dumps(installed | {"torch": "1.13.77"}))

    mixed = fleetlearn.compare(seeds=2, **options)
    expected = f"different versions of torch: 1.13.77 (Mine-seed0); {installed['torch']} (Mine-seed1)"
    assert expected in caplog.text
    assert expected in Path("out/report.html").read_text()
    rerun = fleetlearn.compare(seeds=2, rerun_changed=True, **options)
    assert rerun[1] == mixed[1]
    assert "1.13.77" not in Path("out/report.html").read_text()


def test_released_comparison_resumes_and_its_unrecorded_run_can_be_rerun(caplog):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    options = {"set": {"task.model": "models.py:Contiguous"}, "seeds": 2, "jobs": 1, "out": "comparison"}
    (stored,) = fleetlearn.load("comparison")
    kept, resumed = fleetlearn.compare("scenario.toml", "cached-dfl", resume=True, **options)
    assert (kept, resumed.resumed_s) == (stored, [12])
    assert "recorded no dependencies" in caplog.text
    assert "not recorded (cached-dfl-seed0)" in Path("comparison/report.html").read_text()
    assert fleetlearn.compare("scenario.toml", "cached-dfl", rerun_changed=True, **options)[0] != stored
    assert fleetlearn.load("comparison/.superseded/1")[0].wall_s == stored.wall_s


def test_released_directory_keeps_a_default_that_has_since_changed(monkeypatch):
    def compare(**options):
        overrides = {"task.model": "models.py:Contiguous"}
        return fleetlearn.compare(
            "scenario.toml", "cached-dfl", set=overrides, seeds=2, jobs=1, out="comparison", **options
        )

    def get_max_ages(results):
        scenarios = [tomllib.loads((result.out / "scenario.toml").read_text()) for result in results]
        return [scenario["methods"]["cached-dfl"]["most_rounds"] for scenario in scenarios]

    class Edited(BUILT_IN["cached-dfl"]):
        most_rounds: float = 7

    monkeypatch.setitem(method_identity._RELEASED, Edited, method_identity._RELEASED[BUILT_IN["cached-dfl"]])
    monkeypatch.setitem(BUILT_IN, "cached-dfl", Edited)
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    resumed = compare(resume=True)
    assert (resumed[1].resumed_s, get_max_ages(resumed)) == ([12], [2, 2])
    assert compare() == resumed
    assert get_max_ages(compare(rerun_changed=True)) == [7, 7]


def test_setting_added_since_the_release_is_hashed_only_if_changed(monkeypatch):
    monkeypatch.setitem(method_identity._RELEASED[Gossip], "settings", {})
    keys = [method_identity.list_unhashed_settings(Entry("gossip", method)) for method in (Gossip(), Gossip(share=0.1))]
    assert ["methods.gossip.share" in unhashed for unhashed in keys] == [True, False]
