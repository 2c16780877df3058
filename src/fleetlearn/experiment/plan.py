"""The runs that a command asks for: each point of a sweep, each method and each seed."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fleetlearn import plugins
from fleetlearn.errors import InputError
from fleetlearn.experiment.folder import Identity
from fleetlearn.experiment.loading import Source
from fleetlearn.experiment.paths import CODE_KEYS, references
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.files import PathLike, digest, fingerprint
from fleetlearn.provenance.hooks import record_accesses
from fleetlearn.provenance.import_graph import ImportGraph
from fleetlearn.provenance.loaded_modules import list_defining_files, register_modules
from fleetlearn.world.maps import open_map

if TYPE_CHECKING:
    from fleetlearn.experiment.entries import Entry

MAX_SEEDS, MAX_POINTS, MAX_RUNS = 1000, 10_000, 100_000
_LONGEST_NAME = 60
# Runs and checkpoints that were stored before these keys existed keep their identity.
_KEYS_HASHED_ONLY_IF_CHANGED = (("training", "backend"), ("training", "precision"), ("world", "frame_rate_hz"))
# Likewise across releases. Each run records the version and source that it used.
_HASHED_VERSION = "0.1.0"


@dataclass(frozen=True)
class Point:
    """One combination of a sweep's values."""

    sweep: dict[str, Any]
    source: Source
    scenario: Scenario


class ReleasedVariant(NamedTuple):
    """The fields of `Planned` that differ if its methods take the default settings of release 0.1.0."""

    scenario: Scenario
    entry: Entry
    identity: Identity


@dataclass(frozen=True)
class Planned:
    scenario: Scenario
    entry: Entry
    seed: int
    sweep: dict[str, Any]
    identity: Identity
    folder: Path
    source: Source
    """The objects that the user gave in Python are held for as long as it lives."""
    output_directory: Path
    """That of the command: `folder` or its parent."""
    released: ReleasedVariant | None = None
    """None unless a default that the run uses has changed since that release."""
    has_released_defaults: bool = False
    """True if `released` has been applied."""

    @property
    def label(self) -> str:
        return ", ".join([self.entry.name, *(f"{key}={value}" for key, value in self.sweep.items())])

    def get_source_files(self) -> dict[str, str]:
        """Return the files of the `file.py:name` references that the run uses, by scenario key."""
        methods = {f"groups.{group}.method": entry.given for group, entry in self.entry.of_groups.items()}
        values = dict(references(self.scenario, CODE_KEYS)) | methods | {"method": self.entry.given}
        files = {key: plugins.source_file(value) for key, value in values.items() if isinstance(value, str)}
        return {key: str(file) for key, file in files.items() if file}

    def get_anchors(self) -> dict[str, str]:
        """Return the paths that move together with the user's project."""
        return {"cwd": str(Path.cwd()), **self.get_source_files()}


def points(name: PathLike, overrides: Mapping[str, Any], sweep: Mapping[str, Any]) -> list[Point]:
    """All are checked before any runs. The last key varies fastest."""
    lists = {key: _values(key, values) for key, values in sweep.items()}
    if math.prod(map(len, lists.values())) > MAX_POINTS:
        raise InputError(f"--sweep: that is more than {MAX_POINTS:,} combinations. Give fewer values.")
    found, held = [], dict[int, str]()
    for values in itertools.product(*lists.values()):
        chosen = dict(zip(lists, values, strict=True))
        source = Source(name, {key: value for key, value in overrides.items() if key not in chosen} | chosen, held)
        found.append(Point({key: _shown(chosen[key]) for key in sorted(chosen)}, source, source.scenario()))
    return found


def plan_one(name: PathLike, overrides: Mapping[str, Any], method: Any, seed: int, out: Path) -> Planned:
    """A run in `out` itself. Without a `method`, it is of the scenario's."""
    (point,) = points(name, overrides, {})
    (run,) = plan([point], [point.scenario.method if method is None else method], [seed], out)
    return replace(run, folder=out)


