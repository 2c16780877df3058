"""Writing run folders so that neither a crash nor a second command can spoil one.

A run is written in a hidden draft, whose files move up once its `result.json` is there, and that one last. Whoever
finds a draft with a `result.json` finishes the move.
"""

import itertools
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fleetlearn.errors import InputError
from fleetlearn.experiment.folder import EXPORTS, FAILURE, REPORT, RESULT, is_run
from fleetlearn.experiment.paths import references
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.reuse import check_stored_runs
from fleetlearn.files import PathLike, visible, whole_path

DRAFT, CHECKPOINT = ".unfinished", "checkpoint.safetensors"

log = logging.getLogger(__name__)


def out_folder(out: PathLike | None, resume: bool) -> Path:
    """By default, a new one in `runs`."""
    if out is not None:
        return whole_path(out)
    if resume:
        raise InputError("--resume needs --out, with the folder of the unfinished run.")
    # The process's number keeps apart commands that start in the same second.
    stem = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{os.getpid()}"
    names = (Path("runs", stem + (f"-{number}" if number else "")) for number in itertools.count())
    return next(path for path in names if not path.exists()).absolute()


@contextmanager
def claimed(out: Path, runs: Sequence[Planned], rerun_changed: bool = False) -> Iterator[None]:
    """Wait for any other command on this folder, and refuse it if it holds anything but runs that go with these."""
    for key, path in (each for run in runs for each in references(run.scenario, ("task.data", "world.trace"))):
        if out.resolve().is_relative_to(path):
            raise InputError(f"--out: {out} lies inside {key}, where it would be read as input. Choose another.")
    existing = next(path for path in (out, *out.parents) if os.path.lexists(path))
    if max(len(os.fsencode(part)) for part in out.parts) > 255:
        raise InputError("--out: the name is too long for a folder. Choose a shorter one.")
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"--out: {existing} is not a folder that can be written to. Choose another.")
    with _made(out), _locked(out):
        check_stored_runs(out, _list_stored_runs(out, runs), runs, rerun_changed)
        yield


@contextmanager
def drafting(folder: Path, keep: bool = False) -> Iterator[Path]:
    """A folder to write a run in, emptied unless told to `keep`. After an error it stays only for its checkpoint."""
    draft = folder / DRAFT
    with _made(draft), _locked(draft):
        (folder / FAILURE).unlink(missing_ok=True)
        if visible(folder):
            raise InputError(f"Something else has written to {folder} meanwhile. Choose another --out.")
        if not keep:
            _empty(draft)
        try:
            yield draft
        except BaseException:
            if not (draft / CHECKPOINT).exists():
                shutil.rmtree(draft)
            raise
        _publish(folder)


def _publish(folder: Path) -> None:
    draft = folder / DRAFT
    (draft / CHECKPOINT).unlink(missing_ok=True)
    for path in sorted(visible(draft), key=lambda path: path.name == RESULT):
        path.rename(folder / path.name)
    shutil.rmtree(draft)


def _empty(draft: Path) -> None:
    for path in sorted(draft.iterdir(), key=lambda path: path.name != CHECKPOINT):  # which needs the others
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _list_stored_runs(out: Path, runs: Sequence[Planned]) -> list[Path]:
    """Complete any interrupted publication, and raise `InputError` if `out` has files that belong to no run."""
    is_single_run = runs[0].folder == out
    paths = [out] if is_single_run else visible(out)
    for path in paths:
        if is_run(path / DRAFT):
            with _locked(path / DRAFT):
                _publish(path)
    has_runs = any(is_run(path) or (path / FAILURE).exists() for path in paths if path.is_dir())
    for path in itertools.filterfalse(is_run, paths):
        if path.name in (REPORT, *EXPORTS) and not is_single_run:
            is_expected = has_runs
        else:
            is_expected = path.is_dir() and all(inner.name == FAILURE for inner in visible(path))
        if not is_expected:
            contents = "results of another scenario, method or seed" if is_run(out) else "other files"
            raise InputError(
                f"--out: {out} already holds {contents}, and nothing is overwritten. Choose another directory."
            )
    return list(filter(is_run, paths))


@contextmanager
def _made(folder: Path) -> Iterator[None]:
    """The folders that this makes are removed again if they are left empty."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        for path in made:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system lets go of the lock however its holder ends."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    while True:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.warning("Waiting for another command to finish with %s.", folder)
                fcntl.flock(handle, fcntl.LOCK_EX)
            except OSError:
                pass  # some network file systems have no locks
            if os.fstat(handle).st_nlink:  # else the last holder has removed it
                yield
                return
        finally:
            os.close(handle)
