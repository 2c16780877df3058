"""Reading ns-2 movement files: orders to head for a place at a speed, or SUMO's samples dressed as such."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.content import whole_lines
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress
from fleetlearn.world.traces.fixes import Fixes, check_size

MOVEMENT = re.compile(r"\$node_?\(\s*[^()\s]{1,200}\s*\)\s+(set\s+[XY]_|setdest)\s", re.IGNORECASE)
_COMMAND = re.compile(
    r"""\s*(?:\$\w+\s+at\s+(\S+)\s+["{]\s*\\?)?\$node_?\(\s*([^()\s$]+)\s*\)\s+"""
    r"""(?:set\s+([XY])_\s+([^\s";}]+)|setdest\s+(\S+)\s+(\S+)\s+([^\s";}]+))\s*["}]?\s*(?:;?\s*#.*|;)?\s*""",
    re.IGNORECASE,
)
_JUMP_S = 1e-3


def read_ns2(path: Path, progress: Progress) -> Fixes:
    starts, orders = _commands(path, progress)
    moving = {name: rows for name, rows in orders.items() if len(rows)}
    if not moving:
        raise InputError(f"{path} places nodes but has no setdest line. Give the file that moves them.")
    times_s = np.concatenate([rows[:, 0] for rows in moving.values()])
    is_sampled = _is_sampled(starts, moving)
    if is_sampled:
        paths = {name: rows[:, :3] for name, rows in moving.items()}
    else:
        if unplaced := [name for name in orders if np.isnan(starts[name]).any()]:
            raise InputError(
                f"{path}: node {unplaced[0]!r} has no starting place. Add its `set X_` and `set Y_` lines."
            )
        paths = {name: np.array(list(_corners(starts[name], rows))) for name, rows in orders.items()}
        end_s = max(times_s.max(), *(corners[-1, 0] for corners in paths.values()))
        paths = {name: np.vstack([corners, [end_s, *corners[-1, 1:]]]) for name, corners in paths.items()}
        paths = {name: _rising(corners) for name, corners in paths.items()}
    vehicle = np.repeat(np.arange(len(paths), dtype=np.int32), [len(rows) for rows in paths.values()])
    time_s, x, y = np.concatenate(list(paths.values())).T.copy()
    fixes = Fixes("ns-2 movement", list(paths), vehicle, time_s, x, y, duration_s=float(np.ptp(times_s)))
    fixes.dropped["nodes with no setdest"] = len(orders) - len(paths)
    if not is_sampled:
        fixes.in_degrees, fixes.is_continuous = False, True
    return fixes


def _rising(corners: Array) -> Array:
    """Without those that are no later than one before them."""
    return np.asarray(corners[np.append(True, corners[1:, 0] > np.maximum.accumulate(corners[:-1, 0]))])


def _commands(path: Path, progress: Progress) -> tuple[dict[str, list[float]], dict[str, Array]]:
    """Each node's first x and y, and its rows of time, x, y and speed in order. A jump has no speed, and one axis."""
    starts: dict[str, list[float]] = defaultdict(lambda: [math.nan, math.nan])
    orders: dict[str, array[float]] = defaultdict(lambda: array("d"))
    lines = 0
    for block in whole_lines(path, progress):
        for line in block.split("\n")[:-1]:
            lines += 1
            if not MOVEMENT.search(line) or line.lstrip().startswith("#"):
                continue
            try:
                when, name, axis, place, *target = _parts(line)
                row = orders[name]
                if axis and not (when and float(when)):
                    starts[name][axis in "Yy"] = float(place)
                elif axis:
                    x, y = (math.nan, float(place)) if axis in "Yy" else (float(place), math.nan)
                    row.extend((float(when), x, y, math.nan))
                else:
                    row.extend((float(when or 0), *map(float, target)))
            except ValueError as error:
                raise InputError(
                    f"{path}, line {lines}: {line.strip()!r:.160} is not a movement with plain numbers. "
                    'Write it as $ns_ at 1.5 "$node_(0) setdest 10 20 5".'
                ) from error
        check_size(path, lines, len(orders))
    tables = {name: np.reshape(rows, (-1, 4)) for name, rows in orders.items()}
    return starts, {name: rows[np.argsort(rows[:, 0], kind="stable")] for name, rows in tables.items()}


def _parts(line: str) -> tuple[str, ...]:
    if len(line) > 1000 or not (match := _COMMAND.fullmatch(line)):
        raise ValueError(line)
    when, _, _, place, x, y, speed = parts = match.groups("")
    if not math.isfinite(sum(float(text or 0) for text in (when, place, x, y, speed))) or float(when or 0) < 0:
        raise ValueError(line)
    return parts


def _is_sampled(starts: dict[str, list[float]], orders: dict[str, Array]) -> bool:
    """SUMO's exporter starts each node where its first order sends it, and then gives its position at each step."""
    steps_s = np.concatenate([np.diff(rows[:, 0]) for rows in orders.values()])
    return bool(
        len(steps_s)
        and all(rows[0, 1:3].tolist() == starts[name] and np.isfinite(rows).all() for name, rows in orders.items())
        and np.isclose(steps_s, np.median(steps_s), rtol=0.02).mean() > 0.9
    )


def _corners(start: list[float], orders: Array) -> Iterator[tuple[float, float, float]]:
    """Times and places between which the node moves straight. An order cuts short the one before it."""
    x, y = start
    yield 0, x, y
    for (time_s, to_x, to_y, speed_mps), (until_s, *_, next_speed_mps) in pairwise([*orders.tolist(), [math.inf, 0]]):
        if math.isnan(speed_mps):
            yield time_s, x, y
            x, y = (x, to_y) if math.isnan(to_x) else (to_x, y)
            if until_s > time_s or not math.isnan(next_speed_mps):
                yield time_s + _JUMP_S, x, y
        elif speed_mps > 0 and (needed_s := math.hypot(to_x - x, to_y - y) / speed_mps) and until_s > time_s:
            yield time_s, x, y
            share = min(1, (until_s - time_s) / needed_s)
            x, y = x + share * (to_x - x), y + share * (to_y - y)
            yield min(until_s, time_s + needed_s), x, y
