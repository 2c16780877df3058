"""Identifying input files, and replacing output files in one step."""

import hashlib
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

type PathLike = str | os.PathLike[str]

_REMEMBERED_FROM_BYTES = 8_000_000
# How far apart two writes must be to get different times, where times have fractions and where they don't.
_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2 * 10**9


def whole_path(path: PathLike) -> Path:
    """Of a path as a user gives it."""
    return Path(path).expanduser().absolute()


def cache_folder() -> Path:
    """Return the user's cache directory, which may be read-only, or missing if it cannot be created."""
    directory = platformdirs.user_cache_path("fleetlearn")
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory


def digest(path: Path) -> str:
    """A hash of a file's content, or of the names and contents of a folder's files."""
    if path.is_dir():
        return fingerprint([(child.name, digest(child)) for child in visible(path)])
    return _hash(path) if path.stat().st_size < _REMEMBERED_FROM_BYTES else _remembered_hash(path)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered_hash(path: Path) -> str:
    """Every write moves a file's change time, which a program cannot set back."""
    started_ns, state = time.time_ns(), _state(path)
    note = cache_folder() / f"digest-{fingerprint([str(path.resolve()), state])[:32]}.txt"
    with suppress(OSError, ValueError):
        if len(known := note.read_text()) == 64:
            return known
    found, changed_ns = _hash(path), max(state[:2])
    is_settled = started_ns - changed_ns > (_FINE_TICK_NS if changed_ns % 10**9 else _COARSE_TICK_NS)
    if is_settled and _state(path) == state:
        with suppress(OSError), replacing(note) as draft:
            draft.write_text(found)
    return found


def _state(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino, status.st_dev


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def visible(folder: Path) -> list[Path]:
    """A folder's entries in name order, less those that operating systems hide there."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block completes."""
    draft = path.with_name(f".{secrets.token_hex(4)}-{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes, mode: int = 0o600) -> None:
    """So that not even a power cut can tear it."""
    with replacing(path) as draft, open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
