"""Where and how runs are made, as opposed to which."""

import math
from dataclasses import dataclass

from fleetlearn.errors import InputError

MAX_JOBS = 1024


@dataclass(frozen=True)
class Execution:
    jobs: int | None
    """Cores to use, or all."""
    resume: bool
    checkpoint_s: float = math.inf
    ray: bool | str = False
    """True for a local cluster, or the address of one."""
    rerun_changed: bool = False
    """If True, archive and rerun the stored runs whose files or library versions have changed."""

    def __post_init__(self) -> None:
        if self.ray and self.resume:
            raise InputError("--resume: a cluster's runs keep no checkpoints. Finished runs are skipped without it.")
        if self.jobs is not None and not 1 <= self.jobs <= MAX_JOBS:
            raise InputError(f"--jobs: give a number of cores from 1 to {MAX_JOBS}.")
        if not self.checkpoint_s >= 0:
            raise InputError("--checkpoint-s: give a number of seconds from 0 up.")
