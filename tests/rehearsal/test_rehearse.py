"""Scenarios as real processes, against the simulator."""

import asyncio
import gc
import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import fleetlearn
from fleetlearn.experiment.folder import read_log, read_rows
from tests.fleets import save_trace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a rehearsal needs Linux")
EXAMPLES = Path(__file__).parents[2] / "examples"
LIVE = ("gossip", "lbchat", "edge", "good", "convoy")


@pytest.fixture
def six(small):
    """Two of the vehicles come and go, and the first is out of the last's range."""
    stays = {f"v{n}": (6 * (n == 4), 14 if n == 2 else 40, 110 * n) for n in range(6)}
    slow = {"radio.model_mb": 1, "training.steps_per_second": 4, "task.initial_share": 0.5}
    return small | slow | {"duration": 24, "world.trace": save_trace(Path("six.xml"), stays)}


@pytest.mark.parametrize("method", [*LIVE, f"{EXAMPLES}/hierarchy.py:Hierarchy"], ids=lambda name: name[-9:])
def test_six_processes_end_where_the_simulator_does(method, six):
    if method == "good":
        Path("six.csv").write_text("x,y\n" + "".join(f"{100 * n},0\n" for n in range(6)))
        outage = [{"units": [1], "start_s": 5, "end_s": 9}]
        six |= {"world.learners": "rsus", "world.rsus": "six.csv", "methods.good.round_s": 2, "world.outages": outage}
    simulated, rehearsed = fleetlearn.run(method=method, set=six), fleetlearn.rehearse(method=method, set=six)
    assert (rehearsed.nodes, rehearsed.runtime) == (6, "rehearsed")
    assert rehearsed.accuracy == pytest.approx(simulated.accuracy, abs=0.03)
    assert rehearsed.samples_trained == pytest.approx(simulated.samples_trained, rel=0.1)
    assert rehearsed.bytes_sent == pytest.approx(simulated.bytes_sent, rel=0.35)
    assert rehearsed.bytes_by_link.keys() == simulated.bytes_by_link.keys()
    assert rehearsed.models_received + rehearsed.samples_shared > 0
    assert (rehearsed.energy_j is None) == (simulated.energy_j is None)


class Probe(fleetlearn.Method):
    async def run(self, node):
        if node.number == 0:
            await asyncio.sleep(1.5)
            await node.broadcast(await node.weights(), block=16)
            try:
                await node.send(4, await node.weights(), partial=True)
            except fleetlearn.LinkError:
                node.log(failed_s=node.time_s)
        while True:
            kept = (await node.receive()).message.kept
            node.log(process=os.getpid(), kept=kept.nonzero().flatten())


def test_each_listener_loses_its_own_blocks_and_a_broken_transfer_leaves_its_start(six):
    lossy = six | {"radio.loss": [[0, 0], [500, 0.02]], "radio.bandwidth_mbps": 1, "duration": 20}
    rows = (f"v{n},{t},{t},{110 * n + 20 * max(0, t - 10) * (n == 4)}" for n in range(6) for t in range(21))
    Path("parting.csv").write_text("\n".join(["id,time,x_m,y_m", *rows]))
    lossy["world.trace"] = "parting.csv"
    simulated, rehearsed = fleetlearn.run(method=Probe, set=lossy), fleetlearn.rehearse(method=Probe, set=lossy)
    logs = [
        sorted(read_log(run.out), key=lambda entry: (entry["time_s"], entry["node"])) for run in (simulated, rehearsed)
    ]
    processes = [{entry.pop("process", None) for entry in log} - {None} for log in logs]
    assert logs[0] == logs[1] and len({tuple(entry["kept"]) for entry in logs[1] if "kept" in entry}) == 5
    assert (len(processes[0]), len(processes[1] - processes[0])) == (1, 4)
    charged = [
        row for row in read_rows(rehearsed.out / "ledger.csv") if row["link"] == "broadcast" and int(row["sent_bytes"])
    ]
    assert len(charged) == 1 and rehearsed.bytes_sent == simulated.bytes_sent


class Hoarder(fleetlearn.Method):
    async def chat(self, node, link):
        gc.disable()  # so that a model kept by a cycle shows
        for count in range(1001):
            await node.merge(await link.swap(await node.weights()), 0.5)
            if count in (100, 1000):
                tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
                gc.collect()
                node.log(count=count, tensors=tensors, objects=len(gc.get_objects()))
        await asyncio.sleep(100)


def test_a_thousand_exchanges_leave_nothing_behind(small):
    result = fleetlearn.rehearse(method=Hoarder, set=small | {"world.vehicles": 2, "duration": 5, "radio.loss": "none"})
    early, late = (entry for entry in read_log(result.out) if entry["node"] == 0)
    assert late["tensors"] < early["tensors"] + 20 and late["objects"] < early["objects"] + 500


class Faulty(fleetlearn.Method):
    kill: bool = False

    async def run(self, node):
        await asyncio.sleep(3)
        if node.number == 1:
            os.kill(os.getpid(), signal.SIGKILL) if self.kill else json.loads("nonsense")


def test_a_node_that_fails_or_dies_ends_the_rehearsal_and_leaves_no_folder(small):
    with pytest.raises(RuntimeError, match=r"(?s)Node 1 failed.*JSONDecodeError"):
        fleetlearn.rehearse(method=Faulty, set=small, out="out")
    with pytest.raises(OSError, match="node 1 has ended"):
        fleetlearn.rehearse(method=Faulty(kill=True), set=small, out="out")
    assert not Path("out").exists()


def test_ceilings_and_a_simulated_runs_folder_are_refused(small):
    for method in ("fedavg", "centralised"):
        with pytest.raises(fleetlearn.InputError, match="only a simulation has"):
            fleetlearn.rehearse(method=method, set=small)
    fleetlearn.run(method="local", set=small, out="out")
    with pytest.raises(fleetlearn.InputError, match="already holds"):
        fleetlearn.rehearse(method="local", set=small, out="out")
