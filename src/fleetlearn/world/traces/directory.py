"""The files of a trace that is given as a directory."""

from pathlib import Path

from fleetlearn.content import opening_text
from fleetlearn.errors import InputError
from fleetlearn.files import visible

MAX_FILES = 100_000
_IGNORED_PREFIXES = ("_", "readme", "licen", "thumbs.db", "desktop.ini")


def list_trace_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the files to read, and those of a directory that are empty or only describe it."""
    if not path.is_dir():
        return [path], []
    files = _list_files(path)
    if len(files) > MAX_FILES:
        raise InputError(f"{path} holds more than {MAX_FILES:,} files. Give a part of them.")
    ignored = {file for file in files if file.name.lower().startswith(_IGNORED_PREFIXES) or not opening_text(file)}
    return [file for file in files if file not in ignored], sorted(ignored)


def _list_files(directory: Path) -> list[Path]:
    return [
        file
        for path in visible(directory)
        for file in ([path] if path.is_file() else _list_files(path) if path.is_dir() and not path.is_symlink() else [])
    ]
