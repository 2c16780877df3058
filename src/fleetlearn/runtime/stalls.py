"""Detecting a method that loops without letting simulated time pass."""

import time

from fleetlearn.errors import InputError

MAX_CALLS_AT_ONE_INSTANT = 1_000_000
STALL_TIMEOUT_S = 5.0
MIN_STALLED_CALLS = 2000
_CALLS_PER_PEER = 20
_UNTIMED_CALLS = 100


class Stall(BaseException):
    """Not an `Exception`, so that a retry loop in the method cannot catch it."""

    def to_input_error(self) -> InputError:
        return InputError(str(self))


class StallDetector:
    """Counts one node's calls at the current instant.

    A finite computation may make many calls or take long. The node has stalled if it does both without new input.
    """

    def __init__(self, node_id: int, node_count: int, stalls: list[Stall]) -> None:
        """The nodes of one event loop share `stalls`, so that only the first waits for the timeout."""
        self._node_id, self._stalls = node_id, stalls
        self._min_stalled_calls = MIN_STALLED_CALLS + _CALLS_PER_PEER * node_count
        self._time_s, self._started_s = -1.0, 0.0
        self._call_count = self._repeat_count = 0
        self._input_keys: set[int] = set()

    def count_call(self, time_s: float) -> None:
        """Raise `Stall` if the node has stalled at the simulated `time_s`."""
        if time_s != self._time_s:
            self._time_s, self._call_count, self._repeat_count = time_s, 0, 0
            self._input_keys.clear()
        self._call_count += 1
        self._repeat_count += 1
        if self._repeat_count == _UNTIMED_CALLS:
            self._started_s = time.monotonic()
        elif self._repeat_count > _UNTIMED_CALLS and (self._stalls or self._has_timed_out()):
            self._raise_stall()
        if self._call_count > MAX_CALLS_AT_ONE_INSTANT:
            self._raise_stall()

    def record_input(self, key: int | None = None) -> None:
        """Restart the timeout, unless an input with this `key` was already recorded at this instant."""
        if key not in self._input_keys:
            self._repeat_count = 0
            if key is not None:
                self._input_keys.add(key)

    def _has_timed_out(self) -> bool:
        return self._repeat_count > self._min_stalled_calls and time.monotonic() - self._started_s > STALL_TIMEOUT_S

    def _raise_stall(self) -> None:
        self._stalls.append(
            Stall(
                f"The method on node {self._node_id} keeps working at {self._time_s:g} s and never lets time pass. "
                "Have each of its loops await asyncio.sleep(seconds), node.train or node.send."
            )
        )
        raise Stall(*self._stalls[0].args)
