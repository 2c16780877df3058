"""Real nodes for tests: each a process of its own, on a loopback address that nothing else uses."""

import ctypes
import itertools
import json
import logging
import multiprocessing
import os
import time
import urllib.error
import urllib.request
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import fleetlearn
from fleetlearn.errors import InputError
from tests.fleets import blobs, save_blobs

QUICK = {
    "training.steps_per_second": 20,
    "training.batch_size": 8,
    "training.learning_rate": 0.01,
    "publish.every_s": 0.3,
}
_HOSTS = (f"127.{1 + os.getpid() % 250}.{1 + n // 250}.{1 + n % 250}" for n in itertools.count())
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_NEW_NETWORK = 0x40000000


def until(condition, what="the condition", within_s=120):
    """The limit is only there to end a test that has failed."""
    deadline = time.monotonic() + within_s
    while time.monotonic() < deadline:
        with suppress(OSError):
            if found := condition():
                return found
        time.sleep(0.05)
    raise AssertionError(f"{what} never came about")


class Device:
    def __init__(self, folder, host):
        self.folder, self.host, self.state, self.process = folder, host, folder / "state", None
        self.address = f"{host}:7420"

    def give(self, classes=(0, 1, 2), count=240, seed=0, name="own.npz"):
        x, y = blobs(count, seed=seed)
        np.savez(self.folder / "data" / name, x=x[np.isin(y, classes)], y=y[np.isin(y, classes)])
        return self

    def start(self, namespace=None):
        # Forked, to spare each the import of PyTorch.
        self.process = multiprocessing.get_context("fork").Process(target=self._run, args=(namespace,), daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.process.start()
        return self

    def _run(self, namespace):
        if namespace:
            assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), _NEW_NETWORK) == 0
        logging.basicConfig(filename=self.folder / "output", level=logging.INFO, force=True)
        try:
            fleetlearn.run_node(self.folder)
        except BaseException as error:
            logging.exception("It ended.")
            os._exit(2 if isinstance(error, InputError) else 1)

    def stop(self):
        self.process.terminate()
        self.process.join(60)
        return self.process.exitcode

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.join()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def get(self, path):
        with _DIRECT.open(f"http://{self.host}:9420{path}", timeout=30) as response:
            return response.read().decode()

    def get_health(self):
        try:
            return 200, self.get("/health")
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def metric(self, name, reason=None):
        families = text_string_to_metric_families(self.get("/metrics"))
        (value,) = (
            sample.value
            for family in families
            for sample in family.samples
            if family.name == f"fleetlearn_{name}" and sample.labels.get("reason") == reason
        )
        return value

    def latest(self, name):
        """From its curve on disk."""
        lines = (self.state / "curve.jsonl").read_text().split("\n")[:-1]
        return json.loads(lines[-1]).get(name, 0) if lines else 0


class Fleet:
    def __init__(self, folder):
        self.folder, self.devices = Path(folder).absolute(), []

    def add(self, name, settings=(), role="vehicle", days=30):
        host, is_new = next(_HOSTS), not self.folder.exists()
        own = QUICK | {"network.listen": f"{host}:7420", "network.metrics": f"{host}:9420"} | dict(settings)
        own = {key: value for key, value in own.items() if value is not None}
        if is_new:
            example = save_blobs(self.folder.with_suffix(".npz"))
            shared = {key: value for key, value in own.items() if key.startswith("task.")}
            fleetlearn.enrol(self.folder, ["founder"], data=example, set=shared)
        (folder,) = fleetlearn.enrol(self.folder, [name], role=role, days=days, set=own)
        self.devices.append(Device(folder, host))
        return self.devices[-1]

    def close(self):
        for device in self.devices:
            device.kill()
