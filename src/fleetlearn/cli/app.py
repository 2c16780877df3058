"""The `fleetlearn` command. Each command imports the API itself, so that help appears at once."""

import logging
import sys
from typing import Annotated

import typer

from fleetlearn.cli import allocation, devices, inspection, reproduction, runs, scenarios
from fleetlearn.cli.options import with_ray_address
from fleetlearn.errors import InputError

app = typer.Typer(
    help="Collaborative learning among vehicles and roadside units, over real encounters.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for command in (
    *(runs.run, runs.compare, runs.report, runs.drive, inspection.inspect),
    *(runs.rehearse, devices.enrol, devices.revoke, devices.node),
    *(allocation.allocate, reproduction.reproduce, scenarios.init, scenarios.methods),
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fleetlearn {version('fleetlearn')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    logging.basicConfig(format="%(message)s")
    try:
        app(with_ray_address(sys.argv[1:]), prog_name="fleetlearn")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
