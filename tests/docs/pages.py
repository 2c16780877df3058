"""The manual's pages, and the tables that they must hold."""

import json
import re
from pathlib import Path

from pydantic import BaseModel

from fleetlearn.experiment.groups import GroupSettings
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.live.settings import NodeConfig
from fleetlearn.methods import BUILT_IN

ROOT = Path(__file__).parents[2]
PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
SETTINGS_TABLES = re.compile(r"(?:\n?^\| [^|]+ \| default \| meaning \|\n(?:\|.*\n)+)+", re.MULTILINE)
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text(page):
    return (ROOT / page).read_text()


def blocks(page):
    """Each fenced block's language and code."""
    return _FENCED.findall(text(page))


def prose(page):
    return _FENCED.sub("", text(page))


def settings_tables():
    """For each page that has any, its tables of settings as one text."""
    methods, shown = [], set()
    for name, kind in BUILT_IN.items():
        # A method that extends an earlier one lists only what it adds.
        inherited = [row for base in kind.__mro__ if base in shown for row in rows(base)]
        heirs = [f"`{other}`" for other, heir in BUILT_IN.items() if heir is not kind and issubclass(heir, kind)]
        if own := [row for row in rows(kind) if row not in inherited]:
            methods.append(_table(", and ".join([f"`{name}`", *heirs]), own))
        shown.add(kind)
    as_in_a_scenario = tuple(f"| `{table}." for table in ("training", "radio", "hardware", "camera"))
    return {
        "docs/scenarios.md": _table("key", rows(Scenario)),
        "docs/methods.md": "\n".join(methods),
        "docs/vary-the-fleet.md": _table("key", rows(GroupSettings)),
        "docs/devices.md": _table("key", (row for row in rows(NodeConfig) if not row.startswith(as_in_a_scenario))),
    }


def rows(kind, prefix=""):
    for name, field in kind.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from rows(type(field.default), f"{name}.")
        elif field.description:
            default = "unset" if field.default is None else f"`{json.dumps(field.default)}`"
            yield f"| `{prefix}{name}` | {default} | {field.description} |\n"


def _table(heading, lines):
    return f"| {heading} | default | meaning |\n| --- | --- | --- |\n{''.join(lines)}"
