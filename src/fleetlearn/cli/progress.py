"""What standard error shows while a command works."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from rich import progress
from rich.console import Console

from fleetlearn.progress import Progress

_LOG_EVERY_S = 15
_FINISHED_BARS = 8


@contextmanager
def working() -> Iterator[Progress]:
    """Bars on a terminal, and a line now and then in a log. What users' code prints goes there too."""
    console = Console(stderr=True)
    with _output_to_stderr():
        if not console.is_terminal:
            yield _Lines()
            return
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        with progress.Progress(*columns, console=console, refresh_per_second=4) as bars:
            tasks: dict[str, progress.TaskID] = {}

            def show(work: str, done: float) -> None:
                if work not in tasks:
                    for finished in [task for task in bars.tasks if task.finished][:-_FINISHED_BARS]:
                        bars.remove_task(tasks.pop(finished.description))
                    tasks[work] = bars.add_task(work, total=1)
                elif done < next(task.completed for task in bars.tasks if task.id == tasks[work]):
                    bars.reset(tasks[work])  # the same work again, for another seed
                bars.update(tasks[work], completed=done)

            yield show


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """The descriptor too, for native code and child processes."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


class _Lines:
    def __init__(self) -> None:
        self._started: dict[str, float] = {}
        self._shown = time.monotonic()

    def __call__(self, work: str, done: float) -> None:
        now = time.monotonic()
        spent_s = now - self._started.setdefault(work, now)
        if done >= 1:
            del self._started[work]
            if spent_s > 0:
                print(f"{work}: done in {spent_s:.1f} s", file=sys.stderr)
        elif done > 0 and min(spent_s, now - self._shown) > _LOG_EVERY_S:
            self._shown = now
            print(f"{work}: {done:.0%}, about {spent_s * (1 - done) / done:.0f} s left", file=sys.stderr)