def plan(sweep: Sequence[Point], methods: Sequence[Any], seeds: int | Iterable[int], out: Path) -> list[Planned]:
    """By point, method and seed, each in a folder of `out`."""
    seeds = _seeds(seeds)
    from fleetlearn.experiment.entries import entries  # which imports PyTorch
    from fleetlearn.experiment.method_identity import apply_released_settings, hash_entry, hash_method_class

    if len(sweep) * len(methods) * len(seeds) > MAX_RUNS:
        raise InputError(f"That is more than {MAX_RUNS:,} runs. Give fewer seeds, methods or values.")
    plugins.unload_outdated()
    runs, contents = [], dict[tuple[str, str], object]()
    digests: dict[type, str] = {}
    for point in sweep:
        own = _hash(point.scenario, (), contents)
        family = _hash(point.source.as_written(), list(point.sweep), contents) if point.sweep else own
        with record_accesses():  # a method's validators and default factories may read files
            point_entries = entries(methods, point.scenario, point.source.origin)
        for entry in point_entries:
            for kind in {type(each.method) for each in (entry, *entry.of_groups.values())} - digests.keys():
                digests[kind] = hash_method_class(kind)
            identity, released = hash_entry(entry, digests, own, family, point.sweep), None
            if variant := apply_released_settings(point.scenario, entry):
                released = ReleasedVariant(*variant, hash_entry(variant[1], digests, own, family, point.sweep))
            name = "-".join(map(_in_a_name, [entry.name, *(f"{key}={value}" for key, value in point.sweep.items())]))
            name = name if len(name.encode()) < 200 else f"{_in_a_name(entry.name)}-{fingerprint(name)[:12]}"
            runs += [
                Planned(
                    point.scenario,
                    entry,
                    seed,
                    point.sweep,
                    identity,
                    out / f"{name}-seed{seed}",
                    point.source,
                    out,
                    released,
                )
                for seed in seeds
            ]
    register_modules(ImportGraph(), [file for cls in digests for file in list_defining_files(cls)])
    return runs


def _seeds(given: int | Iterable[int]) -> list[int]:
    seeds = list(itertools.islice(range(given) if isinstance(given, int) else given, MAX_SEEDS + 1))
    if not 1 <= len(seeds) <= MAX_SEEDS:
        raise InputError(f"--seeds: give from 1 to {MAX_SEEDS} seeds.")
    if not all(0 <= seed < 2**63 and seed == int(seed) for seed in seeds):
        raise InputError("--seed: give a whole number from 0 up.")
    return list(dict.fromkeys(map(int, seeds)))


def _values(key: str, given: Any) -> list[Any]:
    if key == "method":
        raise InputError("--sweep method: name the methods with --methods instead.")
    is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    values = list(itertools.islice(given, MAX_POINTS + 1)) if is_several else []
    if not values or len({str(_shown(value)).lower() for value in values}) < len(values):
        raise InputError(f"--sweep {key}: give a list of different values, such as {key}=1,2,4.")
    return values


def _shown(value: Any) -> Any:
    """A number, a truth value or text, to go into a table."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, bool | int | float | str):
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "__name__", type(value).__name__)


def _in_a_name(text: str) -> str:
    safe = re.sub(r"[^\w.=+-]|^\.", "_", text)[-_LONGEST_NAME:].lstrip(".")
    return safe if safe == text else f"{safe}_{fingerprint(text)[:6]}"


def _hash(scenario: Scenario, swept: Sequence[str], contents: dict[tuple[str, str], object]) -> str:
    """Input files count by their content, not by where they lie. Methods count in their own hash."""
    values = scenario.model_dump(exclude={"method": True, "methods": True, "groups": {"__all__": {"method"}}})
    for table, key in _KEYS_HASHED_ONLY_IF_CHANGED:
        if values[table][key] == type(getattr(scenario, table)).model_fields[key].default:
            del values[table][key]
    for key, value in references(scenario):
        if (key, value) not in contents:
            if key in CODE_KEYS:
                contents[key, value] = plugins.identity(value, key)
            else:
                contents[key, value] = open_map(value).identity if key == "world.map" else digest(Path(value))
        table, name = key.split(".")
        values[table][name] = contents[key, value]
    for key in swept:
        *tables, name = key.split(".")
        table_of_key = values
        for part in tables:
            table_of_key = table_of_key.get(part, {})
        table_of_key.pop(name, None)
    return fingerprint([_HASHED_VERSION, json.dumps(values, sort_keys=True, default=str), sorted(swept)])
