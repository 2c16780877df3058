"""Telling what kind of file it is, and keeping what was found in it."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fleetlearn import cache
from fleetlearn.content import opening_text
from fleetlearn.errors import InputError
from fleetlearn.files import digest
from fleetlearn.inspection.findings import Findings
from fleetlearn.progress import Progress, silent
from fleetlearn.radio.settings import RadioSettings
from fleetlearn.world.maps import MAP_ROOTS, open_map
from fleetlearn.world.xml import root_name

MODEL_MB = 52.0
_RADIO = RadioSettings()
_TITLE = "fleetlearn inspect: "
_DATA_SET_REVISION = 2  # Raise this when data sets are read differently, to invalidate cached findings.


def inspect(
    path: str | os.PathLike[str],
    columns: str | list[str] | None = None,
    *,
    frame_rate_hz: float | None = None,
    model_mb: float = MODEL_MB,
    bandwidth_mbps: float = _RADIO.bandwidth_mbps,
    range_m: float = _RADIO.range_m,
    picture: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
) -> Findings:
    """What a trace, map or data set holds. `values["picture"]` is a page of charts, by default in the cache."""
    link = {"model_mb": model_mb, "bandwidth_mbps": bandwidth_mbps, "range_m": range_m}
    for name, value in (link | {"frame_rate_hz": frame_rate_hz}).items():
        if value is not None and not 1e-3 <= value <= 1e5:
            raise InputError(f"--{name.replace('_', '-')} is {value:g}. Give a number from 0.001 to 100000.")
    chosen = None if picture is None else _free_for_a_page(Path(picture).expanduser().absolute())
    source = Path(path).expanduser()
    identity, look = _subject(source, columns, frame_rate_hz, _RADIO.model_copy(update=link), progress)
    key = [identity, source.name, columns, frame_rate_hz, link]
    stored = cache.cached("inspection", key, lambda: {"json": np.array(json.dumps(vars(look())).encode())})
    found = Findings(**json.loads(stored["json"].item()))
    page = chosen or cache.entry("inspection", key, ".html")
    if chosen or not page.exists():
        from fleetlearn.report.page import write_page  # Plotly is slow to import

        write_page(page, "inspection.html", title=_TITLE + source.resolve().name, **vars(found))
    return replace(found, values=found.values | {"picture": str(page)})


def _free_for_a_page(path: Path) -> Path:
    if path.suffix.lower() != ".html" or not path.parent.is_dir():
        raise InputError(f"--picture {path}: give a name that ends in .html, in a folder that exists.")
    if path.exists() and f"<title>{_TITLE}" not in opening_text(path):
        raise InputError(f"--picture {path} exists, and inspect did not write it. Choose another name.")
    return path


def _subject(
    path: Path, columns: str | list[str] | None, frame_rate_hz: float | None, radio: RadioSettings, progress: Progress
) -> tuple[object, Callable[[], Findings]]:
    """What identifies the content, and how to look into it. Each kind imports only what it needs."""
    is_town = str(path) == "town" and not path.exists()
    if not (is_town or path.is_file() or path.is_dir()):
        raise InputError(f"{path} is not a file or folder. Check the path.")
    if not (is_town or os.access(path, os.R_OK)):
        raise InputError(f"{path} cannot be read. Check its permissions.")
    if not is_town and (_is_data_set(path) or (columns is None and _is_labelled_table(path))):

        def data_set() -> Findings:
            from fleetlearn.inspection.data_sets import inspect_data_set

            return inspect_data_set(path, progress)

        return [digest(path), _DATA_SET_REVISION], data_set
    if is_town or (path.is_file() and opening_text(path).startswith("<") and root_name(path) in MAP_ROOTS):
        from fleetlearn.inspection.maps import inspect_map

        opened = open_map("town" if is_town else str(path.resolve()))
        return [opened.identity, str(opened.network)], lambda: inspect_map(opened)

    def trace() -> Findings:
        from fleetlearn.inspection.traces import inspect_trace

        return inspect_trace(path, columns, frame_rate_hz, radio, progress)

    return digest(path), trace


def _is_labelled_table(path: Path) -> bool:
    """Return True if the file's header names a label column, and is not that of a trace."""
    if not path.is_file() or opening_text(path).startswith("<"):
        return False
    from fleetlearn.tables.layout import places_in
    from fleetlearn.tasks.classify.table_header import find_header
    from fleetlearn.world.traces.columns import NAMES

    if (header := find_header(path)) is None:
        return False
    names = places_in(header, NAMES | {"label": ["label", "target"]}).keys()
    has_position = names >= {"x", "y"} or names >= {"lat", "lon"} or bool(names & {"lat_lon", "lon_lat"})
    return not has_position or ("label" in names and not names >= {"id", "time"})


def _is_data_set(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() == ".npz"
    if scenario := next(path.glob("*.sumocfg"), None):
        raise InputError(f"{path} holds a SUMO scenario. Give its configuration: {scenario}")
    from PIL import Image

    suffixes = Image.registered_extensions()
    return any(file.suffix.lower() in suffixes for file in path.glob("*/**/*.*"))
