"""Run folders: finding, reading and writing them.

A folder is a finished run exactly when it holds `result.json`, which is put there last.
"""

import csv
import json
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from fleetlearn.closed_loop.scores import DriveScore
from fleetlearn.errors import InputError
from fleetlearn.experiment.results import Result
from fleetlearn.files import replacing, visible

FORMAT = 1
RESULT, SCENARIO, VERSIONS, REPORT = "result.json", "scenario.toml", "versions.json", "report.html"
LEDGER, LOG, NODES, PLACES = "ledger.csv", "log.jsonl", "nodes.csv", "places.json"
METRICS, NODE_METRICS, CLASSES = "metrics.csv", "node_metrics.csv", "classes.csv"
FAILURE, EXPORTS = "failed.json", ("figures", "tables")
_FORMULA_MARKS = tuple("=+-@\t\r")


@dataclass(frozen=True)
class Identity:
    """Hashes of what a run's numbers depend on."""

    scenario: str
    method: str
    family: str
    """The scenario less its swept keys, which all runs in one folder share."""
    method_family: str
    """The method less its swept settings, which all runs of that name in one folder share."""


@dataclass(frozen=True)
class StoredRun:
    result: Result
    identity: Identity
    scenario: dict[str, Any]
    versions: dict[str, str]


def is_run(folder: Path) -> bool:
    return (folder / RESULT).is_file()


def read_run(folder: Path) -> StoredRun:
    try:
        stored = json.loads((folder / RESULT).read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(f"{folder} was written in format {stored['format']}. Upgrade fleetlearn to read it.")
        return StoredRun(
            Result.model_validate(stored | {"out": folder.absolute()}),
            Identity(**stored["identity"]),
            tomllib.loads((folder / SCENARIO).read_text(encoding="utf-8")),
            json.loads((folder / VERSIONS).read_bytes()),
        )
    except (ValueError, KeyError, TypeError, FileNotFoundError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{folder} is not an intact run folder ({reason}). Move it away, or run it again.") from error


def read_dependencies(directory: Path) -> dict[str, Any] | None:
    """Return the fields of the run's `Dependencies`, or None if it was stored without them."""
    record: dict[str, Any] | None = json.loads((directory / RESULT).read_bytes()).get("dependencies")
    return record


def read_runs(folder: Path) -> list[StoredRun]:
    """The run that the folder is, or the runs that it holds, by swept value, method and seed."""
    if is_run(folder):
        return [read_run(folder)]
    runs = [read_run(path) for path in visible(folder) if is_run(path)] if folder.is_dir() else []
    if not runs:
        raise InputError(f"{folder} holds no finished run. Give a folder that `run` or `compare` wrote.")
    return sorted(runs, key=lambda run: (_order(run.result.sweep), run.result.method, run.result.seed))


def _order(sweep: Mapping[str, Any]) -> list[tuple[bool, Any]]:
    return [(isinstance(value, str), value) for value in sweep.values()]


def read_failures(folder: Path) -> list[Result]:
    """The folder's runs that failed when they were last tried."""
    files = [path / FAILURE for path in visible(folder) if (path / FAILURE).is_file()]
    return [Result.model_validate(json.loads(file.read_bytes()) | {"out": file.parent.absolute()}) for file in files]


def read_rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = ([_live(cell) for cell in row] if "'" in "".join(row) else row for row in csv.reader(file))
        columns = next(rows, [])
        yield from (dict(zip(columns, row, strict=False)) for row in rows)


def read_log(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / LOG).open(encoding="utf-8") as file:
        yield from (_parse_json(line, folder / LOG) for line in file)


def read_places(folder: Path) -> Any:
    return _parse_json((folder / PLACES).read_bytes(), folder / PLACES)


def _parse_json(content: str | bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Move its run directory away, and run again.") from error


def read_drive(path: Path) -> DriveScore:
    try:
        return DriveScore.model_validate_json(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged. Delete it, and run `drive` again.") from error


def read_drives(folder: Path) -> list[DriveScore]:
    return [read_drive(path) for path in sorted(folder.glob("drive-*.json"))]


def write_result(folder: Path, result: Result, identity: Identity, dependencies: dict[str, Any] | None = None) -> None:
    stored = {"format": FORMAT, "identity": vars(identity), **result.model_dump(mode="json", exclude={"out"})}
    if dependencies:
        stored["dependencies"] = dependencies
    with replacing(folder / RESULT) as draft:
        draft.write_text(json.dumps(stored, indent=1, allow_nan=False), encoding="utf-8")


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with path.open("w", newline="", encoding="utf-8") as file:
        write = row_writer(file)
        for row in rows:
            write({column: row.get(column) for column in columns})


def row_writer(file: TextIO) -> Callable[[Mapping[str, object]], None]:
    """The first row of an empty file also gives the header."""
    lines, has_header = csv.writer(file, lineterminator="\n"), bool(file.tell())

    def write(row: Mapping[str, object]) -> None:
        nonlocal has_header
        if not has_header:
            lines.writerow(map(_inert, row))
            has_header = True
        lines.writerow(map(_inert, row.values()))

    return write


def _inert(cell: object) -> object:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip("'").startswith(_FORMULA_MARKS) else cell


def _live(cell: str) -> str:
    return cell.removeprefix("'") if cell.lstrip("'").startswith(_FORMULA_MARKS) else cell
