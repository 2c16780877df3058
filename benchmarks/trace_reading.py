"""How fast floating car data is read, against sumolib's fastest parser on the same file.

    python benchmarks/trace_reading.py --megabytes 100 1000

Each reader runs in a process of its own, and its time includes starting Python. The files are deleted afterwards.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SUMOLIB = """
import sys, sumolib
from array import array
names, vehicles, values = {}, array("i"), array("d")
for step, car in sumolib.xml.parse_fast_nested(sys.argv[1], "timestep", ["time"], "vehicle", ["id", "x", "y"]):
    vehicles.append(names.setdefault(car.id, len(names)))
    values.extend((float(step.time), float(car.x), float(car.y)))
"""
SUMOLIB_TEXT_ONLY = """
import sys, sumolib
for _ in sumolib.xml.parse_fast_nested(sys.argv[1], "timestep", ["time"], "vehicle", ["id", "x", "y"]):
    pass
"""
OPEN = """
import sys, pathlib
from fleetlearn.world.traces.recording import open_trace
open_trace(pathlib.Path(sys.argv[1]))
"""
INSPECT = "import sys; from fleetlearn.inspection import inspect; inspect(sys.argv[1])"
PRESENT, TRIP_S = 1000, 600


def write_trace(path: Path, size_bytes: float) -> None:
    """A thousand vehicles at a time, as SUMO writes them."""
    random = np.random.default_rng(0)
    centre, phase = random.uniform(1000, 9000, (2, PRESENT)), random.uniform(0, 7, PRESENT)
    with path.open("w") as file:
        file.write('<?xml version="1.0" encoding="UTF-8"?>\n<fcd-export>\n')
        second = 0
        while file.tell() < size_bytes:
            x, y = centre + 800 * np.array([np.cos(phase + second / 80), np.sin(phase + second / 80)])
            file.write(f'    <timestep time="{second}.00">\n')
            file.writelines(
                f'        <vehicle id="flow{n}.{(second + n) // TRIP_S}" x="{x:.2f}" y="{y:.2f}" angle="90.00" '
                f'type="DEFAULT_VEHTYPE" speed="10.00" pos="5.10" lane="23283579#1_0" slope="0.00"/>\n'
                for n, (x, y) in enumerate(zip(x.tolist(), y.tolist(), strict=True))
            )
            file.write("    </timestep>\n")
            second += 1
        file.write("</fcd-export>\n")


def measure(code: str, path: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes."""
    started = time.perf_counter()
    environment = os.environ | {"XDG_CACHE_HOME": str(path.parent)}
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-c", code, path], env=environment).pid, 0)
    if status:
        sys.exit("A reader failed.")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100])
    readers = {
        "sumolib, into arrays": SUMOLIB,
        "sumolib, text only and nothing kept": SUMOLIB_TEXT_ONLY,
        "fleetlearn: hash, read, clean and cache": OPEN,
        "fleetlearn, from the cache": OPEN,
        "inspect, with the trace cached": INSPECT,
        "inspect again": INSPECT,
    }
    for megabytes in parser.parse_args().megabytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "fcd.xml")
            write_trace(path, 5e6)
            measure(OPEN, path)  # the scanner is compiled once for an installation
            write_trace(path, megabytes * 1e6)
            print(f"{f'{megabytes:g} MB':<42}wall s   CPU s  peak MB")
            results = []
            for name, code in readers.items():
                results.append(measure(code, path))
                print("{:<42}{:6.2f}  {:6.2f}  {:7.0f}".format(name, *results[-1]), flush=True)
            for name, theirs in zip(readers, results[:2], strict=False):
                wall, cpu, _ = np.divide(theirs, results[2])
                print(f"{wall:.1f} times as fast by wall time, and {cpu:.1f} by CPU time, as {name}")


if __name__ == "__main__":
    main()
