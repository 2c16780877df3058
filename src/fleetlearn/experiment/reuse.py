"""Deciding which stored runs are outdated, and archiving them so that they are executed again."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleetlearn.errors import InputError
from fleetlearn.experiment.dependencies import Dependencies, FileState
from fleetlearn.experiment.folder import EXPORTS, REPORT, RESULT, Identity, read_dependencies, read_run
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.versions import describe_version_changes, list_names
from fleetlearn.files import visible

ARCHIVE = ".superseded"
_OPTION = "--rerun-changed (rerun_changed=True in Python)"
_MAX_LISTED_CHANGES = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Assessment:
    path: Path
    is_same_identity: bool
    file_changes: list[str]
    environment_changes: list[str]
    """Differences that do not prevent reuse: library versions, or the absence of a dependency record."""


def check_stored_runs(output_directory: Path, paths: Sequence[Path], runs: Sequence[Planned], rerun: bool) -> None:
    """Raise `InputError` unless the runs stored at `paths` may be combined with `runs`.

    If `rerun` is True, archive those whose files or library versions have changed instead.
    """
    state, planned = FileState(output_directory), {run.folder: run for run in runs}
    by_method = {run.entry.name: run for run in runs}
    assessments = [_assess_run(path, planned.get(path), by_method, state) for path in paths]
    conflict = f"--out: {output_directory} already holds results of another scenario, method or seed"
    if any(not item.is_same_identity and not item.file_changes for item in assessments):
        raise InputError(f"{conflict}, and nothing is overwritten. Choose another directory.")
    outdated = [item for item in assessments if item.file_changes]
    differing = [item for item in assessments if item.environment_changes]
    if rerun and (outdated or differing):
        _archive_runs(output_directory, list({item.path: item for item in outdated + differing}.values()), planned)
    elif outdated:
        is_same_identity = all(item.is_same_identity for item in outdated)
        raise InputError(
            f"{f'--out: {output_directory} holds outdated results' if is_same_identity else conflict}. "
            f"Changed since they were stored: {_list_changes([item.file_changes for item in outdated])}. "
            f"This affects {len(outdated)} of {len(paths)} stored runs: {_list_runs(outdated)}. "
            f"Add {_OPTION} to rerun only those and keep the old results in {output_directory / ARCHIVE}, "
            "or choose another --out."
        )
    elif differing:
        changes = _list_changes([item.environment_changes for item in differing])
        log.warning("Keeping %s, stored with %s. Add %s to rerun them.", _list_runs(differing), changes, _OPTION)


def has_released_defaults(record: Mapping[str, Any] | None) -> bool:
    """`record` has the fields of a run's `Dependencies`, which release 0.1.0 did not store."""
    return record is None or bool(record.get("has_released_defaults"))


def _assess_run(path: Path, run: Planned | None, by_method: Mapping[str, Planned], state: FileState) -> _Assessment:
    """`run` is the planned run at `path`, if the command has one."""
    stored, record = read_run(path), read_dependencies(path)
    similar = run or by_method.get(stored.result.method)
    if run and (stored.result.method, stored.result.seed) != (run.entry.name, run.seed):
        return _Assessment(path, False, [], [])
    reference = similar or next(iter(by_method.values()))
    identity, versions = reference.identity, describe_version_changes(stored.versions)
    released = similar.released if similar and not similar.has_released_defaults else None
    if released and has_released_defaults(record) and stored.identity.method_family == released.identity.method_family:
        identity, versions = released.identity, [*versions, "the default settings of release 0.1.0"]
    is_same = stored.identity == identity if run else _is_same_family(stored.identity, identity, bool(similar))
    if record is None:
        return _Assessment(path, is_same, [], ["an earlier fleetlearn, which recorded no dependencies", *versions])
    # The anchors of another planned run do not apply to keys in which the two differ.
    excluded = set() if run else {*stored.result.sweep, *([] if similar else ["method"])}
    anchors = {key: anchor for key, anchor in reference.get_anchors().items() if key not in excluded}
    # A matching identity covers the other keys' inputs by content, wherever they are now.
    input_keys = excluded if is_same else record["inputs"]
    return _Assessment(path, is_same, state.find_changes(Dependencies(**record), anchors, input_keys), versions)


def _is_same_family(stored: Identity, planned: Identity, is_same_method: bool) -> bool:
    return stored.family == planned.family and (not is_same_method or stored.method_family == planned.method_family)


def _archive_runs(output_directory: Path, outdated: Sequence[_Assessment], planned: Mapping[Path, Planned]) -> None:
    """Move the runs to a new numbered directory, with the report and the exports that show them."""
    candidates = (output_directory / ARCHIVE / str(index) for index in itertools.count(1))
    archive = next(path for path in candidates if not path.exists())
    archive.mkdir(parents=True)
    if outdated[0].path == output_directory:
        paths = sorted(visible(output_directory), key=lambda path: path.name != RESULT)
    else:
        paths = [*(output_directory / name for name in (REPORT, *EXPORTS)), *(item.path for item in outdated)]
    for path in filter(Path.exists, paths):
        path.rename(archive / path.name)
    changes = _list_changes([item.file_changes + item.environment_changes for item in outdated])
    log.warning("Moved %s to %s, because of: %s.", _list_runs(outdated), archive, changes)
    if omitted := [item for item in outdated if item.path not in planned]:
        log.warning("This command does not include %s. Request those runs to replace them.", _list_runs(omitted))


def _list_runs(assessments: Sequence[_Assessment]) -> str:
    return list_names([item.path.name for item in assessments], _MAX_LISTED_CHANGES)


def _list_changes(changes_by_run: Sequence[Sequence[str]]) -> str:
    return list_names(list(dict.fromkeys(itertools.chain(*changes_by_run))), _MAX_LISTED_CHANGES)
