"""A rehearsal's processes, with a certificate and a port for each. They are forked, so they start with the scenario."""

import ctypes
import mmap
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from torch import Tensor

from fleetlearn.experiment.failures import Failure
from fleetlearn.forking import start_forked_process
from fleetlearn.learning.global_generators import seed_generators
from fleetlearn.live.authority import Authority
from fleetlearn.live.credentials import CLOUD, ROADSIDE, VEHICLE
from fleetlearn.live.sockets import bound
from fleetlearn.rehearsal.cues import say
from fleetlearn.rehearsal.pace import PacedLoop
from fleetlearn.rehearsal.player import Part, Player
from fleetlearn.runtime.loop import first_cause
from fleetlearn.sim.fleet import Services
from fleetlearn.sim.simulation import Setup
from fleetlearn.streams import stream

_CERTIFICATE_DAYS = 30


@dataclass(frozen=True)
class Cast:
    pipes: list[Connection]
    clock: ctypes.c_double
    shown_weights: Tensor


@contextmanager
def assembled(setup: Setup, services: Services, cores: int) -> Iterator[Cast]:
    weights = services.trainer.weights
    shown = torch.frombuffer(mmap.mmap(-1, weights.nbytes), dtype=weights.dtype).view(weights.shape)
    cast = Cast([], ctypes.c_double.from_buffer(mmap.mmap(-1, 8)), shown)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleetlearn-rehearsal-")))
        authority = Authority.found(folder / "authority")
        listeners = [stack.enter_context(bound(("127.0.0.1", 0), "rehearse")) for _ in setup.nodes]
        for number in range(len(setup.nodes)):
            role = CLOUD if number == services.cloud else ROADSIDE if number in setup.movement.units else VEHICLE
            authority.issue(f"node-{number}", number, role, _CERTIFICATE_DAYS, folder / str(number))
            ours, theirs = multiprocessing.Pipe()
            cast.pipes.append(stack.enter_context(ours))
            part = Part(number, setup, services, folder / str(number), listeners, theirs, shown[number])
            with theirs:
                stack.callback(_dismiss, start_forked_process(partial(_perform, part, cast, cores), daemon=True))
        yield cast


def _dismiss(process: BaseProcess) -> None:
    process.kill()
    process.join()


def _perform(part: Part, cast: Cast, cores: int) -> None:
    for pipe in cast.pipes:
        pipe.close()  # so that each node sees its pipe end if the conductor dies
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    seed_generators(int(stream(part.setup.seed, "global generators", part.number).integers(2**63)))
    loop = PacedLoop(cast.clock)

    async def main() -> None:
        try:
            await Player(part, loop).play()
        except (Exception, BaseExceptionGroup) as error:
            with suppress(ConnectionError):
                say(part.pipe, "failed", asdict(Failure.of(first_cause(error))))
        finally:
            os._exit(0)  # it keeps nothing, and its clock will not run for an orderly end

    loop.run(main())
