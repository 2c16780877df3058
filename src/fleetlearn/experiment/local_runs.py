"""Executing runs in this process or its forked children."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fleetlearn.accelerators import has_accelerator
from fleetlearn.errors import InputError, suggestion
from fleetlearn.experiment import memory
from fleetlearn.experiment.failures import Failure
from fleetlearn.experiment.isolation import defer_changes
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.processes import Processes
from fleetlearn.experiment.run import Checkpoints, execute, prepare
from fleetlearn.experiment.setup import make_setup
from fleetlearn.forking import can_fork, find_fork_blocker
from fleetlearn.learning.workers import Workers
from fleetlearn.progress import Progress
from fleetlearn.sim.simulation import Setup, Simulation

type OnExit = Callable[[Planned, Failure | None], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRequest:
    runs: Sequence[Planned]
    device: str
    """That of all `runs`: "cpu" or "cuda"."""
    jobs: int
    checkpoints: Checkpoints
    runtime: type[Simulation]
    score: str | None
    has_seed_labels: bool
    is_single_run: bool
    """If True, any failure is raised instead of reported."""
    is_fail_fast: bool
    """If True, an error in preparing the first scenario and seed is raised, since nothing has run yet."""

    @property
    def is_rehearsal(self) -> bool:
        return self.runtime is not Simulation

    @property
    def needs_processes(self) -> bool:
        return sys.platform == "linux" and self.device == "cpu" and (self.jobs > 1 or self.is_rehearsal)


def allocate_workers(run_count: int, core_count: int) -> list[int]:
    """Return each run's worker count: 1, except that the runs of a last partial wave divide all cores among them."""
    last_wave_size = run_count % core_count
    last_wave = [(core_count + index) // last_wave_size for index in range(last_wave_size)]
    return [1] * (run_count - last_wave_size) + last_wave[::-1]


def run_locally(request: RunRequest, progress: Progress, on_exit: OnExit, fallback_reason: str = "") -> None:
    """Call `on_exit` for each run. `fallback_reason` says why the runs were not passed to a new interpreter."""
    available_bytes = memory.available_bytes()
    is_concurrent = min(request.jobs, len(request.runs)) > 1
    # With an accelerator, one backward pass in this process would prevent all later forks. jobs=1 stays in it anyway.
    prefers_child = request.needs_processes and can_fork() and (is_concurrent or has_accelerator())
    worker_counts, has_warned = allocate_workers(len(request.runs), request.jobs), False

    def handle_exit(run: Planned, failure: Failure | None) -> None:
        if failure and request.is_single_run:
            raise failure.to_exception()
        on_exit(run, failure)

    with defer_changes(), Processes(request.jobs, available_bytes) as processes:
        for index, run, setup, class_names in _prepare_runs(request, available_bytes, progress, on_exit):
            work = partial(_execute_run, request, run, setup, class_names)
            run_progress = partial(progress, run.label + f", seed {run.seed}" * request.has_seed_labels)
            blocker = find_fork_blocker()  # checked for each run, because a user's task function may call backward
            if prefers_child and not blocker:
                work = partial(work, worker_counts[index])
                processes.start(work, memory.needed_bytes(setup), run_progress, partial(handle_exit, run))
                continue
            is_degraded = bool(blocker) and request.needs_processes
            if is_degraded and not has_warned:
                _report_fallback(request, f"this process cannot fork, because {blocker}", fallback_reason)
                has_warned = True
            processes.join()
            try:
                work(1 if is_degraded else request.jobs, run_progress)
            except (Exception, SystemExit) as error:
                if request.is_single_run:
                    raise
                on_exit(run, Failure.of(error))
            else:
                on_exit(run, None)
            gc.collect()  # a simulation has reference cycles, and the next run's gc.freeze would exempt them


def _report_fallback(request: RunRequest, problem: str, fallback_reason: str) -> None:
    if fallback_reason:
        detail = f"A new interpreter cannot receive the run's Python objects ({fallback_reason})."
        hint = "Make them picklable, or give them as file.py:name."
    else:
        detail = "That happened while the scenario's own code was imported or built the task."
        hint = "Do that work beforehand, and load its result with task.weights."
    if request.is_rehearsal:
        raise InputError(f"rehearse needs a process for each node, but {problem}. {detail} {hint}")
    log.warning("Runs execute one at a time on one core: %s. %s %s", problem, detail, hint)


def _execute_run(
    request: RunRequest,
    run: Planned,
    setup: Setup,
    class_names: Sequence[str],
    worker_count: int,
    progress: Callable[[float], None],
) -> None:
    with Workers(worker_count) as workers:
        execute(run, setup, class_names, request.checkpoints, workers, progress, request.runtime)


def _prepare_runs(
    request: RunRequest, available_bytes: float, progress: Progress, on_exit: OnExit
) -> Iterator[tuple[int, Planned, Setup, Sequence[str]]]:
    """Yield each valid run with its index in the start order, its setup and its class names.

    Under one scenario and seed, all methods share the traffic, the data and the initial weights.
    """
    batches: dict[tuple[str, int], list[Planned]] = {}
    for run in request.runs:
        batches.setdefault((run.identity.scenario, run.seed), []).append(run)
    end_index = 0
    for batch in batches.values():
        start_index, end_index = end_index, end_index + len(batch)
        should_raise = request.is_single_run or (request.is_fail_fast and start_index == 0)
        try:
            movement, task = prepare(batch[0].scenario, batch[0].seed, progress)
        except Exception as error:
            if should_raise:
                raise
            for run in batch:
                on_exit(run, Failure.of(error))
            continue
        if request.score not in (None, *(scores := ["loss", *task.problem.metrics])):
            raise InputError(f"--score: the task has no {request.score}. {suggestion(str(request.score), scores)}")
        prepared = []
        for index, run in enumerate(batch, start_index):
            try:
                setup = make_setup(run.scenario, run.entry, run.seed, movement, task)
                memory.check_fits(setup, available_bytes)
                prepared.append((index, run, setup, task.class_names))
            except InputError as error:
                if should_raise:
                    raise
                on_exit(run, Failure.of(error))
        yield from prepared
