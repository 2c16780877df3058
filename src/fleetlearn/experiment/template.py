"""A commented scenario file, written from the settings' own fields."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel

from fleetlearn.errors import InputError
from fleetlearn.experiment.groups import GroupSettings
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.methods import BUILT_IN

_EXAMPLES = {
    "trace": "fcd.xml.gz",
    "columns": "id,time,lon,lat",
    "frame_rate_hz": 25,
    "vehicles": 32,
    "model_mb": 52,
    "sample_kb": 4,
    "learning_rate": 0.001,
    "max_transmit_energy_j": 5,
    "momentum": 0.9,
    "link_model": "links.py:shadowed",
    "weights": "start.safetensors",
    "storage": 1000,
    "budget_s": 15,
    "share": 0.25,
    "nodes": [0, 1],
    "steps_per_second": 0.5,
    "bandwidth_mbps": 6,
    "method": "local",
    "data": "signs.npz",
    "model": "cnn",
}


def write_template(values: Mapping[str, Any], path: Path) -> None:
    text = _template(values)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give another path.") from error


def _template(values: Mapping[str, Any]) -> str:
    """Every key, with these values in place of the defaults. Keys that are unset are commented out."""
    blocks = ["# A fleetlearn scenario. Paths are relative to this file.\n", *_keys(Scenario, values)]
    for name, field in Scenario.model_fields.items():
        if isinstance(field.default, BaseModel):
            blocks += [f"\n[{name}]", *_keys(type(field.default), values.get(name, {}))]
    for name, group in values.get("groups", {}).items():
        blocks += [f"\n[groups.{_inline(name)}]", *_keys(GroupSettings, group)]
    if not values.get("groups"):
        blocks += ["\n# Nodes that differ from the rest, and get results of their own.\n# [groups.slow]"]
        blocks += [f"# {line.removeprefix('# ')}" for line in _keys(GroupSettings, {})]
    tables = values.get("methods", {})
    for name, kind in BUILT_IN.items():
        if kind.model_fields:
            blocks += [f"\n[methods.{name}]", *_keys(kind, tables.get(name, {}))]
    blocks += [f"\n{tomli_w.dumps({'methods': {name: tables[name]}})}" for name in tables if name not in BUILT_IN]
    return "\n".join(blocks) + "\n"


def _keys(kind: type[BaseModel], values: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, field in kind.model_fields.items():
        if field.description:
            lines += textwrap.wrap(f"{field.description}.", 100, initial_indent="# ", subsequent_indent="# ")
            value = values.get(name, field.default)
            shown = _inline(_EXAMPLES[name] if value is None else value)
            lines.append(f"{'# ' if value is None else ''}{name} = {shown}")
    return lines


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_inline(key)} = {_inline(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").strip()
