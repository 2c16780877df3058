"""Runs that failed."""

import errno
import json
import traceback
from dataclasses import dataclass

from fleetlearn.errors import InputError
from fleetlearn.experiment.folder import FAILURE
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.results import Result
from fleetlearn.files import replacing


class RunError(RuntimeError):
    """A failure in a child process. The message includes the child's traceback."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return f"{self.failure.message}\n\n{self.failure.trace}".rstrip()


@dataclass(frozen=True)
class Failure:
    message: str
    trace: str = ""
    is_bad_input: bool = False
    is_disk_full: bool = False
    os_error: tuple[int, str, str | None] | None = None
    """The `errno`, `strerror` and `filename` of an `OSError`."""

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        if isinstance(error, RunError):
            return error.failure
        is_bad_input = isinstance(error, InputError)
        message = str(error) if is_bad_input else f"{type(error).__name__}: {error}"
        is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        os_error = None
        if isinstance(error, OSError) and isinstance(error.errno, int):
            os_error = error.errno, str(error.strerror), None if error.filename is None else str(error.filename)
        return cls(message, "".join(traceback.format_exception(error)), is_bad_input, is_disk_full, os_error)

    @classmethod
    def from_exit_code(cls, exit_code: int) -> Failure:
        if exit_code < 0:
            return cls(f"The run's process was killed by signal {-exit_code}, perhaps for lack of memory.")
        return cls(f"The run's process exited with {exit_code}.")

    def to_exception(self) -> Exception:
        """Return the exception to raise in the parent of the process that failed."""
        if self.is_bad_input:
            return InputError(self.message)
        if self.os_error:
            error = OSError(*self.os_error)
            error.add_note(self.trace)
            return error
        return RunError(self)

    def record(self, run: Planned) -> Result:
        """Leave it in the run's folder, until the run is tried again."""
        result = Result(method=run.entry.name, seed=run.seed, sweep=run.sweep, error=self.message, out=run.folder)
        stored = result.model_dump(mode="json", include={"method", "seed", "sweep", "error"})
        run.folder.mkdir(parents=True, exist_ok=True)
        with replacing(run.folder / FAILURE) as draft:
            draft.write_text(json.dumps(stored | {"traceback": self.trace.splitlines()}, indent=1), encoding="utf-8")
        return result
