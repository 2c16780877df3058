"""The part of a method's identity hash that its class determines.

Edits to a built-in method are detected through each run's `Dependencies`. Its hash stays that of release 0.1.0, whose
inputs are in `released_methods.json`, so that the runs and checkpoints of that release still match.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleetlearn import plugins
from fleetlearn.experiment.entries import Entry
from fleetlearn.experiment.folder import Identity
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.files import fingerprint
from fleetlearn.methods import BUILT_IN

_RELEASED: dict[type, dict[str, Any]] = {
    BUILT_IN[name]: record
    for name, record in json.loads(Path(__file__).with_name("released_methods.json").read_bytes()).items()
    if name in BUILT_IN
}


def hash_method_class(cls: type) -> str:
    if cls in _RELEASED:
        return fingerprint([*_RELEASED[cls]["files"], _RELEASED[cls]["constants"]])
    base = _find_released_base(cls)
    return plugins.code_digest(cls, base, _RELEASED[base]["constants"]) if base else plugins.code_digest(cls)


def hash_entry(
    entry: Entry, digests: Mapping[type, str], scenario_hash: str, family_hash: str, swept: Collection[str]
) -> Identity:
    unhashed = list_unhashed_settings(entry)
    return Identity(
        scenario_hash, entry.identity(digests, unhashed), family_hash, entry.identity(digests, [*unhashed, *swept])
    )


def apply_released_settings(scenario: Scenario, entry: Entry) -> tuple[Scenario, Entry] | None:
    """Return both with the release's defaults for the settings that are unset, or None if no such default differs."""
    changes = {member.name: _get_changed_defaults(member) for member in (entry, *entry.of_groups.values())}
    if not any(changes.values()):
        return None

    def update_entry(member: Entry) -> Entry:
        groups = {group: update_entry(inner) for group, inner in member.of_groups.items()}
        return replace(member, method=member.method.model_copy(update=changes[member.name]), of_groups=groups)

    tables = {name: scenario.methods.get(name, {}) | values for name, values in changes.items() if values}
    return scenario.model_copy(update={"methods": scenario.methods | tables}), update_entry(entry)


def _get_changed_defaults(entry: Entry) -> dict[str, Any]:
    """A default that a user's subclass overrides has not changed."""
    base, fields = _find_released_base(type(entry.method)), type(entry.method).model_fields
    values = entry.method.model_dump(mode="json") if base else {}
    return {
        key: old
        for key, old in (_RELEASED[base]["settings"] if base else {}).items()
        if key in base.model_fields.keys() - entry.method.model_fields_set
        and values[key] != old
        and fields[key].default == base.model_fields[key].default
    }


def list_unhashed_settings(entry: Entry) -> list[str]:
    """Return the dotted keys of built-in methods' settings that the release lacked, and that have their defaults."""
    return [
        f"methods.{member.name}.{key}"
        for member in (entry, *entry.of_groups.values())
        if (base := _find_released_base(type(member.method)))
        for key, field in base.model_fields.items()
        if key not in _RELEASED[base]["settings"] and getattr(member.method, key) == field.default
    ]


def _find_released_base(cls: type) -> Any:
    """Return the released class that `cls` is or derives from, or None unless that accounts for all such bases."""
    bases = [base for base in cls.__mro__ if base in _RELEASED]
    return bases[0] if bases and all(issubclass(bases[0], base) for base in bases) else None
