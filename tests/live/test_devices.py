"""Whole nodes, as their user meets them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fleetlearn
from fleetlearn.tasks.classify.models import Standardise, mlp
from tests.devices import until
from tests.fleets import blobs


def recall_of(path, classes):
    model = nn.Sequential(Standardise(np.zeros((1, 6))), *mlp((6,), 3))
    model.load_state_dict(load_file(path))
    x, y = blobs(300, seed=9)
    return float((model(torch.from_numpy(x)).argmax(1).numpy() == y)[np.isin(y, classes)].mean())


def test_a_pair_learns_each_others_classes_restarts_from_its_state_and_is_reported(fleet):
    settings = {"method": "lbchat", "share_samples": True, "publish.tolerance": 100}
    first = fleet.add("first", settings).give(classes=(0, 1)).start()
    behind_nat = settings | {"network.listen": "none", "network.peers": [first.address]}
    second = fleet.add("second", behind_nat).give(classes=(2,), seed=1).start()
    until(lambda: first.metric("samples_shared") and second.metric("samples_shared"), "a chat")
    until(lambda: recall_of(first.state / "model.safetensors", [2]) > 0.4, "learning the second's class")
    until(lambda: recall_of(second.state / "model.safetensors", [0, 1]) > 0.4, "learning the first's classes")
    assert (first.get("/health"), first.metric("peers")) == ("ok\n", 1)
    until(lambda: (second.state / "previous.safetensors").exists(), "a second model")
    assert (first.stop(), second.stop()) == (0, 0)
    assert (
        load_file(second.state / "previous.safetensors").keys() == load_file(second.state / "model.safetensors").keys()
    )

    steps, samples = second.latest("steps"), second.latest("samples")
    assert samples > 80  # its own, and those that it received
    second.start()
    assert until(lambda: second.metric("samples")) == samples
    assert second.metric("steps") >= steps > 0
    second.give(seed=2, name="later.npz")
    (second.folder / "data/broken.npz").write_text("not yet whole")
    until(lambda: second.metric("samples") > samples + 150 and second.metric("files_refused"), "new data")
    assert second.stop() == 0

    assert "real nodes" in fleetlearn.write_report(fleet.folder).read_text()
    (result,) = fleetlearn.load(fleet.folder)
    assert (result.method, result.nodes, result.runtime) == ("lbchat", 2, "devices")
    assert result.samples_shared > 80 and result.bytes_sent > 0 and result.loss < result.curve[0]["loss"]
    shutil.copytree(second.state, fleet.folder / "copied again")
    with pytest.raises(fleetlearn.InputError, match="both node 2"):
        fleetlearn.write_report(fleet.folder)


def test_roadside_units_serve_vehicles_and_group_among_themselves(fleet):
    edge = {"method": "edge", "hardware.cycles_per_bit": 1}
    unit = fleet.add("unit", edge, role="roadside").start()
    car = fleet.add("car", edge | {"network.peers": [unit.address]}).give().start()
    good = {"method": "good", "methods.good": {"round_s": 0.5, "regroup_every": 2}}
    west = fleet.add("west", good, role="roadside").give().start()
    east = fleet.add("east", good | {"network.peers": [west.address]}, role="roadside").give(seed=1).start()

    def has_scored_both():
        entries = map(json.loads, (east.state / "log.jsonl").read_text().split("\n")[:-1])
        return any(len(entry.get("scores", ())) == 2 for entry in entries)

    until(has_scored_both, "fDBD scores")
    until(lambda: car.metric("steps") and car.metric("models_delivered"), "a round of edge")
    assert [device.metric("method_errors") for device in (unit, car, west, east)] == [0] * 4


def test_convoy_broadcasts_its_quantised_model_and_its_samples(fleet):
    convoy = {"method": "convoy", "share_samples": True, "methods.convoy": {"every_s": 0.5, "share_samples": True}}
    first = fleet.add("first", convoy).give().start()
    empty = fleet.add("empty", convoy | {"network.peers": [first.address]}).start()
    until(lambda: empty.metric("samples") and empty.metric("models_delivered"), "hearing enough to speak")
    assert [device.metric(name) for device in (first, empty) for name in ("method_errors", "updates_refused")] == [
        0
    ] * 4
    assert (first.stop(), empty.stop()) == (0, 0)


_CHATTY = """
import asyncio, fleetlearn

