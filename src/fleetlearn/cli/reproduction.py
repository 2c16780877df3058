"""`reproduce`."""

from pathlib import Path
from typing import Annotated

import typer

from fleetlearn.cli import display, options
from fleetlearn.cli.progress import working


def reproduce(
    paper: Annotated[str, typer.Argument(help="lbchat, selection or good")],
    quick: Annotated[bool, typer.Option("--quick", help="A check of minutes, on a small fleet.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write, and to go on from.")] = None,
    data: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="good: an image set, as a .npz or a folder. Give two.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a paper's tables and figures again, beside its published values."""
    from fleetlearn.reproduction import study

    with working() as progress:
        values = study.reproduce(paper, quick=quick, out=out, data=data or (), progress=progress)
    if as_json:
        display.show_json(values)
        return
    for title, rows in values["tables"].items():
        print(title)
        display.show_table(rows)
    print(*values["notes"], f"Report: {values['report']}", sep="\n")
