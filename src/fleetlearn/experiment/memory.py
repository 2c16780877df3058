"""How much memory a run needs, and how much there is."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from fleetlearn.errors import InputError
from fleetlearn.learning.device import chosen_device
from fleetlearn.sim.simulation import Setup

_BESIDES_BYTES = 500_000_000


def needed_bytes(setup: Setup) -> int:
    """The fleet's weights and optimiser state, a model that each node is sending and one received, and room to work."""
    model_bytes = sum(weight.nbytes for weight in setup.problem.model.parameters() if weight.requires_grad)
    return len(setup.nodes) * (setup.training.model_copies + 2) * model_bytes + _BESIDES_BYTES


def available_bytes() -> float:
    """What is free now, within a container's limit."""
    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    with suppress(OSError):
        found += [1024 * int(kib) for kib in re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            found.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(found)


def check_fits(setup: Setup, available: float) -> None:
    if chosen_device(setup.training.device) == "cuda":
        available = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    if (needed := needed_bytes(setup)) > available:
        raise InputError(
            f"The models of {len(setup.nodes):,} nodes need about {needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB "
            "is free. Lower world.vehicles, or use a smaller model."
        )
