"""A 52 MB model between two real nodes on loopback, beside a bare TLS stream, and their memory over many exchanges.

python benchmarks/live_transfer.py [EXCHANGES]
"""

import asyncio
import json
import multiprocessing
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from torch import nn

import fleetlearn
from fleetlearn.live.credentials import Credentials

FEATURES, HIDDEN, REPEATS = 997, 13_000, 30
MODEL_BYTES = 4 * (HIDDEN * (FEATURES + 1 + 2) + 2)


def build(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, classes))


class Shuttle(fleetlearn.Method):
    """The two nodes take turns to send their model, and each merges what it gets."""

    exchanges: int = 1000

    async def run(self, node):
        while not node.neighbours():
            await asyncio.sleep(0.1)
        for turn in range(self.exchanges):
            if turn % 2 == node.number:
                weights, start = await node.weights(), time.perf_counter()
                await node.send(1 - node.number, weights)  # which returns once the peer has it all
                taken_s = time.perf_counter() - start
                resident_mb = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
                node.log(taken_s=taken_s, resident_mb=resident_mb)
            else:
                await node.merge((await node.receive()).message, 0.5)
        await asyncio.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)


def bare_s(sender: Path, receiver: Path) -> list[float]:
    """Blocking sockets with the same certificates and cipher, and buffers that are used again."""
    listener = socket.create_server(("127.0.0.1", 0))

    def receive():
        tls = Credentials(receiver).server.wrap_socket(listener.accept()[0], server_side=True)
        buffer = memoryview(bytearray(MODEL_BYTES))
        for _ in range(REPEATS):
            filled = 0
            while filled < MODEL_BYTES:
                filled += tls.recv_into(buffer[filled:])
            tls.sendall(b"!")

    (process := multiprocessing.get_context("fork").Process(target=receive)).start()
    connection, payload, times_s = socket.create_connection(listener.getsockname()), os.urandom(MODEL_BYTES), []
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with Credentials(sender).client.wrap_socket(connection) as tls:
        for _ in range(REPEATS):
            start = time.perf_counter()
            tls.sendall(payload)
            tls.recv(1)
            times_s.append(time.perf_counter() - start)
    process.join()
    return times_s


def main() -> None:
    exchanges = int(sys.argv[1]) if sys.argv[1:] else 1000
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as spare:
        fleet, data, address = (
            Path(scratch, "fleet"),
            Path(scratch, "example.npz"),
            "{}:{}".format(*spare.getsockname()),
        )
        spare.close()
        np.savez(data, x=np.random.default_rng(0).normal(size=(10, FEATURES)), y=np.arange(10) % 2)
        shared = {
            "method": f"{__file__}:Shuttle",
            "methods.Shuttle.exchanges": exchanges,
            "task.model": f"{__file__}:build",
        }
        shared |= {"training.optimizer": "sgd", "publish.every_s": 3600, "network.metrics": "none"}
        folders = fleetlearn.enrol(fleet, ["a"], data=data, set=shared | {"network.listen": address})
        folders += fleetlearn.enrol(fleet, ["b"], set={"network.listen": "none", "network.peers": [address]})
        bare = bare_s(*folders)
        for node in [subprocess.Popen([sys.executable, "-m", "fleetlearn", "node", folder]) for folder in folders]:
            node.wait()
        bare += bare_s(*folders)
        logs = [list(map(json.loads, (folder / "state/log.jsonl").read_text().splitlines())) for folder in folders]
    ours = [entry["taken_s"] for log in logs for entry in log]
    rates = [MODEL_BYTES / 1e6 / statistics.median(times_s) for times_s in (bare, ours)]
    print(f"{MODEL_BYTES / 1e6:.0f} MB: bare {rates[0]:.0f} MB/s, nodes {rates[1]:.0f} MB/s, {rates[1] / rates[0]:.0%}")
    for log in logs:
        tenths = [statistics.median(part) for part in np.array_split([entry["resident_mb"] for entry in log], 10)]
        print(f"Resident MB in each tenth of {len(ours)} exchanges:", *(f"{tenth:.0f}" for tenth in tenths))


if __name__ == "__main__":
    main()
