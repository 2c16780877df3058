"""Private file offsets for a forked child, which otherwise shares each open file's offset with its parent."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class OpenFile:
    descriptor: int
    status: os.stat_result
    flags: int
    offset: int
    is_locked: bool


def list_read_only_files() -> list[OpenFile]:
    """Call this before the fork, because the parent may seek before the child is scheduled."""
    files = []
    for path in Path("/proc/self/fdinfo").glob("*"):
        with suppress(OSError):  # the descriptor has been closed
            if stat.S_ISREG((status := os.fstat(int(path.name))).st_mode):
                fields = dict(line.partition(":")[::2] for line in path.read_text(encoding="ascii").splitlines())
                flags = int(fields["flags"], 8)
                if flags & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY:
                    files.append(OpenFile(int(path.name), status, flags, int(fields["pos"]), "lock" in fields))
    return files


def reopen_files(files: Iterable[OpenFile]) -> None:
    """Call this in the child, because closing a descriptor in the parent would release its POSIX record locks."""
    for file in files:
        with suppress(OSError):  # a file that cannot be reopened keeps the shared offset
            if os.path.samestat(file.status, os.fstat(file.descriptor)):
                _reopen_file(file)


def _reopen_file(file: OpenFile) -> None:
    reopened = os.open(f"/proc/self/fd/{file.descriptor}", file.flags & ~os.O_NOFOLLOW)
    try:
        os.lseek(reopened, file.offset, os.SEEK_SET)
        if file.is_locked:
            os.dup(file.descriptor)  # a flock belongs to the inherited open file description, so that stays open
        os.dup2(reopened, file.descriptor, inheritable=os.get_inheritable(file.descriptor))
    finally:
        os.close(reopened)