class Chatty(fleetlearn.Method):
    async def run(self, node):
        if node.number == 3:
            await node.send(node.cloud, node.data[:1])
        while not node.neighbours():
            await asyncio.sleep(0.1)
        while True:
            await node.broadcast(await node.weights(), block=100)
            letter = await node.receive()
            node.log(whole=bool(letter.message.kept.all()), merged=await node.merge(letter.message, 0.5))
            await node.send(node.cloud, "hello")
            await asyncio.sleep(0.2)

    async def cloud(self, node):
        node.log(heard=(await node.receive()).message, neighbours=len(node.neighbours()))
"""


def test_a_users_method_broadcasts_and_reaches_a_cloud_but_cannot_leak_samples(fleet):
    Path("chatty.py").write_text(_CHATTY)
    method = {"method": "chatty.py:Chatty"}
    cloud = fleet.add("cloud", method, role="cloud").start()
    one = fleet.add("one", method | {"network.peers": [cloud.address]}).give().start()
    fleet.add("two", method | {"network.peers": [cloud.address, one.address]}).give().start()
    leaky = fleet.add("leaky", method | {"network.peers": [cloud.address]}).give().start()
    until(lambda: '"whole": true, "merged": true' in (one.state / "log.jsonl").read_text(), "a broadcast")
    until(lambda: '"heard": "hello", "neighbours": 0' in (cloud.state / "log.jsonl").read_text(), "the cloud's mail")
    leaky.process.join(60)
    assert leaky.process.exitcode == 2 and "share_samples is false" in leaky.output


def _nmea(second):
    """Due east along the 48th parallel at 19.44 knots, which is 10 m/s."""
    minutes = second * 10 / 74_625 * 60
    bodies = (
        f"GPGGA,1200{second:02d}.00,4800.0000,N,011{minutes:07.4f},E,1,08,0.9,500.0,M,46.9,M,,",
        f"GPRMC,1200{second:02d}.00,A,4800.0000,N,011{minutes:07.4f},E,19.44,90.0,010625,,,A",
    )
    return "".join(f"${body}*{np.bitwise_xor.reduce(list(body.encode())):02X}\r\n" for body in bodies)


_LOCATED = """
import asyncio, fleetlearn

class Located(fleetlearn.Method):
    async def run(self, node):
        while True:
            node.log(plan=node.beacon().plan[:2], speed=node.speed_mps)
            await asyncio.sleep(0.2)
"""


@pytest.mark.skipif(not shutil.which("gpsfake"), reason="gpsfake, from Debian's gpsd-clients, is not installed")
def test_the_position_comes_from_gpsd(fleet, tmp_path):
    Path("drive.nmea").write_text("".join(map(_nmea, range(60))), newline="")
    Path("located.py").write_text(_LOCATED)
    port = 20_000 + os.getpid() % 10_000
    settings = {"method": "located.py:Located", "position": {"gpsd": f"127.0.0.1:{port}", "origin": [48, 11]}}
    car = fleet.add("car", settings).start()
    until(lambda: car.metric("position_known") == 0, "a start without gpsd")
    command = ["gpsfake", "-q", "-c", "0.1", "-P", str(port), "drive.nmea"]
    with subprocess.Popen(command, start_new_session=True) as gpsfake:
        try:

            def moving():
                entries = list(map(json.loads, (car.state / "log.jsonl").read_text().split("\n")[:-1]))
                return next((e for e in entries if e["speed"] > 9 and e["plan"][1][0] > e["plan"][0][0]), None)

            entry = until(moving, "a fix")
        finally:
            gpsfake.terminate()
            with suppress(subprocess.TimeoutExpired):
                gpsfake.wait(3)
            with suppress(ProcessLookupError):
                os.killpg(gpsfake.pid, signal.SIGKILL)  # with the gpsd that it started
    (x, y), ahead = entry["plan"]
    assert -20 < x < 620 and abs(y) < 2
    assert np.allclose(np.subtract(ahead, (x, y)), (50, 0), atol=0.5)


def test_the_command_refuses_a_second_node_in_one_folder(fleet):
    car = fleet.add("car").start()
    until(lambda: car.get("/health"))
    second = subprocess.run(
        [sys.executable, "-m", "fleetlearn", "node", car.folder / "node.toml"], capture_output=True, text=True
    )
    assert second.returncode == 2 and "another node is running" in second.stderr and "Traceback" not in second.stderr
