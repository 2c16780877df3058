"""A device's event loop."""

import time

from fleetlearn.runtime.loop import Loop

_MOST_DRIFT_S = 2.0


class WallLoop(Loop):
    """Its time is Unix time, on which a fleet's rounds agree. It moves as the monotonic clock does."""

    def __init__(self) -> None:
        self._offset_s = time.time() - time.monotonic()
        super().__init__()

    def time(self) -> float:
        return time.monotonic() + self._offset_s

    def follow_the_clock(self) -> None:
        drift_s = time.time() - self.time()
        if drift_s < -_MOST_DRIFT_S:
            raise OSError(f"The system clock went back by {-drift_s:.0f} s. Start the node again.")
        if drift_s > _MOST_DRIFT_S:
            self._offset_s += drift_s
