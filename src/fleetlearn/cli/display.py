"""Results on standard output, as JSON or as tables."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from fleetlearn.closed_loop.scores import DriveScore
    from fleetlearn.experiment.results import Result

_PROSE_WIDTH = 50


def show_json(value: object) -> None:
    print(json.dumps(value, indent=1, allow_nan=False))


def show_result(result: Result, as_json: bool) -> None:
    if as_json:
        show_json(result.model_dump(mode="json"))
    else:
        show_results([result], result.out)


def show_results(
    results: Sequence[Result], folder: Path, score: str | None = None, target: float | None = None
) -> None:
    from fleetlearn.experiment.folder import REPORT
    from fleetlearn.report.summary import Summary

    summary, report = Summary(results, score, target), folder / REPORT
    for title, rows in summary.tables().items():
        print(printable(title))
        show_table(rows)
    for line in (*summary.verdicts(), *summary.notes(), *[f"Report: {report}"] * report.exists()):
        print(printable(line))


def show_drives(scores: Sequence[DriveScore], folder: Path) -> None:
    """Print the tables of `scores`, which are in the order of the runs in `folder`."""
    from fleetlearn.experiment.folder import REPORT, read_runs
    from fleetlearn.report.drives import DRIVE_NOTE, failure_rows, label_sweep_point, success_rows
    from fleetlearn.report.statistics import format_sweep_point

    points = [format_sweep_point(run.result) for run in read_runs(folder.expanduser())]
    scores = list(map(label_sweep_point, points, scores, strict=False))  # a reference driver has only the first run
    show_table(success_rows(scores))
    show_table(failure_rows(scores))
    print(DRIVE_NOTE, f"Report: {folder / REPORT}", sep="\n")


def printable(text: str) -> str:
    """A user's text must not steer the terminal."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)


def show_table(rows: list[dict[str, str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(rows[0]):
        is_prose = number and max(len(row[heading]) for row in rows) > _PROSE_WIDTH
        justify: JustifyMethod = "right" if number and not is_prose else "left"
        table.add_column(heading.replace(" ", "\n"), justify=justify, max_width=_PROSE_WIDTH if is_prose else None)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.values()))
    Console(width=10_000).print(table)  # a narrow terminal may wrap a row, but no figure is cut
