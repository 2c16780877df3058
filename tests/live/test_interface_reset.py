"""Nodes in two network namespaces, whose interfaces are deleted and recreated as in a USB Wi-Fi reset."""

import os
import subprocess
from contextlib import ExitStack

import pytest

from tests.devices import until
from tests.live.test_rough_network import run


def create_link(namespaces):
    run(f"ip -n {namespaces[0]} link add name wlan0 type veth peer name wlan0 netns {namespaces[1]}")
    for index, name in enumerate(namespaces):
        run(f"ip -n {name} address add 10.9.0.{index + 1}/24 dev wlan0")
        run(f"ip -n {name} link set wlan0 up")


@pytest.fixture
def namespaces():
    names = [f"fleetlearn-reset-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                run("ip netns add", name)
                stack.callback(run, "ip netns del", name)
            create_link(names)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot create network namespaces: {getattr(error, 'stderr', error)}")
        yield names


def test_nodes_reconnect_after_interface_is_recreated(namespaces, fleet):
    settings = {"network": {"interface": "wlan0", "metrics": "none", "patience_s": 2}, "network.listen": None}
    first, _ = [fleet.add(f"car{index}", settings).start(name) for index, name in enumerate(namespaces)]
    until(lambda: "Connected to" in first.output)
    run(f"ip -n {namespaces[0]} link del wlan0")
    until(lambda: "Disconnected from" in first.output)
    create_link(namespaces)
    until(lambda: first.output.count("Connected to") == 2)
    assert first.stop() == 0
