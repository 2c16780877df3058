"""The content of a user's file, plain or gzipped, in pieces of bounded size."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fleetlearn.errors import InputError
from fleetlearn.progress import Progress, silent

MAX_BYTES = 50_000_000_000
MAX_LINE_LENGTH = 1_000_000
MAX_PACKING, _ANY_PACKING_BYTES = 400, 32_000_000
_PIECE_BYTES, _HEAD_BYTES = 1 << 20, 1 << 16
_UNREADABLE = {
    rb"PK\x03\x04": "an Excel workbook or another ZIP archive, not text. Save the sheet as CSV, or unpack the archive",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook, not text. Save the sheet as CSV",
    rb"version https://git-lfs": "a Git LFS pointer, and the data is absent. Fetch it with `git lfs pull`",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "packed, and not by gzip. Unpack it",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it, and give the file or folder inside",
    rb"(?s).{6}OSMHeader": "an OpenStreetMap PBF file. Convert it with `osmium cat FILE.osm.pbf -o FILE.osm`",
}


class CutShortError(InputError):
    """The file ends before its content does, as when a simulation is killed."""


def pieces(path: Path, progress: Progress = silent, most_bytes: int = MAX_BYTES) -> Iterator[bytes]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    size, unpacked = path.stat().st_size, 0
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            while piece := file.read1(_PIECE_BYTES):
                unpacked += len(piece)
                if max(size, unpacked) > most_bytes:
                    raise InputError(
                        f"{path} is larger than the {most_bytes // 10**6:,} MB allowed. Give a part of it."
                    )
                if unpacked > max(_ANY_PACKING_BYTES, MAX_PACKING * raw.tell()):
                    raise InputError(
                        f"{path} unpacks to over {MAX_PACKING} times its size. If that is right, unpack it first."
                    )
                progress(f"reading {path.name}", min(raw.tell() / max(size, 1), 0.99))
                yield piece
    except EOFError as error:
        raise CutShortError(f"{path} is cut short. Copy or write it again.") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is not an intact gzip file: {error}. Copy or write it again.") from error
    except PermissionError as error:
        raise InputError(f"{path} cannot be read. Check its permissions.") from error


def check_bytes(path: Path, most_bytes: int) -> None:
    for _ in pieces(path, most_bytes=most_bytes):
        pass


def head(path: Path) -> bytes:
    """How the content begins. Kinds of file that nothing here reads are refused by name."""
    start = b""
    with suppress(CutShortError):
        for piece in pieces(path):
            if len(start := start + piece[: _HEAD_BYTES - len(start)]) == _HEAD_BYTES:
                break
    for signature, kind in _UNREADABLE.items():
        if re.match(signature, start):
            raise InputError(f"{path} is {kind}.")
    return start


def encoding(start: bytes) -> str:
    return json.detect_encoding(start)


def opening_text(path: Path) -> str:
    """Enough of the text to tell its format by."""
    start = head(path)
    return start.decode(encoding(start), "replace").lstrip()


def whole_lines(path: Path, progress: Progress = silent) -> Iterator[str]:
    """The text in blocks of lines, each of which ends in a line feed."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding(head(path)))(), translate=True)
    rest = ""
    try:
        for piece in pieces(path, progress):
            lines, end, rest = (rest + decoder.decode(piece)).rpartition("\n")
            if max(len(rest), lines.find("\n")) > MAX_LINE_LENGTH:
                raise InputError(f"{path} has a line of over {MAX_LINE_LENGTH:,} characters. Give a line to each row.")
            if end:
                yield lines + end
        if rest := rest + decoder.decode(b"", final=True):
            yield rest.removesuffix("\n") + "\n"
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 CSV.") from error


def unpack(path: Path, copy: Path, most_bytes: int = MAX_BYTES) -> Path:
    """Write the content to `copy`, for a program that needs a plain file with a plain name."""
    with copy.open("wb") as file:
        file.writelines(pieces(path, most_bytes=most_bytes))
    return copy
