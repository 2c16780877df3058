"""Making the runs that a folder lacks. Under one seed, all methods meet the same traffic, data and weights."""

import errno
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from fleetlearn.errors import InputError
from fleetlearn.experiment.drafts import drafting
from fleetlearn.experiment.execution import Execution
from fleetlearn.experiment.failures import Failure
from fleetlearn.experiment.folder import RESULT, is_run, read_dependencies, read_run, write_result
from fleetlearn.experiment.interpreter import TransferError, run_in_new_interpreter
from fleetlearn.experiment.local_runs import RunRequest, run_locally
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.ray_settings import ray_configured
from fleetlearn.experiment.results import Result
from fleetlearn.experiment.run import Checkpoints, write_scenario
from fleetlearn.forking import can_fork
from fleetlearn.learning.device import chosen_device
from fleetlearn.learning.workers import available_cores
from fleetlearn.progress import Progress
from fleetlearn.sim.simulation import Simulation

log = logging.getLogger(__name__)


class Comparison:
    def __init__(self, runs: Sequence[Planned], progress: Progress, score: str | None, is_single_run: bool) -> None:
        """With `is_single_run`, a failure is raised instead of being stored as a result."""
        self._is_single_run = is_single_run
        self._runs, self._progress, self._score = runs, progress, score
        self._failures: dict[Path, tuple[Failure, Result]] = {}
        missing = [run for run in runs if not is_run(run.folder)]
        if stored := [run for run in runs if is_run(run.folder)]:
            log.warning("%d of these %d runs are stored already, and are not made again.", len(stored), len(runs))
        # A sweep over one method's setting leaves the other methods' runs all the same.
        self._first = {(run.identity, run.seed): run for run in [*missing[::-1], *stored]}
        self._twins = [run for run in missing if self._first[run.identity, run.seed] is not run]
        self._missing = [run for run in missing if self._first[run.identity, run.seed] is run]

    def make(self, how: Execution, runtime: type[Simulation] | None = None) -> list[Result]:
        jobs = how.jobs or available_cores()
        if how.ray:
            self._run_on_ray(None if how.ray is True else how.ray, jobs)
        else:
            self._run_on_this_host(jobs, Checkpoints(how.checkpoint_s, how.resume), runtime or Simulation)
        return self._results()

    def _run_on_this_host(self, jobs: int, checkpoints: Checkpoints, runtime: type[Simulation]) -> None:
        runs_by_device: dict[str, list[Planned]] = {}
        for run in self._missing:
            runs_by_device.setdefault(chosen_device(run.scenario.training.device), []).append(run)
        has_stored_runs = len(self._missing) + len(self._twins) < len(self._runs)
        for index, device in enumerate(sorted(runs_by_device)):  # "cpu" first, because CUDA prevents later forks
            request = RunRequest(
                runs_by_device[device],
                device,
                jobs,
                checkpoints,
                runtime,
                self._score,
                has_seed_labels=len({run.seed for run in self._runs}) > 1,
                is_single_run=self._is_single_run,
                is_fail_fast=index == 0 and not has_stored_runs,
            )
            self._execute_request(request)

    def _execute_request(self, request: RunRequest) -> None:
        fallback_reason = ""
        if request.needs_processes and not can_fork():
            try:
                run_in_new_interpreter(request, self._progress, self._end)
            except TransferError as error:
                fallback_reason = str(error)
            else:
                return
        run_locally(request, self._progress, self._end, fallback_reason)

    def _run_on_ray(self, address: str | None, jobs: int) -> None:
        address = None if address == "local" else address  # Ray's own word for a new cluster
        with ray_configured(is_local=address is None):
            from fleetlearn.experiment.cluster import run_on_cluster

            if self._missing:
                run_on_cluster(self._missing, address, jobs, self._progress, self._end)

    def _results(self) -> list[Result]:
        """In the order of the plan. If every run failed for its input, that is an error."""
        for run in self._twins:
            first = self._first[run.identity, run.seed]
            if first.folder in self._failures:
                self._end(run, self._failures[first.folder][0])
            else:
                _copy(first, run)
        failures = [failure for failure, _ in self._failures.values()]
        if len(failures) == len(self._runs) and all(failure.is_bad_input for failure in failures):
            raise InputError(failures[0].message)
        return [
            self._failures[run.folder][1] if run.folder in self._failures else read_run(run.folder).result
            for run in self._runs
        ]

    def _end(self, run: Planned, failure: Failure | None) -> None:
        if failure and failure.is_disk_full:
            raise OSError(errno.ENOSPC, "The disk is full. Make room, and run the same command again", str(run.folder))
        if failure:
            log.warning("%s, seed %d, failed: %s", run.label, run.seed, failure.message)
            self._failures[run.folder] = failure, failure.record(run)


def _copy(first: Planned, twin: Planned) -> None:
    stored = read_run(first.folder)
    with drafting(twin.folder) as draft:
        shutil.copytree(first.folder, draft, ignore=shutil.ignore_patterns(RESULT, ".*"), dirs_exist_ok=True)
        write_scenario(draft, twin, stored.scenario["world"].get("vehicles", 0))
        result = stored.result.model_copy(update={"sweep": twin.sweep})
        write_result(draft, result, twin.identity, read_dependencies(first.folder))
