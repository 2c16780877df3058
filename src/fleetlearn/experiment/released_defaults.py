"""Continuing a directory of release 0.1.0 whose methods had default settings that have since changed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fleetlearn.errors import InputError
from fleetlearn.experiment.drafts import CHECKPOINT, DRAFT
from fleetlearn.experiment.folder import is_run, read_dependencies, read_run
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.reuse import has_released_defaults
from fleetlearn.files import visible
from fleetlearn.sim import checkpoint

log = logging.getLogger(__name__)


def apply_released_defaults(runs: Sequence[Planned], resume: bool) -> list[Planned]:
    """Return `runs`, with the release's defaults for each method whose stored runs or checkpoints have those."""
    output_directory = runs[0].output_directory
    if not any(run.released for run in runs) or not output_directory.is_dir():
        return list(runs)
    hashes = set(_list_released_hashes(output_directory, resume))
    names = {
        run.entry.name
        for run in runs
        if run.released and hashes & {run.released.identity.method, run.released.identity.method_family}
    }
    for name in sorted(names):
        message = "%s keeps the default settings of release 0.1.0, as in %s. Add --rerun-changed for the current ones."
        log.warning(message, name, output_directory)
    return [
        replace(run, **run.released._asdict(), has_released_defaults=True)
        if run.released and run.entry.name in names
        else run
        for run in runs
    ]


def _list_released_hashes(output_directory: Path, resume: bool) -> Iterator[str]:
    """Yield the method hashes of the runs and, with `resume`, the checkpoints that have the release's defaults."""
    for path in (output_directory, *visible(output_directory)):
        with suppress(InputError):  # a damaged run is reported later
            if is_run(path):
                identity = read_run(path).identity
                yield from [identity.method_family] * has_released_defaults(read_dependencies(path))
            elif resume and (path / DRAFT / CHECKPOINT).is_file():
                notes = checkpoint.notes(path / DRAFT / CHECKPOINT)
                yield from [notes["run"][1]] * has_released_defaults(notes.get("dependencies"))
