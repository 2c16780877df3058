"""Sweeps give the same numbers however they are run, and nothing is lost."""

import importlib.util
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fleetlearn
from fleetlearn import InputError
from fleetlearn.experiment import drafts, memory
from fleetlearn.methods import BUILT_IN, Gossip

METHOD = """
import os, fleetlearn
from beside import SHARE
class Mine(fleetlearn.Method):
    share: float = SHARE
    async def chat(self, node, link):
        node.log(process=os.getpid())
        await node.merge(await link.swap(await node.weights()), self.share)
"""
SWEEP = {"training.learning_rate": [0.003, 0.01, 0.03]}
needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(["unshare", "-nm", "true"], capture_output=True).returncode > 0,
    reason="network and mount namespaces cannot be made here",
)
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray has no build for this Python")


def numbers(results):
    rows = [each if isinstance(each, dict) else each.model_dump(mode="json") for each in results]
    return [{key: value for key, value in row.items() if key not in ("wall_s", "out")} for row in rows]


@pytest.fixture(scope="module")
def study(small, tmp_path_factory):
    """The command of 3 methods x 3 values x 3 seeds, and what it gives in one process."""
    code = tmp_path_factory.mktemp("code")
    (code / "mine.py").write_text(METHOD)
    (code / "beside.py").write_text("SHARE = 0.25")
    methods, settings = f"local,lbchat,{code}/mine.py:Mine", small | {"methods.Mine.share": 0.4, "duration": 12}
    results = fleetlearn.compare(methods=methods, set=settings, sweep=SWEEP, seeds=3, jobs=1, out=code / "one")
    command = [sys.executable, "-m", "fleetlearn", "compare", "--methods", methods, "--seeds", "3", "--json"]
    command += ["--sweep", "training.learning_rate=0.003,0.01,0.03", *(f"--set={k}={v}" for k, v in settings.items())]
    return command, numbers(results)


def test_results_come_by_value_method_and_seed(study):
    assert [(row["sweep"], row["method"], row["seed"]) for row in study[1]] == [
        ({key: value}, method, seed)
        for key, values in SWEEP.items()
        for value in values
        for method in ("local", "lbchat", "Mine")
        for seed in range(3)
    ]
    assert len({row["loss"] for row in study[1]}) == 27


def test_two_commands_at_once_on_several_processes_give_the_same_numbers(study):
    command, wanted = study
    both = [subprocess.Popen([*command, "--jobs=2", "--out=out"], stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(each.communicate()[0]) for each in both)
    assert numbers(first) == wanted
    assert first == second
    logs = [json.loads(path.read_text().splitlines()[0]) for path in Path("out").glob("Mine*/log.jsonl")]
    assert len({entry["process"] for entry in logs}) == 9


def test_a_sweep_that_is_killed_again_and_again_ends_with_the_same_numbers(study):
    command, wanted = [*study[0], "--jobs=2", "--out=out", "--checkpoint-s=0.02"], study[1]
    chance = random.Random(0)
    for finished, how in ((2, signal.SIGKILL), (9, signal.SIGINT), (16, signal.SIGKILL)):
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None and len(list(Path("out").glob("*/result.json"))) < finished:
            time.sleep(0.01)
        time.sleep(0.1 * chance.random())
        process.send_signal(how)
        process.wait()
        assert all(row in wanted for row in numbers(fleetlearn.load("out")))
    assert numbers(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)) == wanted


CLUSTER = """
import os, pathlib, subprocess, sys, time
import ray
from ray.cluster_utils import Cluster

hidden, *command = sys.argv[1:]
cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False, "node_ip_address": "127.0.0.1"})
second = cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1")
# The driver gets a view of its own, and then the user's files are hidden from the workers.
driver = subprocess.Popen(["unshare", "-m", *command, "--ray", cluster.address, "--out=out"])
while os.readlink(f"/proc/{driver.pid}/ns/mnt") == os.readlink("/proc/self/ns/mnt") or not pathlib.Path("out").exists():
    time.sleep(0.05)
    assert driver.poll() is None
for folder in hidden.split(":"):
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
while driver.poll() is None and len(list(pathlib.Path("out").glob("*/result.json"))) < 12:
    time.sleep(0.02)
cluster.remove_node(second, allow_graceful=False)
status = driver.wait()
cluster.shutdown()
sys.exit(status)
"""


