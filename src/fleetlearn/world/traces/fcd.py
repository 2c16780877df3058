"""Reading SUMO's floating car data (`--fcd-output`) as XML.

Expat reads whatever is not plain and reports every fault. Runs of whole timesteps that are written as SUMO
writes them go to the compiled scanner instead.
"""

import math
import re
from array import array
from pathlib import Path

import numpy as np

from fleetlearn.content import CutShortError, pieces
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress
from fleetlearn.world.traces.fixes import Fixes, check_size
from fleetlearn.world.xml import Document

_GEO_OPTION = re.compile(r"""<fcd-output\.geo\s+value=["'](true|1|yes|on|x|t)["']""", re.IGNORECASE)
_MESO_OPTION = re.compile(r"""<mesosim\s+value=["'](true|1|yes|on|x|t)["']""", re.IGNORECASE)
_STEP_END = b"</timestep>"
# Expat reads the first run, so a small file is spared the loading of the scanner.
_RUN_BYTES, _LONGEST_RUN_BYTES = 1 << 22, 1 << 25
_MAX_DEPTH = 32


def read_fcd(path: Path, progress: Progress) -> Fixes:
    reader, held, due, is_whole = _Reader(path), bytearray(), _RUN_BYTES, True
    try:
        try:
            for piece in pieces(path, progress):
                held += piece
                if len(held) >= due:
                    end = _end_of_run(held, reader.is_between_steps)
                    reader.read(bytes(memoryview(held)[:end]))
                    del held[:end]
                    due = len(held) + _RUN_BYTES
        except CutShortError:
            is_whole = False
        reader.document.feed(bytes(held))
        reader.document.feed(b"", is_last=True)
    except CutShortError:
        if not reader.names:
            raise
        is_whole = False
    if not reader.names:
        only = ", only persons" * bool(reader.persons)
        raise InputError(f"{path} holds no vehicles{only}. Record some with SUMO's --fcd-output.")
    fixes = reader.fixes()
    if not is_whole:
        fixes.notes.append(f"The file is cut short; what it holds is used, up to {fixes.time_s.max():g} s.")
    return fixes


def _end_of_run(held: bytearray, is_between_steps: bool) -> int:
    """After the last whole timestep. Without one, wait for it only if the scanner could then take it."""
    if (last := held.rfind(_STEP_END)) >= 0:
        return last + len(_STEP_END)
    return 0 if is_between_steps and len(held) < _LONGEST_RUN_BYTES else len(held)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.names: dict[str, int] = {}
        self.persons: set[str] = set()
        self._vehicle, self._times_s, self._x, self._y = array("i"), array("d"), array("d"), array("d")
        self._time_s, self._depth, self._step_end = math.nan, 0, -1
        self._claims_degrees: bool | None = None
        self._is_mesoscopic = False
        self.document = Document(path)
        self.document.parser.CommentHandler = self._comment
        self.document.parser.StartElementHandler = self._start
        self.document.parser.EndElementHandler = self._end

    @property
    def is_between_steps(self) -> bool:
        return self._step_end == self.document.fed_bytes

    def read(self, run: bytes) -> None:
        if run and not (self.is_between_steps and self._scan(run)):
            self.document.feed(run)
        check_size(self.document.path, len(self._vehicle), len(self.names) + len(self.persons))

    def fixes(self) -> Fixes:
        """Hand the columns over, so that they are freed as they are replaced."""
        columns = [np.asarray(column) for column in (self._vehicle, self._times_s, self._x, self._y)]
        del self._vehicle, self._times_s, self._x, self._y
        vehicle, time_s, x, y = columns
        fixes = Fixes("SUMO FCD XML", list(self.names), vehicle, time_s, x, y, claims_degrees=self._claims_degrees)
        fixes.is_mesoscopic = self._is_mesoscopic
        fixes.dropped["persons"] = len(self.persons)
        return fixes

    def _scan(self, run: bytes) -> bool:
        from fleetlearn.world.traces.fcd_scanner import scan  # numba is slow to import

        if not (found := scan(run)):
            return False
        try:
            times_s = np.array([_seconds(text) for text in found.times])
        except ValueError:
            return False
        numbers = np.array([self.names.setdefault(name, len(self.names)) for name in found.names], np.int32)
        self.persons.update(found.persons)
        self._vehicle.frombytes(numbers[found.vehicle].tobytes())
        self._times_s.frombytes(times_s[found.step].tobytes())
        self._x.frombytes(found.x.tobytes())
        self._y.frombytes(found.y.tobytes())
        self.document.lines_elsewhere += found.lines
        return True

    def _comment(self, text: str) -> None:
        if "fcd-output" in text:  # SUMO's header, which lists the options it ran with
            self._claims_degrees = bool(_GEO_OPTION.search(text))
            self._is_mesoscopic = bool(_MESO_OPTION.search(text))

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth == 1 and name != "fcd-export":
            raise InputError(
                f"{self.document.path} is a <{name}> file, not floating car data (FCD). "
                "Give a map as world.map. A trace is a table, GPX, ns-2 movement, or SUMO's --fcd-output."
            )
        if self._depth > _MAX_DEPTH:
            raise InputError(f"{self.document.place}: tags are nested over {_MAX_DEPTH} deep. Close each of them.")
        try:
            if name == "vehicle":
                x, y = float(attributes["x"]), float(attributes["y"])
                if not math.isfinite(x + y + self._time_s):
                    raise ValueError("its position or time is not a finite number")
                self._vehicle.append(self.names.setdefault(attributes["id"], len(self.names)))
                self._times_s.append(self._time_s)
                self._x.append(x)
                self._y.append(y)
            elif name == "timestep":
                self._time_s = _seconds(attributes["time"])
            elif name == "person":
                self.persons.add(attributes.get("id", ""))
        except (KeyError, ValueError) as error:
            problem = f"lacks the attribute {error}" if isinstance(error, KeyError) else f"has a bad value: {error}"
            raise InputError(
                f"{self.document.place}: <{name}> {problem:.200}. "
                "A timestep needs a time, and a vehicle an id and numbers for x and y."
            ) from error

    def _end(self, name: str) -> None:
        self._depth -= 1
        if self._depth == 1 and name == "timestep":
            self._time_s, self._step_end = math.nan, self.document.parser.CurrentByteIndex + len(_STEP_END)


def _seconds(text: str) -> float:
    """SUMO's times: seconds, or [days:]hours:minutes:seconds."""
    parts = text.split(":")[::-1]
    seconds = sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86_400), strict=False))
    if len(parts) not in (1, 3, 4) or not math.isfinite(seconds):
        raise ValueError(f"{text!r} is neither seconds nor hours:minutes:seconds")
    return seconds
