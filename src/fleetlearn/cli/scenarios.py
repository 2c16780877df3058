"""`init` and `methods`: what a scenario can say."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fleetlearn import defaults
from fleetlearn.cli import display, options


def init(
    scenario: Annotated[str, typer.Argument(help="A built-in scenario or a file to start from.")] = defaults.SCENARIO,
    path: Annotated[Path | None, typer.Argument(help="The file to write; scenario.toml by default.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a commented scenario file to edit."""
    from fleetlearn import api

    if path is None and scenario.lower().endswith(".toml"):
        scenario, path = defaults.SCENARIO, Path(scenario)
    written = api.init(scenario, path or defaults.SCENARIO_FILE)
    if as_json:
        display.show_json({"path": str(written)})
    else:
        print(f"Wrote {written}. Edit it, and give it to `fleetlearn run` or `fleetlearn compare`.")


def methods(as_json: options.Json = False) -> None:
    """List the methods and their settings."""
    from fleetlearn import api

    (display.show_json if as_json else _show_methods)(api.list_methods())


def _show_methods(methods: list[dict[str, Any]]) -> None:
    console = Console()
    for method in methods:
        console.print(Text.assemble((method["name"], "bold"), "  ", method["summary"]))
        table = Table(box=None, show_header=False, padding=(0, 0, 0, 4))
        table.add_column(no_wrap=True)
        for setting in method["settings"]:
            table.add_row(Text(f"{setting['name']} = {json.dumps(setting['default'])}"), Text(setting["description"]))
        console.print(*[table] * bool(method["settings"]), end="\n")
    print("Change a setting with --set methods.NAME.SETTING=VALUE. Your own method is file.py:ClassName.")