@needs_namespaces
@needs_ray
def test_a_cluster_with_no_shared_disk_that_loses_a_node_gives_the_same_numbers(study, small):
    command, wanted = study
    Path("cluster.py").write_text(CLUSTER)
    hidden = f"{Path(small['task.data']).parent}:{Path(command[5].split(',')[-1]).parent}"
    inside = ["unshare", "-nm", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "cluster.py"]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_worker_niceness": "0"}
    done = subprocess.run([*inside, hidden, *command], capture_output=True, text=True, env=environment, timeout=400)
    assert done.returncode == 0, done.stderr
    assert numbers(json.loads(done.stdout)) == wanted
    assert f'data = "{small["task.data"]}"' in next(Path("out").glob("Mine*/scenario.toml")).read_text()


AFTER_IMPORTING_RAY = "import ray; from fleetlearn.cli.app import main; main()"


@needs_namespaces
@needs_ray
def test_a_local_cluster_listens_only_on_loopback_and_needs_a_token(small):
    Path("look.py").write_text(
        "import fleetlearn, subprocess\nclass Look(fleetlearn.Method):\n    async def run(self, node):\n"
        "        node.log(sockets=subprocess.check_output(['ss', '-Hltn'], text=True).splitlines(),\n"
        "            has_token=is_token_auth_enabled())\n"
        "from ray._private.authentication.authentication_utils import is_token_auth_enabled"
    )
    network = "ip link set lo up; ip link add a type veth peer b; ip addr add 10.9.0.1/24 dev a; ip link set a up; "
    network += 'ip link set b up; ip route add default dev a; exec "$@"'
    command = [sys.executable, "-c", AFTER_IMPORTING_RAY, "compare", "--ray", "--methods=look.py:Look", "--out=out"]
    command += ["--jobs=1", *(f"--set={key}={value}" for key, value in small.items())]
    subprocess.run(["unshare", "-n", "sh", "-c", network, "sh", *command], check=True, timeout=400)
    seen = json.loads(Path("out/Look-seed0/log.jsonl").read_text().splitlines()[0])
    sockets = seen["sockets"]
    assert seen["has_token"]
    assert sockets and [line for line in sockets if "127.0.0.1" not in line.split()[3]] == []


class Crashes(Gossip):
    how: str = "raise"

    async def run(self, node):
        if self.how == "raise":
            raise ValueError("a bug")
        if self.how == "die":
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("how", "jobs", "message"), [("raise", 1, "a bug"), ("raise", 2, "a bug"), ("die", 2, "signal 9")]
)
def test_a_run_that_fails_is_recorded_stops_no_other_and_is_tried_again(how, jobs, message, small):
    failed, local = fleetlearn.compare(methods=[Crashes(how=how), "local"], set=small, jobs=jobs, out="out")
    assert message in failed.error and local.error is None
    assert message in Path("out/report.html").read_text() and message in (failed.out / "failed.json").read_text()
    mended, same = fleetlearn.compare(methods=[Crashes(how="not"), "local"], set=small, jobs=jobs, out="out")
    assert (mended.error, same) == (None, local)
    assert message not in Path("out/report.html").read_text()


def test_a_sweep_takes_more_values_and_makes_runs_that_are_the_same_only_once(small):
    def sweep(*shares, **more):
        swept = {"methods.gossip.share": shares}
        return fleetlearn.compare(methods="local,gossip", set=small | more, sweep=swept, out="out", jobs=1)

    first, more = sweep(0.1), sweep(0.1, 0.5)
    assert more[:2] == first and more[3].loss != first[1].loss
    assert (more[2].wall_s, more[2].sweep) == (first[0].wall_s, {"methods.gossip.share": 0.5})
    with pytest.raises(InputError, match="another scenario"):
        sweep(0.9, duration=10)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [({"duration": [5, -1]}, "cannot be -1"), ({"duration": 5}, "a list"), ({"radio.rang_m": [1]}, "range_m")],
)
def test_a_faulty_sweep_is_refused_before_any_run(sweep, message, small):
    with pytest.raises(InputError, match=message):
        fleetlearn.compare(set=small, sweep=sweep, out="out")
    assert not Path("out").exists()


