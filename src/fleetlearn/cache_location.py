"""The directory for cached files that a run cannot do without, where the user's cache may be full or read-only."""

import logging
import os
import shutil
import stat
import tempfile
from functools import cache
from pathlib import Path

from fleetlearn.files import cache_folder

# SUMO's converters write networks of up to about this size, and do not report a full disk.
_MIN_FREE_BYTES = 1_000_000_000

log = logging.getLogger(__name__)


def find_writable_directory() -> Path:
    """Return the cache directory, or a private temporary one if the cache is short of space and that has more."""
    directory = cache_folder()
    free_bytes = _measure_free_bytes(directory)
    if free_bytes >= _MIN_FREE_BYTES or free_bytes >= max(1, _measure_free_bytes(Path(tempfile.gettempdir()))):
        return directory
    report_unwritable_cache(directory)
    return _create_fallback_directory(Path(tempfile.gettempdir()))


def redirect_numba_cache() -> None:
    """For a read-only installation, whose compiled code Numba stores in the user's cache and fails without."""
    if "NUMBA_CACHE_DIR" not in os.environ and (directory := find_writable_directory()) != cache_folder():
        os.environ["NUMBA_CACHE_DIR"] = str(directory / "numba")


@cache
def report_unwritable_cache(directory: Path) -> None:
    """Log a warning, once for each `directory`."""
    log.warning(
        "The cache directory %s is full or read-only, so results are not cached there. "
        "Free some space, or set XDG_CACHE_HOME to a writable directory.",
        directory,
    )


def _measure_free_bytes(directory: Path) -> int:
    """Return 0 if a write fails, as it does on a read-only file system or over a quota."""
    try:
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"\0")
        return shutil.disk_usage(directory).free
    except OSError:
        return 0


def _create_fallback_directory(parent: Path) -> Path:
    """It outlasts the process, because `inspect` returns the path of a page in it."""
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    directory = parent / f"fleetlearn-cache-{user_id}"
    if not os.path.lexists(directory):
        directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == user_id and not status.st_mode & 0o077
    return directory if is_private else _create_unique_directory(parent)


@cache
def _create_unique_directory(parent: Path) -> Path:
    return Path(tempfile.mkdtemp(prefix="fleetlearn-cache-", dir=parent))
