"""The peers' configurations, and the processes that run them. These persist across jobs, idle between requests."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from peer import RESPONSE_PREFIX

DIRECTORY, CORE_COUNT = Path(__file__).parent, len(os.sched_getaffinity(0))
PEERS = ("plain", "pfl", "BlazeFL", "Flower")
# Ray probes the network as it starts, so it gets a namespace with only loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join([str(DIRECTORY), *filter(None, [os.environ.get("PYTHONPATH")])]),
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={256 << 20}",
}


class Timing(NamedTuple):
    seconds: float
    score: float


class PeerError(Exception):
    """A peer exited or timed out."""


class Runner:
    """One configuration of a peer. Its processes start at the first request."""

    def __init__(self, peer: str, label: str, command: list[str], thread_count: int = 1, rank_count: int = 1) -> None:
        self.peer, self.label, self.name = peer, label, f"{peer}, {label}"
        self._command, self._thread_count, self._rank_count = command, thread_count, rank_count
        self._processes: list[subprocess.Popen[str]] = []

    def time_job(self, path: Path, round_count: int, timeout_s: float) -> Timing:
        if not self._processes:
            self._start_processes(Path(tempfile.mkdtemp(dir=path.parent)))
        request = json.dumps({"path": str(path), "round_count": round_count, "thread_count": self._thread_count})
        timer = threading.Timer(timeout_s, self._kill_processes)
        timer.start()
        try:
            with suppress(BrokenPipeError):
                for process in self._processes:
                    print(request, file=process.stdin, flush=True)
            for line in self._processes[0].stdout or ():
                if line.startswith(RESPONSE_PREFIX):
                    if self.peer == "Flower":  # Ray uses CPU time while idle.
                        self.stop_processes(timeout_s=30)
                    return Timing(**json.loads(line.removeprefix(RESPONSE_PREFIX)))
            reason = f"timed out after {timeout_s} s" if timer.finished.wait(0.1) else "exited"
        finally:
            timer.cancel()
        self.stop_processes(timeout_s=1)
        raise PeerError(f"{reason}; its log ends:\n{self._log_path.read_text(errors='replace')[-1000:]}")

    def stop_processes(self, timeout_s: float = 5) -> None:
        """Close standard input, and kill the processes that are still running after `timeout_s`."""
        for process in self._processes:
            with suppress(BrokenPipeError):
                assert process.stdin
                process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            for process in self._processes:
                process.wait(timeout_s)
        self._kill_processes()
        self._processes = []

    def _start_processes(self, directory: Path) -> None:
        self._log_path = directory / "log"
        group = {"WORLD_SIZE": str(self._rank_count), "RENDEZVOUS_URL": (directory / "rendezvous").as_uri()}
        with self._log_path.open("a") as log:
            self._processes = [
                subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=log if rank else subprocess.PIPE,
                    stderr=log,
                    text=True,
                    env=os.environ | ENVIRONMENT | group | {"RANK": str(rank)},
                    process_group=0,
                )
                for rank in range(self._rank_count)
            ]

    def _kill_processes(self) -> None:
        for process in self._processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def create_runners(device: str, peers_python: str, process_counts: list[int]) -> list[Runner]:
    """Return every configuration of every peer that runs on `device`."""
    plain, pfl = [sys.executable, f"{DIRECTORY}/plain.py"], [peers_python, f"{DIRECTORY}/with_pfl.py"]
    blazefl = [sys.executable, f"{DIRECTORY}/with_blazefl.py"]
    runners = []
    for count in sorted({1, CORE_COUNT}) if device == "cpu" else [1]:
        runners += [Runner("plain", f"threads={count}", plain, count), Runner("pfl", f"threads={count}", pfl, count)]
    for count in [CORE_COUNT] if device == "cpu" else [1, 4]:
        runners.append(Runner("BlazeFL", f"threads={count}", [*blazefl, "threads", str(count), device]))
    for count in process_counts:
        runners.append(Runner("pfl", f"processes={count}", pfl, rank_count=count))
        runners.append(Runner("BlazeFL", f"processes={count}", [*blazefl, "processes", str(count), device]))
    if device == "cpu":
        flower = [*ISOLATED, peers_python, f"{DIRECTORY}/with_flower.py"]
        return runners + [Runner("Flower", f"actors={CORE_COUNT // n}", flower, n) for n in sorted({1, CORE_COUNT})]
    count = process_counts[0]  # BlazeFL's default transport, which needs no CUDA IPC
    return [*runners, Runner("BlazeFL", f"processes={count} via host", [*blazefl, "processes", str(count), "cpu"])]
