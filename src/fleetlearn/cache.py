"""Arrays that are slow to make, kept in the user's cache folder."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.cache_location import find_writable_directory, report_unwritable_cache
from fleetlearn.files import cache_folder, fingerprint, replacing

# Raise this when a change alters what any cached recording holds.
_REVISION = 3


def entry(kind: str, key: object, suffix: str) -> Path:
    """Return the path of the cached file for `key`. If it does not exist yet, its directory is writable."""
    path = _get_cache_path(kind, key, suffix)
    return path if path.exists() else find_writable_directory() / path.name


def _get_cache_path(kind: str, key: object, suffix: str) -> Path:
    return cache_folder() / f"{kind}-{fingerprint([_REVISION, key])[:24]}{suffix}"


def cached(kind: str, key: object, make: Callable[[], dict[str, Array]]) -> dict[str, Array]:
    """The arrays stored under `key`, made first if they are missing or damaged."""
    path = _get_cache_path(kind, key, ".npz")
    try:
        return load_arrays(path)
    except OSError, ValueError, EOFError, zipfile.BadZipFile:
        pass
    arrays = make()
    try:
        with replacing(path) as draft:
            np.savez(draft, allow_pickle=False, **arrays)
    except OSError:
        report_unwritable_cache(path.parent)
    return arrays


def load_arrays(path: Path) -> dict[str, Array]:
    with path.open("rb") as file:
        return dict(np.load(file, allow_pickle=False))
