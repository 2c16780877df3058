"""Work that needs SUMO, done in a child process."""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fleetlearn.arrays import Array
from fleetlearn.cache import load_arrays
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress
from fleetlearn.supervision import supervise
from fleetlearn.world.maps import Map, complaint, sumo_environment
from fleetlearn.world.settings import WorldSettings

_PROGRESS_MARK = "fleetlearn-progress "
_BAD_INPUT_STATUS = 2
# Collecting garbage among the libraries' objects, as they load and at exit, would take a child a second.
_LAUNCH = "import gc, runpy; gc.disable(); runpy.run_module('{}', run_name='__main__')"


@dataclass(frozen=True)
class TrafficSpec:
    network: str
    options: dict[str, str]
    vehicles: int
    cars: int
    pedestrians: int
    skip_s: float
    seed: int
    purpose: str
    """Recordings for different purposes have different traffic under one seed."""

    @classmethod
    def of(cls, roads: Map, world: WorldSettings, vehicles: int, seed: int, purpose: str) -> TrafficSpec:
        cars, pedestrians = (0, 0) if roads.has_demand else (world.cars, world.pedestrians)
        skip_s = 0.0 if world.trace else float(world.start_s)
        return cls(str(roads.network), roads.options, vehicles, cars, pedestrians, skip_s, seed, purpose)

    def scaled(self, density: float) -> TrafficSpec:
        """With so many times the cars and pedestrians."""
        cars = round(density * (self.vehicles + self.cars))
        options = self.options
        if "route-files" in options:
            options = options | {"scale": str(density * float(options.get("scale", 1)))}
        return replace(self, vehicles=0, cars=cars, pedestrians=round(density * self.pedestrians), options=options)

    def cache_key(self, roads: Map) -> list[object]:
        return [roads.identity, asdict(self) | {"network": None, "options": None}]


def record(kind: str, roads: Map, spec: TrafficSpec, seconds: int, progress: Progress) -> dict[str, Array]:
    """The arrays that the recorder of this kind makes."""
    job = {"kind": kind, "spec": asdict(spec), "seconds": seconds}
    with in_child("fleetlearn.world.recorder", job, roads, partial(progress, f"recording {spec.purpose}")) as folder:
        return load_arrays(folder / "recording.npz")


@contextmanager
def in_child(module: str, job: object, roads: Map, progress: Callable[[float], None]) -> Iterator[Path]:
    """Run a module that calls `serve`, and give the folder in which it has left its results."""
    progress(0)
    with supervise() as supervisor:
        (supervisor.directory / "job.json").write_text(json.dumps(job))
        output = []
        with supervisor.start_child(
            [sys.executable, "-P", "-c", _LAUNCH.format(module), supervisor.directory],
            env=sumo_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as child:
            for line in child.stdout or ():
                if line.startswith(_PROGRESS_MARK):
                    progress(float(line.removeprefix(_PROGRESS_MARK)))
                else:
                    output.append(line)
        if child.returncode == _BAD_INPUT_STATUS:
            raise InputError(f"Cannot drive on {roads.name}: {complaint(''.join(output))}")
        if child.returncode:
            raise RuntimeError(f"SUMO stopped with status {child.returncode}:\n{''.join(output[-20:])}")
        progress(1)
        yield supervisor.directory


def serve(work: Callable[[Any, Path], None]) -> None:
    """In the child: do the job, given it and the folder for results."""
    import libsumo

    gc.freeze()
    gc.enable()
    folder = Path(sys.argv[1])
    try:
        work(json.loads((folder / "job.json").read_text()), folder)
    except (InputError, libsumo.TraCIException, libsumo.FatalTraCIError) as error:
        print(f"Error: {error}", flush=True)
        sys.exit(_BAD_INPUT_STATUS)
    if libsumo.isLoaded():
        libsumo.close()
    os._exit(0)


def tell_progress(done: float) -> None:
    """In the child: say how far it has come, short of the end."""
    print(f"{_PROGRESS_MARK}{min(done, 0.99)}", flush=True)
