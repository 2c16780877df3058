"""What a runtime lends to each of its nodes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from fleetlearn.learning.trainer import FleetTrainer
from fleetlearn.protocol.messages import Tariff
from fleetlearn.radio.model import Radio
from fleetlearn.runtime.ledger import Ledger
from fleetlearn.runtime.loop import Loop
from fleetlearn.runtime.measurements import Measurements


class Computer(Protocol):
    def submit[Result](self, job: Callable[[], Result]) -> Awaitable[Result]:
        """Do long work on a copy of a model."""


@dataclass(frozen=True)
class Host:
    loop: Loop
    trainer: FleetTrainer
    compute: Computer
    radio: Radio
    tariff: Tariff
    cloud: int | None
    measurements: Measurements
    ledger: Ledger
    seed: int
