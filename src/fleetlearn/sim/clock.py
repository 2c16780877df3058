"""An asyncio event loop whose time jumps to the next thing that is due.

Methods use plain asyncio: sleeps, time-outs, queues and task groups all follow this clock. It keeps its own timers,
since asyncio's compare in Python and poll for input between any two, which took a fifth of a large fleet's time.
"""

import asyncio
import concurrent.futures
import itertools
import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context
from heapq import heapify, heappop, heappush
from typing import Any

from fleetlearn.errors import InputError
from fleetlearn.runtime.loop import SimulatedLoop, resolve

MAX_TURNS_AT_ONE_INSTANT = 200_000
_WRAP_FUTURE_CODE = asyncio.wrap_future.__code__
_TICK_S = 1e-9
_LEAST_TIMERS_TO_SWEEP = 1024


class VirtualLoop(SimulatedLoop):
    repeats_interrupts = True
    _ready: deque[asyncio.Handle]

    def __init__(self) -> None:
        super().__init__()
        self.max_time_s = math.inf
        """A task that is still waiting at this time has ignored its cancellation."""
        self._time_s, self._turns = 0.0, 0
        self._owner_thread_id = threading.get_ident()
        self._timers: list[tuple[float, int, asyncio.TimerHandle | asyncio.Future[None]]] = []
        self._order, self._sweep_at = itertools.count(), _LEAST_TIMERS_TO_SWEEP
        self._idle_work: list[Callable[[], bool]] = [self._settle]
        self._settling: list[asyncio.Future[None]] = []

    def skip_to(self, time_s: float) -> None:
        self._time_s = time_s

    def time(self) -> float:
        return self._time_s

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heappush(self._timers, (when, next(self._order), timer))
        return timer

    def create_future(self) -> asyncio.Future[Any]:
        # asyncio has no hook for wrap_future, whose result would otherwise arrive at an arbitrary simulated time.
        if (caller := sys._getframe(1)).f_code is _WRAP_FUTURE_CODE:
            concurrent.futures.wait([caller.f_locals["future"]])
        return asyncio.Future(loop=self)

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        # The garbage collector closes an asynchronous generator by create_task, in whichever thread it runs.
        if threading.get_ident() != self._owner_thread_id and callback != self.create_task:
            self._stray_errors.append(
                InputError(
                    "The method calls the event loop from its own thread, which runs in real time instead of "
                    "simulated time. Use `await asyncio.to_thread(function)` instead."
                )
            )
        return super().call_soon_threadsafe(callback, *args, context=context)

    def alarm(self, time_s: float) -> asyncio.Future[None]:
        future: asyncio.Future[None] = asyncio.Future(loop=self)
        heappush(self._timers, (time_s, next(self._order), future))
        return future

    def when_idle(self, work: Callable[[], bool]) -> None:
        """Call `work` whenever nothing else can run at this instant. Time stands still while it returns True."""
        self._idle_work.insert(-1, work)

    async def settled(self) -> None:
        """Wait until everything else that is due at this instant has happened."""
        self._settling.append(self.create_future())
        await self._settling[-1]

    def _settle(self) -> bool:
        if not self._settling:
            return False
        waiting, self._settling = self._settling, []
        for future in waiting:
            resolve(future, None)
        return True

    def _run_once(self) -> None:
        ready, timers = self._ready, self._timers
        self._turns += 1
        if self._turns > MAX_TURNS_AT_ONE_INSTANT:
            self._turns = 0
            raise InputError(
                f"The method keeps working at {self._time_s:g} s and never lets time pass. "
                "Have each of its loops sleep, train or send."
            )
        if not ready and not (timers and timers[0][0] < self._time_s + _TICK_S):
            self._pass_time()
        while timers and timers[0][0] < self._time_s + _TICK_S:
            timer = heappop(timers)[2]
            ready.append(timer) if isinstance(timer, asyncio.TimerHandle) else resolve(timer, None)
        for _ in range(len(ready)):
            if not (handle := ready.popleft()).cancelled():
                handle._run()

    def _pass_time(self) -> None:
        for work in self._idle_work:
            if work():
                return
        timers = self._timers
        if len(timers) > self._sweep_at:
            timers[:] = [entry for entry in timers if not _is_void(entry[2])]
            heapify(timers)
            self._sweep_at = max(_LEAST_TIMERS_TO_SWEEP, 2 * len(timers))
        while timers and _is_void(timers[0][2]):
            heappop(timers)
        if not timers and self.max_time_s == math.inf:
            raise RuntimeError(f"Deadlock at t={self._time_s:g} s: all tasks are blocked and no timer is scheduled.")
        if not timers or timers[0][0] > self.max_time_s:
            raise InputError(
                "The method is still running after its cancellation at the end of the run. "
                "Re-raise asyncio.CancelledError, and catch Exception instead of BaseException."
            )
        self._time_s, self._turns = round(timers[0][0], 9), 0


def _is_void(timer: asyncio.TimerHandle | asyncio.Future[None]) -> bool:
    return timer.cancelled() if isinstance(timer, asyncio.TimerHandle) else timer.done()
