"""Collecting the file accesses of this process and of its forked descendants."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Literal, NamedTuple

from fleetlearn.provenance.locations import Signature

type CallSite = tuple[tuple[str, int], ...]
"""The file and line of each frame of the user's code, innermost first."""
type AccessType = Literal["read", "probe", "glob", "write"]
"""A probe is a possible read: the path was passed to code that raises no audit events, such as a C extension."""


class Access(NamedTuple):
    type: AccessType
    path: str
    """Absolute. For "glob", a pattern."""
    call_site: CallSite = ()


type Accesses = dict[Access, Signature]
"""The signature that each file had when it was accessed."""

active_recordings: list[Recording] = []
access_history: dict[CallSite, Accesses] = {}
"""What the user's code has accessed in this process, and may still hold in a global or a cache."""
module_signatures: dict[str, Signature] = {}
"""The signature that each of the user's source files had when it was imported."""


class Recording:
    def __init__(self, journal: IO[bytes] | None) -> None:
        """Forked descendants append their accesses to `journal`, one JSON line for each."""
        self._accesses: Accesses = {}
        self._journal, self._owner_pid, self._journal_offset = journal, os.getpid(), 0

    def add_access(self, access: Access, signature: Signature) -> None:
        if access not in self._accesses:
            self._accesses[access] = signature
            if self._journal and os.getpid() != self._owner_pid:
                os.write(self._journal.fileno(), json.dumps([*access, signature]).encode() + b"\n")

    def get_accesses(self) -> Accesses:
        """Return the accesses so far. The recording must be active."""
        while self._journal and (lines := self._read_journal(self._journal.fileno())):
            for access_type, path, call_site, signature in map(json.loads, lines):
                access = Access(access_type, path, tuple(map(tuple, call_site)))
                self._accesses.setdefault(access, None if signature is None else tuple(signature))
        return dict(self._accesses)

    def _read_journal(self, descriptor: int) -> list[bytes]:
        *lines, _incomplete = os.pread(descriptor, 1 << 20, self._journal_offset).split(b"\n")
        self._journal_offset += sum(len(line) + 1 for line in lines)
        return lines


def report_access(access: Access, signature: Signature) -> None:
    if access.call_site:
        access_history.setdefault(access.call_site, {})[access] = signature
    for recording in tuple(active_recordings):
        recording.add_access(access, signature)


@contextmanager
def activate_recording() -> Iterator[Recording]:
    with ExitStack() as stack:
        journal = None
        if sys.platform == "linux":
            import fcntl

            journal = stack.enter_context(_create_anonymous_file())
            fcntl.fcntl(journal, fcntl.F_SETFL, os.O_APPEND)
        active_recordings.append(recording := Recording(journal))
        stack.callback(active_recordings.remove, recording)
        yield recording


def _create_anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # needs no writable directory
        return os.fdopen(os.memfd_create("fleetlearn-accesses"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
