"""The user's files and code, packed for a machine that shares no disk with this one."""

import io
import os
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from fleetlearn import cache, plugins
from fleetlearn.files import visible
from fleetlearn.neighbour_modules import code_files
from fleetlearn.world.maps import open_map


def pack(key: str, reference: str) -> bytes | None:
    """All that a scenario's value needs, under its whole paths, which keeps files beside each other."""
    path = plugins.source_file(reference) or Path(reference)
    if not path.is_absolute():
        return None  # it is installed, or an object
    if path.suffix == ".py" and key != "task.data":
        files = code_files(path)
    else:
        files = [*_files_under(path), *(open_map(reference).files if key == "world.map" else ())]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for file in dict.fromkeys(files):
            content = file.read_bytes()
            if key == "world.map" and len(files) > 1:
                for other in files:  # whole paths in a configuration would lead out of the copy
                    content = content.replace(os.fsencode(other), os.fsencode(os.path.relpath(other, file.parent)))
            archive.writestr(zipfile.ZipInfo(file.relative_to(file.anchor).as_posix()), content)
    return buffer.getvalue()


def home(content_hash: str) -> Path:
    """Where a worker keeps a pack."""
    return cache.entry("shipped", content_hash, "")


def unpack(content: bytes, place: Path) -> None:
    with tempfile.TemporaryDirectory(dir=place.parent) as parent:
        (draft := Path(parent, "files")).mkdir(mode=0o700)
        zipfile.ZipFile(io.BytesIO(content)).extractall(draft)
        with suppress(OSError):  # another worker on this machine was first
            draft.rename(place)


def _files_under(path: Path) -> list[Path]:
    return [file for inner in visible(path) for file in _files_under(inner)] if path.is_dir() else [path]
