"""Concurrent runs, each in a forked process, so that a crash in one does not affect the others."""

import multiprocessing
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import TracebackType

from fleetlearn.experiment.failures import Failure
from fleetlearn.experiment.relay import Relay, receive_message
from fleetlearn.forking import start_forked_process

type Work = Callable[[Callable[[float], None]], None]
"""A run, given its progress callback."""

TERMINATION_TIMEOUT_S = 10


@dataclass
class _Child:
    process: BaseProcess
    memory_bytes: int
    progress: Callable[[float], None]
    on_exit: Callable[[Failure | None], None]
    failure: Failure | None = None


class Processes:
    """A context manager that waits for all children or, after an error, terminates them."""

    def __init__(self, max_process_count: int, memory_bytes: float) -> None:
        self._max_process_count, self._memory_bytes = max_process_count, memory_bytes
        self._children: dict[Connection, _Child] = {}

    def __enter__(self) -> Processes:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if not error_type:
                self.join()
        finally:
            for child in self._children.values():
                child.process.terminate()
            for child in self._children.values():
                child.process.join(TERMINATION_TIMEOUT_S)
                child.process.kill()

    def start(
        self,
        work: Work,
        memory_bytes: int,
        progress: Callable[[float], None],
        on_exit: Callable[[Failure | None], None],
    ) -> None:
        """Block until a core and `memory_bytes` are free, and then fork a child for `work`."""
        while self._children and (
            len(self._children) >= self._max_process_count
            or memory_bytes + sum(child.memory_bytes for child in self._children.values()) > self._memory_bytes
        ):
            self._handle_messages()
        reader, writer = multiprocessing.Pipe(duplex=False)
        with writer:
            process = start_forked_process(partial(_run_child, work, writer), daemon=False)
            self._children[reader] = _Child(process, memory_bytes, progress, on_exit)

    def join(self) -> None:
        """Block until all children have exited."""
        while self._children:
            self._handle_messages()

    def _handle_messages(self) -> None:
        for reader in wait(list(self._children)):
            assert isinstance(reader, Connection)
            child = self._children[reader]
            match receive_message(reader):
                case ["progress", fraction]:
                    child.progress(fraction)
                case ["failure", fields]:
                    child.failure = Failure(**fields)
                case None:
                    child.process.join()
                    del self._children[reader]
                    reader.close()
                    exit_code = child.process.exitcode
                    child.on_exit(child.failure or (Failure.from_exit_code(exit_code) if exit_code else None))


def _run_child(work: Work, writer: Connection) -> None:
    relay = Relay(writer)
    relay.capture_logging()
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        work(partial(relay.send, "progress"))
    except KeyboardInterrupt:
        sys.exit(1)
    except (Exception, SystemExit) as error:
        relay.send("failure", asdict(Failure.of(error)))
