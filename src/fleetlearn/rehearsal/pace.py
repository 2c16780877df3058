"""A node's event loop on the conductor's clock, which moves only while every node waits."""

import selectors
from collections.abc import Callable
from ctypes import c_double
from typing import Any

from fleetlearn.runtime.loop import SimulatedLoop


class _Selector(selectors.DefaultSelector):
    before_waiting: Callable[[float | None], None]

    def select(self, timeout: float | None = None) -> list[Any]:
        if (events := super().select(0)) or timeout == 0:
            return events
        self.before_waiting(timeout)
        return super().select(None)


class PacedLoop(SimulatedLoop):
    def __init__(self, clock: c_double) -> None:
        """The `clock` is in memory that all the processes share, so a peer's frame never finds a node in the past."""
        self.when_idle: Callable[[float | None], None] = lambda _wake_s: None
        """Told when its next timer is due, whenever the loop has nothing to do."""
        self._clock, self._read_s = clock, 0.0
        selector = _Selector()
        selector.before_waiting = lambda timeout: self.when_idle(timeout and round(self._read_s + timeout, 9))
        super().__init__(selector)

    def time(self) -> float:
        self._read_s = self._clock.value  # the loop's time-out counts from its last look, and the clock may have moved
        return self._read_s
