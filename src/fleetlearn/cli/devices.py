"""`enrol`, `revoke` and `node`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from fleetlearn import defaults
from fleetlearn.cli import display, options
from fleetlearn.cli.progress import working

Fleet = Annotated[Path, typer.Argument(metavar="FLEET", help="The fleet's folder, which holds its authority's key.")]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="The nodes' names.")]


def enrol(
    fleet: Fleet,
    names: Names,
    data: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="For a new fleet: samples like the nodes' own, which fix the model."),
    ] = None,
    role: Annotated[str, typer.Option(metavar="R", help="vehicle, roadside or cloud.")] = defaults.ROLE,
    days: Annotated[
        float, typer.Option(metavar="N", help="How long the certificates hold.")
    ] = defaults.CERTIFICATE_DAYS,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of these nodes' configs. May be repeated."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a folder with a key and a config for each node, and the fleet's authority if it is new."""
    from fleetlearn import api

    with working():
        folders = api.enrol(fleet, names, data=data, role=role, days=days, set=options.overrides(assignments))
    if as_json:
        display.show_json({folder.name: str(folder) for folder in folders})
        return
    print(*folders, sep="\n")
    print("Copy each to its machine, put samples in its data folder, and start it with: fleetlearn node FOLDER")


def revoke(fleet: Fleet, names: Names, as_json: options.Json = False) -> None:
    """Revoke nodes' certificates."""
    from fleetlearn import api

    listed = api.revoke(fleet, names)
    if as_json:
        display.show_json({"revoked": names, "list": str(listed)})
    else:
        print(
            f"Copy {listed} over every other node's. A node takes it up within a second, and trusts these until then."
        )


def node(config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A node.toml, or its folder.")]) -> None:
    """Run one real vehicle, roadside unit or cloud, until SIGTERM or Ctrl-C."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("fleetlearn").setLevel(logging.INFO)
    from fleetlearn import api

    api.run_node(config)
