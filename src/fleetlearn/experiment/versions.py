"""The versions of fleetlearn's source and of the libraries that a run used."""

import importlib.metadata
import platform
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from fleetlearn.experiment.folder import StoredRun
from fleetlearn.files import digest, fingerprint
from fleetlearn.provenance.locations import PACKAGE_DIRECTORY

DIGEST_LENGTH = 16
_LIBRARIES = ("fleetlearn", "torch", "numpy", "scipy", "numba", "libsumo")
_SOURCE, _PLATFORM = "fleetlearn source", "platform"
_PRESENTATION_PACKAGES = ("cli", "report", "inspection", "reproduction")
_LIVE_PACKAGES = ("live", "rehearsal", "deployment")
_MAX_LISTED_RUNS = 4

# Computed at import, because this process keeps executing that code if the files are edited later.
SOURCE_DIGESTS = {
    path.relative_to(PACKAGE_DIRECTORY).as_posix(): digest(path)[:DIGEST_LENGTH]
    for path in sorted(Path(PACKAGE_DIRECTORY).rglob("[!.]*.py"))
    if path.relative_to(PACKAGE_DIRECTORY).parts[0] not in _PRESENTATION_PACKAGES
}


def get_shared_source_digests(is_live: bool = False) -> dict[str, str]:
    """Return the digests of the source files that all methods depend on, by path relative to the package."""
    excluded = ("methods", *(() if is_live else _LIVE_PACKAGES))
    return {path: value for path, value in SOURCE_DIGESTS.items() if path.partition("/")[0] not in excluded}


def get_versions(packages: Iterable[str] = ()) -> dict[str, str]:
    """Return the content of `versions.json`. `packages` are the top-level names that the user's code imports."""
    names = [*_LIBRARIES, *sorted(name for package in packages for name in _find_distributions(package))]
    return {name: _get_version(name) for name in [*names, _SOURCE, "python", _PLATFORM]}


def describe_version_changes(stored: Mapping[str, str]) -> list[str]:
    """Describe each version in `stored` that differs from the installed one. Source files are compared separately."""
    versions = {name: (old, _get_version(name)) for name, old in stored.items() if name not in (_SOURCE, _PLATFORM)}
    return [f"{name} {old} (now {new})" for name, (old, new) in versions.items() if old != new]


def summarise_versions(runs: Sequence[StoredRun]) -> dict[str, str]:
    """Return each library's version or, where `runs` differ, every version with the runs that used it."""
    return {
        name: "; ".join(f"{version} ({list_names(names)})" for version, names in groups.items())
        if len(groups) > 1
        else next(iter(groups))
        for name, groups in _group_by_version(runs).items()
    }


def describe_mixed_versions(runs: Sequence[StoredRun]) -> list[str]:
    """Return one sentence for each library of which `runs` used several versions."""
    summary = summarise_versions(runs)
    return [
        f"These results combine runs of different versions of {name}: {summary[name]}."
        for name, groups in _group_by_version(runs).items()
        if len(groups) > 1 and name != _PLATFORM
    ]


def list_names(names: Sequence[str], max_count: int = _MAX_LISTED_RUNS) -> str:
    return ", ".join(names[:max_count]) + f" and {len(names) - max_count} more" * (len(names) > max_count)


def _group_by_version(runs: Sequence[StoredRun]) -> dict[str, dict[str, list[str]]]:
    groups: dict[str, dict[str, list[str]]] = {}
    has_source = any(_SOURCE in run.versions for run in runs)
    for run in runs:
        for name, version in (({_SOURCE: "not recorded"} if has_source else {}) | run.versions).items():
            groups.setdefault(name, {}).setdefault(version, []).append(run.result.out.name)
    return groups


@cache
def _get_version(name: str) -> str:
    if name == _SOURCE:
        return fingerprint(get_shared_source_digests())[:DIGEST_LENGTH]
    if name in ("python", _PLATFORM):
        return platform.python_version() if name == "python" else platform.platform()
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    return "not installed"


@cache
def _find_distributions(package: str) -> list[str]:
    if _get_version(package) != "not installed":
        return [package]
    return importlib.metadata.packages_distributions().get(package, [])  # slow: it reads every package's metadata
