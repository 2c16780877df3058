"""Runs on a Ray cluster. Workers get the user's files from the driver, and send each run's folder back."""

import dataclasses
import gc
import hashlib
import io
import json
import logging
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fleetlearn import plugins
from fleetlearn.errors import InputError
from fleetlearn.experiment import memory, shipping
from fleetlearn.experiment.dependencies import Dependencies, remove_missing_files
from fleetlearn.experiment.drafts import drafting
from fleetlearn.experiment.entries import entries
from fleetlearn.experiment.failures import Failure
from fleetlearn.experiment.folder import RESULT, SCENARIO
from fleetlearn.experiment.paths import references
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.run import Checkpoints, execute, prepare
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.experiment.setup import make_setup
from fleetlearn.files import replacing
from fleetlearn.learning.workers import Workers
from fleetlearn.progress import Progress, silent

try:
    import ray
except ImportError as error:
    raise InputError('--ray needs Ray. In a clone of fleetlearn, run: pip install ".[ray]"') from error

_RETRIES = 8


def run_on_cluster(
    runs: Sequence[Planned],
    address: str | None,
    jobs: int,
    progress: Progress,
    ended: Callable[[Planned, Failure | None], None],
) -> None:
    """The driver prepares the first run itself, to refuse bad input at once and to size the runs' memory."""
    first = runs[0]
    setup = make_setup(first.scenario, first.entry, first.seed, *prepare(first.scenario, first.seed, progress))
    bytes_each = memory.needed_bytes(setup) / len(setup.nodes)
    with _joined(address, jobs):
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        packs: dict[str, tuple[str, Any] | None] = {}
        waiting = {}
        for run in runs:
            wanted_bytes = bytes_each * (run.scenario.world.vehicles or len(setup.nodes))
            needs = resources(run.scenario.training.device, wanted_bytes, machines)
            waiting[_work.options(max_retries=_RETRIES, **needs).remote(_job(run, packs))] = run
        while waiting:
            progress("runs on the cluster", 1 - len(waiting) / len(runs))
            (done,), _ = ray.wait(list(waiting))
            run = waiting.pop(done)
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = Failure.of(error)
            if isinstance(outcome, bytes):
                _store(outcome, run.folder)
            ended(run, outcome if isinstance(outcome, Failure) else None)
        progress("runs on the cluster", 1)


def resources(device: str, wanted_bytes: float, machines: list[dict[str, float]]) -> dict[str, int]:
    """What a run asks for. Ray waits for ever on a task unless one machine has all of it."""
    working = [machine for machine in machines if machine.get("CPU")] or machines  # a head often has no cores
    with_gpus = [machine for machine in working if machine.get("GPU") and device != "cpu"]
    if device == "cuda" and not with_gpus:
        raise InputError('training.device is "cuda", but the cluster has no GPU. Use "cpu".')
    most_bytes = max(machine.get("memory", 0) for machine in with_gpus or working)
    return {"num_cpus": 1, "num_gpus": int(bool(with_gpus)), "memory": int(min(wanted_bytes, most_bytes))}


@contextmanager
def _joined(address: str | None, jobs: int) -> Iterator[None]:
    if ray.is_initialized():  # by the user, whose it stays
        yield
        return
    local: dict[str, Any] = {"num_cpus": jobs, "include_dashboard": False}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, **({} if address else local))
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"--ray: cannot join {address or 'a local cluster'}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _job(run: Planned, packs: dict[str, tuple[str, Any] | None]) -> dict[str, Any]:
    named = dict(references(run.scenario)) | {"method": run.entry.given}
    named |= {f"groups.{group}.method": entry.given for group, entry in run.entry.of_groups.items()}
    texts = {key: value for key, value in named.items() if isinstance(value, str)}
    for key, text in texts.items():
        if text not in packs:
            content = shipping.pack(key, text)
            packs[text] = (hashlib.sha256(content).hexdigest(), ray.put(content)) if content else None
    held = {text: plugins.held[text] for text in texts.values() if text in plugins.held}
    for value in (*held.values(), run.entry.given):
        module = sys.modules.get(getattr(value, "__module__", ""))
        file = getattr(module, "__file__", None) or "site-packages"
        if module and "site-packages" not in file and not module.__name__.startswith("fleetlearn."):
            ray.cloudpickle.register_pickle_by_value(module)  # the user's own, which workers cannot import
    return {
        "version": version("fleetlearn"),
        "run": dataclasses.replace(run, entry=None),  # type: ignore[arg-type]
        "method": run.entry.given,
        "tables": list(run.entry.settings()),
        "held": held,
        "packs": {key: pack for key, text in texts.items() if (pack := packs[text])},
    }


@ray.remote
def _work(job: dict[str, Any]) -> bytes | Failure:
    try:
        with tempfile.TemporaryDirectory(prefix="fleetlearn-") as scratch:
            run, homes = _on_this_machine(job, Path(scratch, "run"))
            movement, task = prepare(run.scenario, run.seed, silent)
            setup = make_setup(run.scenario, run.entry, run.seed, movement, task)
            with Workers(1) as workers:
                execute(run, setup, task.class_names, Checkpoints(), workers, lambda _done: None)
            for path in (run.folder / SCENARIO, run.folder / RESULT):
                text = path.read_text(encoding="utf-8")
                for home in homes:
                    text = text.replace(home, "")
                path.write_text(text, encoding="utf-8")
            return Path(shutil.make_archive(str(run.folder), "zip", run.folder)).read_bytes()
    except (Exception, SystemExit) as error:
        return dataclasses.replace(Failure.of(error), is_disk_full=False)  # the driver's disk is another
    finally:
        gc.collect()  # Ray reuses this process, and a simulation has reference cycles


def _on_this_machine(job: dict[str, Any], folder: Path) -> tuple[Planned, list[str]]:
    if job["version"] != version("fleetlearn"):
        raise InputError(f"A worker has fleetlearn {version('fleetlearn')}. Install {job['version']} on all.")
    plugins.held.update(job["held"])
    run, homes = job["run"], []
    values = run.scenario.model_dump() | {"method": job["method"]}
    for key, (content_hash, content) in job["packs"].items():
        if not (home := shipping.home(content_hash)).exists():
            shipping.unpack(ray.get(content), home)
        *tables, name = key.split(".")
        table = values
        for part in tables:
            table = table[part]
        table[name] = f"{home}{table[name]}"
        homes.append(str(home))
    method = values.pop("method")
    scenario = Scenario(**values)
    known = {name: table for name, table in scenario.methods.items() if name in job["tables"]}
    (entry,) = entries([method], scenario.model_copy(update={"methods": known}), lambda _key: "")
    return dataclasses.replace(run, scenario=scenario, entry=entry, folder=folder), homes


def _store(content: bytes, folder: Path) -> None:
    with drafting(folder) as draft, zipfile.ZipFile(io.BytesIO(content)) as archive:
        archive.extractall(draft, [name for name in archive.namelist() if name != RESULT])
        stored = json.loads(archive.read(RESULT))
        stored["dependencies"] = vars(remove_missing_files(Dependencies(**stored["dependencies"])))
        with replacing(draft / RESULT) as result:
            result.write_text(json.dumps(stored, indent=1), encoding="utf-8")