def test_runs_wait_for_memory_and_one_that_cannot_fit_is_refused(small, monkeypatch):
    events = []
    monkeypatch.setattr(memory, "available_bytes", lambda: 0.9e9)
    fleetlearn.compare(methods="local,gossip,sco", set=small, jobs=3, progress=lambda work, _done: events.append(work))
    names = [work for work in events if work in BUILT_IN]
    assert names == sorted(names, key=["local", "gossip", "sco"].index)
    monkeypatch.setattr(memory, "available_bytes", lambda: 0.1e9)
    with pytest.raises(InputError, match=r"need about 0\.5 GB, and 0\.1 GB is free"):
        fleetlearn.run(set=small)


def interrupted(method, settings, out, **options):
    def interrupt(work, done):
        if work == method and done >= 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
        patch.setattr("fleetlearn.experiment.run._MOST_TIME_SAVING", float("inf"))
        fleetlearn.run(method=method, set=settings, out=out, checkpoint_s=0, progress=interrupt, **options)


@pytest.mark.parametrize("method", BUILT_IN)
def test_a_run_resumes_as_after_a_reboot_and_says_so(method, small):
    settings = small | {"task.initial_share": 0.5}
    whole = fleetlearn.run(method=method, set=settings)
    interrupted(method, settings, "out")
    resumed = fleetlearn.run(method=method, set=settings, out="out", resume=True)
    assert (resumed.resumed_s, resumed.curve[:2]) == ([12], whole.curve[:2])
    assert resumed.loss == (whole.loss if method in ("local", "centralised") else pytest.approx(whole.loss, rel=0.5))
    assert resumed.samples_trained == whole.samples_trained or method == "edge"
    ledger = [line.split(",") for line in Path("out/ledger.csv").read_text().splitlines()[1:]]
    assert sum(int(row[7]) for row in ledger) == resumed.bytes_sent
    assert len(Path("out/node_metrics.csv").read_text().splitlines()) == 1 + 3 * 4
    assert "Resumed as after a reboot" in Path("out/report.html").read_text()


def test_without_resume_an_unfinished_run_starts_again_and_with_it_the_scenario_must_match(small):
    interrupted("lbchat", small, "out")
    with pytest.raises(InputError, match="--resume"):
        fleetlearn.run(set=small | {"duration": 30}, out="out", resume=True)
    assert numbers([fleetlearn.run(set=small, out="out")]) == numbers([fleetlearn.run(set=small)])


def test_a_run_that_was_killed_while_moving_into_place_is_completed(small):
    result = fleetlearn.run(method="local", set=small, out="out")
    Path("out", drafts.DRAFT).mkdir()
    for name in ("result.json", "weights"):
        Path("out", name).rename(Path("out", drafts.DRAFT, name))
    assert fleetlearn.run(method="local", set=small, out="out") == result
    assert result.weights(0)


@needs_namespaces
def test_a_full_disk_stops_the_command_and_spoils_nothing(study):
    command, wanted = study
    script = (
        'mount -t tmpfs -o size=600k none disk; "$@" 2>full.txt; echo $? >status; ls disk/out/*/result.json >kept; '
        'mount -o remount,size=50m disk; "$@"'
    )
    Path("disk").mkdir()
    inside = ["unshare", "-m", "sh", "-c", script, "sh", *command, "--out=disk/out", "--jobs=2"]
    assert numbers(json.loads(subprocess.run(inside, capture_output=True, check=True).stdout)) == wanted
    assert Path("status").read_text() == "1\n" and 0 < len(Path("kept").read_text().splitlines()) < 27
    assert "Traceback" not in Path("full.txt").read_text()


def test_runs_of_one_name_with_other_settings_or_other_closed_over_values_are_not_mixed(small):
    def made(share):
        class Closure(fleetlearn.Method):
            async def chat(self, node, link):
                await node.merge(await link.swap(await node.weights()), share)

        return Closure

    first = fleetlearn.compare(methods=["fedavg", made(0.1)], set=small, out="out", jobs=1)
    assert fleetlearn.compare(methods=["fedavg", made(0.1)], set=small, out="out") == first
    for method, settings in (("fedavg", {"methods.fedavg.round_s": 2}), (made(0.2), {})):
        with pytest.raises(InputError, match="another scenario, method"):
            fleetlearn.compare(methods=[method], set=small | settings, seeds=[1], out="out")
    assert fleetlearn.run(first[0].out / "scenario.toml").loss == first[0].loss
