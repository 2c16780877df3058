"""`inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from fleetlearn.cli import display, options
from fleetlearn.cli.progress import working


def inspect(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A trace, map or data set; a file or a folder.")],
    columns: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="A trace table's columns in order, such as id, time, frame, x, y, x_ft, y_ft, lat, lon and - (skip).",
        ),
    ] = None,
    frame_rate_hz: Annotated[
        float | None, typer.Option(metavar="R", help="The rate of a trace table's frame numbers.")
    ] = None,
    model_mb: Annotated[
        float | None, typer.Option(metavar="MB", help="The model that a contact should carry; 52 by default.")
    ] = None,
    bandwidth_mbps: Annotated[float | None, typer.Option(metavar="R", help="As radio.bandwidth_mbps.")] = None,
    range_m: Annotated[float | None, typer.Option(metavar="M", help="As radio.range_m.")] = None,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Where to write the charts. By default, in the cache.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what a trace, map or data set holds, as fleetlearn reads it."""
    from fleetlearn import inspection

    link = {"model_mb": model_mb, "bandwidth_mbps": bandwidth_mbps, "range_m": range_m}
    given = {name: value for name, value in link.items() if value is not None}
    with working() as progress:
        found = inspection.inspect(
            file, columns, frame_rate_hz=frame_rate_hz, picture=picture, progress=progress, **given
        )
    if as_json:
        display.show_json(found.values)
        return
    width = max(map(len, found.rows))
    lines = [f"{heading:<{width}}  {text}" for heading, text in found.rows.items()]
    for line in (*lines, *found.notes, f"Picture: {found.values['picture']}"):
        print(display.printable(line))
