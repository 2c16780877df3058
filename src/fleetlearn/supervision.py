"""Child programs that do not outlive this process, even if it is killed."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# A separate process, because a child inside a long native call runs neither threads nor signal handlers.
# Its standard input ends when this process does. The last line is the running child's pid, or 0.
_SUPERVISOR = """
import sys
pid = int(["0", *sys.stdin.read().split()][-1])
import contextlib, os, shutil, signal, time
if pid:
    with contextlib.suppress(OSError):
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    time.sleep(0.2)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class Supervisor:
    def __init__(self, directory: Path, process: subprocess.Popen[bytes]) -> None:
        self.directory, self._process = directory, process

    @contextmanager
    def start_child(self, command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[str]]:
        """Yield a `Popen` in text mode. On exit, wait for it, or kill it after an exception."""
        try:
            with subprocess.Popen(command, stdin=subprocess.DEVNULL, text=True, errors="replace", **options) as child:
                try:
                    self._send_pid(child.pid)
                    yield child
                except BaseException:
                    child.kill()
                    raise
        finally:
            self._send_pid(0)

    def _send_pid(self, pid: int) -> None:
        assert self._process.stdin
        self._process.stdin.write(b"%d\n" % pid)


@contextmanager
def supervise() -> Iterator[Supervisor]:
    """If this process dies inside the context, the supervisor kills its child and removes its temporary `directory`."""
    with (
        tempfile.TemporaryDirectory(prefix="fleetlearn-") as directory,
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SUPERVISOR, directory],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that it survives a signal to this process group
        ) as process,
    ):
        try:
            yield Supervisor(Path(directory), process)
        finally:
            process.kill()


def run_supervised(command: Sequence[str | Path], environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    """As `subprocess.run` with captured text output."""
    with (
        supervise() as supervisor,
        supervisor.start_child(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child,
    ):
        output, error_output = child.communicate()
    return subprocess.CompletedProcess(command, child.returncode, output, error_output)
