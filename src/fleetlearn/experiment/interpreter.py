"""Executing runs in a new Python interpreter, for a process that can no longer fork."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from multiprocessing.connection import Connection

from fleetlearn.experiment.failures import Failure
from fleetlearn.experiment.local_runs import OnExit, RunRequest, run_locally
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.processes import TERMINATION_TIMEOUT_S
from fleetlearn.experiment.relay import Relay, receive_message
from fleetlearn.experiment.request_transfer import deserialise_request, serialise_request
from fleetlearn.forking import exit_with_parent
from fleetlearn.progress import Progress

# Unlike multiprocessing's spawn, this does not import the caller's __main__, which may have no main guard.
_BOOTSTRAP = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[3:]
from {__name__} import serve_request
serve_request(int(sys.argv[1]), int(sys.argv[2]))
"""


class TransferError(Exception):
    """The request could not be pickled or unpickled, and no run has started."""


def run_in_new_interpreter(request: RunRequest, progress: Progress, on_exit: OnExit) -> None:
    """As `run_locally`. The callbacks and log handlers are called in this process."""
    try:
        payload = serialise_request(request)
    except Exception as error:
        raise TransferError(Failure.of(error).message) from error
    connection, child_connection = multiprocessing.Pipe()
    with connection:
        with child_connection:
            process = _start_interpreter(child_connection.fileno())
        try:
            with suppress(ConnectionError):  # the child has exited, which is reported below
                connection.send_bytes(payload)
            del payload
            _handle_messages(connection, request, progress, on_exit)
            if exit_code := process.wait():
                raise Failure.from_exit_code(exit_code).to_exception()
        finally:
            _stop_interpreter(process)


def _start_interpreter(descriptor: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, str(os.getpid()), str(descriptor), *map(str, sys.path)],
        stdin=subprocess.DEVNULL,
        stdout=2,
        pass_fds=[descriptor],
        # With this, torch.cuda.is_available() in a user's module does not initialise the driver.
        env={"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **os.environ},
    )


def _stop_interpreter(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(2 * TERMINATION_TIMEOUT_S)  # it first waits for its own children
    finally:
        process.kill()
        process.wait()


def _handle_messages(connection: Connection, request: RunRequest, progress: Progress, on_exit: OnExit) -> None:
    while (message := receive_message(connection)) is not None:
        match message:
            case ["progress", label, fraction]:
                progress(label, fraction)
            case ["exit", index, fields]:
                on_exit(request.runs[index], Failure(**fields) if fields else None)
            case ["transfer_error", text]:
                raise TransferError(text)
            case ["error", fields]:
                raise Failure(**fields).to_exception()


def serve_request(parent_pid: int, descriptor: int) -> None:
    """The new interpreter's entry point."""
    exit_with_parent(parent_pid)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    relay = Relay(connection)
    relay.capture_logging()
    try:
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            _execute_request(connection, relay)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent sends it in response to an error
    except KeyboardInterrupt:
        sys.exit(1)
    except TransferError as error:
        relay.send("transfer_error", str(error))
    except (Exception, SystemExit) as error:
        relay.send("error", asdict(Failure.of(error)))


def _execute_request(connection: Connection, relay: Relay) -> None:
    try:
        request = deserialise_request(connection.recv_bytes())
    except Exception as error:
        raise TransferError(Failure.of(error).message) from error
    indices = {run.folder: index for index, run in enumerate(request.runs)}

    def send_exit(run: Planned, failure: Failure | None) -> None:
        relay.send("exit", indices[run.folder], asdict(failure) if failure else None)

    run_locally(request, lambda label, fraction: relay.send("progress", label, float(fraction)), send_exit)
