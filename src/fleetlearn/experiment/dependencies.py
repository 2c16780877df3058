"""The record of the files that a run depended on, and its comparison with the files as they are now."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fleetlearn.experiment.versions import DIGEST_LENGTH, SOURCE_DIGESTS
from fleetlearn.files import digest, fingerprint
from fleetlearn.provenance.locations import Signature, get_signature

MODIFIED_WHILE_IN_USE = "modified while in use"
"""Stored in place of a digest. It equals no file's digest, so the run is never reused."""


@dataclass(frozen=True)
class Dependencies:
    inputs: dict[str, dict[str, str | None]]
    """By scenario key and absolute path, the digests of the data files that the run's `Identity` covers."""
    files: dict[str, str | None]
    """By absolute path, the digests of the other files that the user's code read. None if one did not exist."""
    listings: dict[str, str | None]
    """By absolute glob pattern, a digest of the matching names. None if there were none."""
    source: dict[str, str]
    """By path relative to the package, the digests of fleetlearn's source files."""
    anchors: dict[str, str]
    """The working directory, and the user's source files by scenario key. They locate a project that has moved."""
    has_released_defaults: bool = False
    """True if the run continued a directory of release 0.1.0 with the default settings of that release."""


class FileState:
    """Computes digests, and hashes each version of a file only once."""

    def __init__(self, output_directory: Path) -> None:
        self._output_prefix = os.path.abspath(output_directory) + os.sep
        self._digests: dict[tuple[str, Signature], str | None] = {}

    def hash_file(self, path: str) -> str | None:
        """Return the digest of a file or a directory, or None if it cannot be read."""
        if (key := (path, get_signature(path))) not in self._digests:
            try:
                self._digests[key] = digest(Path(path))[:DIGEST_LENGTH] if key[1] or os.path.isdir(path) else None
            except OSError:
                self._digests[key] = None
        return self._digests[key]

    def hash_listing(self, pattern: str) -> str | None:
        """The output directory, its parents and bytecode are not counted."""
        names = sorted(
            os.path.basename(path)
            for path in glob.glob(pattern, recursive=True)
            if not (path + os.sep).startswith(self._output_prefix)
            and not self._output_prefix.startswith(path + os.sep)
            and "__pycache__" not in path
        )
        return fingerprint(names)[:DIGEST_LENGTH] if names else None

    def find_changes(
        self, stored: Dependencies, anchors: Mapping[str, str], input_keys: Iterable[str] = ()
    ) -> list[str]:
        """Describe each dependency that differs now, including the `inputs` of `input_keys`.

        `anchors` are the current counterparts of `stored.anchors`.
        """
        moves = [_find_move(old, anchors[key]) for key, old in stored.anchors.items() if anchors.get(key, old) != old]
        moves.sort(key=lambda move: -len(move[0].parts))
        changes = []
        files = {path: old for key in input_keys for path, old in stored.inputs.get(key, {}).items()} | stored.files
        for digests, hash_path in ((files, self.hash_file), (stored.listings, self.hash_listing)):
            for path, old in digests.items():
                candidates = ((candidate, hash_path(candidate)) for candidate in _list_locations(path, moves))
                location, new = next((pair for pair in candidates if pair[1]), (path, None))
                if new != old:
                    subject = location if digests is files else f"the list of files matching {location}"
                    changes.append(f"{subject} ({'modified' if old and new else 'deleted' if old else 'created'})")
        source = [path for path, old in stored.source.items() if SOURCE_DIGESTS.get(path) != old]
        return changes + [f"fleetlearn's source file {path}" for path in source]


def remove_missing_files(record: Dependencies) -> Dependencies:
    """Return the record of a run on another host without the files that only that host has."""
    files = {path: old for path, old in record.files.items() if old is None or os.path.exists(path)}
    listings = {
        pattern: old for pattern, old in record.listings.items() if old is None or glob.glob(pattern, recursive=True)
    }
    return replace(record, files=files, listings=listings)


def _find_move(old: str, new: str) -> tuple[Path, Path]:
    """Return both paths without their common trailing components."""
    old_root, new_root = Path(old), Path(new)
    while old_root.name and old_root.name == new_root.name:
        old_root, new_root = old_root.parent, new_root.parent
    return old_root, new_root


def _list_locations(path: str, moves: list[tuple[Path, Path]]) -> Iterator[str]:
    for old_root, new_root in moves:
        if Path(path).is_relative_to(old_root):
            yield str(new_root / Path(path).relative_to(old_root))
    yield path
