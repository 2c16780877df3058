"""Nodes in network namespaces that a bridge joins. FLEETLEARN_KILLS=40 makes the long form of it."""

import os
import random
import signal
import subprocess
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from safetensors.torch import load

from tests.devices import until

NODES, KILLS = 3, int(os.environ.get("FLEETLEARN_KILLS", 2))
_WIDE = """
from torch import nn

def build(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 8000), nn.ReLU(), nn.Linear(8000, classes))
"""


def run(*command):
    return subprocess.run(" ".join(command).split(), check=True, capture_output=True, text=True).stdout


@pytest.fixture
def namespaces():
    """Each node's has an eth0, which loses 3% of what comes in. The last holds the bridge."""
    *own, hub = names = [f"fleetlearn-{os.getpid()}-{n}" for n in range(NODES + 1)]
    with ExitStack() as stack:
        try:
            for name in names:
                run("ip netns add", name)
                stack.callback(run, "ip netns del", name)
            run(f"ip -n {hub} link add name br0 up type bridge")
            for n, name in enumerate(own):
                run(f"ip -n {hub} link add name port{n} master br0 up type veth peer name eth0 netns {name}")
                run(f"ip -n {name} address add 10.9.0.{n + 1}/24 dev eth0")
                run(f"ip -n {name} link set eth0 up")
                run(f"ip netns exec {name} tc qdisc add dev eth0 root tbf rate 20mbit burst 1600 latency 200ms")
                run(f"ip netns exec {name} nft add table ip loss")
                run(f"ip netns exec {name} nft add chain ip loss in {{ type filter hook input priority 0 ; }}")
                run(f"ip netns exec {name} nft add rule ip loss in numgen random mod 100 < 3 counter drop")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"lossy network namespaces cannot be made here: {getattr(error, 'stderr', error)}")
        yield names


def test_nodes_find_each_other_and_learn_through_loss_a_partition_a_stall_and_kills(namespaces, fleet):
    *own, hub = namespaces
    Path("wide.py").write_text(_WIDE)
    settings = {"task.model": "wide.py:build", "training.learning_rate": 0.001, "training.steps_per_second": 5}
    settings |= {"network": {"interface": "eth0", "metrics": "none", "patience_s": 2}, "network.listen": None}
    settings |= {"publish": {"every_s": 0.2, "tolerance": 1000}}
    devices = [fleet.add(f"car{n}", settings).give(seed=n).start(own[n]) for n in range(NODES)]
    torn, reads, done = [], [], threading.Event()

    def read_as_the_application_would():
        while not done.wait(0.02):
            for path in (device.state / f"{name}.safetensors" for device in devices for name in ("model", "previous")):
                try:
                    reads.append(all(tensor.isfinite().all() for tensor in load(path.read_bytes()).values()))
                except FileNotFoundError:
                    continue
                except Exception as error:
                    torn.append(error)

    def exchange(some, what):
        before = [(device, device.latest("models_delivered")) for device in some]
        until(lambda: all(device.latest("models_delivered") > count for device, count in before), what)

    def peers_of(n):
        """How many of the others say that they are connected to it."""
        return sum(
            d.output.rfind(f"Connected to car{n}") > d.output.rfind(f"Disconnected from car{n}") for d in devices
        )

    def unsent_bytes(n):
        return sum(int(line.split()[1]) for line in run(f"ss -N {own[n]} -Htn state established").splitlines())

    reader = threading.Thread(target=read_as_the_application_would)
    until(lambda: all(device.latest("steps") for device in devices), "a start")
    reader.start()
    try:
        exchange(devices, "finding each other")

        until(lambda: peers_of(0) == 2, "a full mesh")
        run(f"ip -n {hub} link set port0 nomaster")
        until(lambda: peers_of(0) == 0, "noticing the partition")
        exchange(devices[1:], "learning while parted")
        run(f"ip -n {hub} link set port0 master br0")
        exchange(devices[:1], "healing")

        until(lambda: peers_of(1) == 2 and unsent_bytes(1) > 50_000, "a transfer to stall")
        os.kill(devices[1].process.pid, signal.SIGSTOP)
        until(lambda: peers_of(1) == 0, "giving up on it")
        exchange(devices[::2], "learning beside a stalled peer")
        os.kill(devices[1].process.pid, signal.SIGCONT)

        chance = random.Random(0)
        for _ in range(KILLS):
            time.sleep(chance.uniform(0, 1.5))
            devices[n := chance.randrange(NODES)].kill()
            done.set()
            reader.join()  # a fork must not catch it inside PyTorch
            devices[n].start(own[n])
            done.clear()
            (reader := threading.Thread(target=read_as_the_application_would)).start()
        exchange(devices, "learning after the kills")
        until(lambda: all(device.latest("accuracy") > 0.6 for device in devices), "good models")
    finally:
        done.set()
        reader.join()
    assert [device.stop() for device in devices] == [0] * NODES
    assert torn == [] and all(reads) and len(reads) > 100
    assert "counter packets 0 " not in run(f"ip netns exec {own[0]} nft list ruleset")
    assert not any(device.latest("method_errors") for device in devices)
    print(f"{len(reads)} reads of models, none torn; accuracies", [device.latest("accuracy") for device in devices])
