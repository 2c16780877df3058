"""The event loop that methods run on, which knows each method's tasks and the errors that nobody awaited."""

import asyncio
import selectors
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Executor
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from fleetlearn.interrupts import has_default_interrupt_handler, repeat_interrupts
from fleetlearn.runtime.stalls import Stall


class _MethodTask(asyncio.Task[Any]):
    _log_traceback: bool
    """asyncio's flag for an exception that has not been retrieved."""

    def cancel(self, msg: Any = None) -> bool:
        return not self.done() and super().cancel(msg)  # Task.cancel would mark a failed task's exception as retrieved


class _Family:
    """The tasks that a method has started, directly or through other tasks."""

    def __init__(self) -> None:
        self.running: dict[_MethodTask, None] = {}
        self.failed: WeakKeyDictionary[_MethodTask, None] = WeakKeyDictionary()
        """Weak, since asyncio reports an unretrieved exception as soon as the method drops the task."""

    def remove_task(self, task: _MethodTask) -> None:
        del self.running[task]
        if task._log_traceback:
            self.failed[task] = None


_FAMILY: ContextVar[_Family | None] = ContextVar("family", default=None)


class Loop(asyncio.SelectorEventLoop):
    """Its `time` is the nodes' time."""

    repeats_interrupts = False
    """Whether the first Ctrl-C also stops a task that never yields."""

    def __init__(self, selector: selectors.BaseSelector | None = None) -> None:
        super().__init__(selector)
        self.stalls: list[Stall] = []
        self._stray_errors: list[BaseException | None] = []
        self.set_exception_handler(lambda _loop, context: self._stray_errors.append(context.get("exception")))

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        if (family := _FAMILY.get()) is None:
            return super().create_task(coro, **options)
        options["eager_start"] = bool(options.get("eager_start"))
        task = _MethodTask(coro, loop=self, **options)
        family.running[task] = None
        task.add_done_callback(family.remove_task)
        return task

    @asynccontextmanager
    async def family(self) -> AsyncIterator[None]:
        """Cancel on exit the tasks that were started inside. Their unretrieved exceptions become stray errors."""
        family = _Family()
        token = _FAMILY.set(family)
        try:
            yield
        finally:
            with suppress(ValueError):  # a task that ignored its cancellation is closed in another context
                _FAMILY.reset(token)
            try:
                while tasks := list(family.running):
                    for task in tasks:
                        task.cancel()
                    await asyncio.wait(tasks)
            finally:
                self._stray_errors += [task.exception() for task in family.failed if task._log_traceback]

    def raise_stray_error(self, ignoring: type[Exception]) -> None:
        """Raise what a task that nobody awaited has failed with."""
        errors, self._stray_errors = self._stray_errors, []
        for error in errors:
            if isinstance(error, BaseExceptionGroup):
                error = error.split(ignoring)[1]
            if error is not None and not isinstance(error, ignoring):
                raise first_cause(error)

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        """Run `main` and close, also where another loop is running, as in a notebook."""
        outer = asyncio._get_running_loop()
        if waiting := outer and asyncio.current_task():
            asyncio._leave_task(waiting.get_loop(), waiting)  # a thread has one current task, whatever its loops
        asyncio._set_running_loop(None)
        should_repeat = self.repeats_interrupts and has_default_interrupt_handler()

        async def run_main(stack: ExitStack) -> None:
            if should_repeat:
                stack.enter_context(repeat_interrupts())  # here, to wrap the handler that the runner installs
            await main

        try:
            with ExitStack() as stack, asyncio.Runner(loop_factory=lambda: self) as runner:
                runner.run(run_main(stack))
        except BaseExceptionGroup as group:
            raise first_cause(group) from None
        finally:
            asyncio._set_running_loop(outer)
            if waiting:
                asyncio._enter_task(waiting.get_loop(), waiting)

    def alarm(self, time_s: float) -> asyncio.Future[None]:
        """A future that is resolved at that time, unless something resolves it sooner."""
        future = self.create_future()
        timer = self.call_at(time_s, resolve, future, None)
        future.add_done_callback(lambda _future: timer.cancel())
        return future

    async def sleep_until(self, time_s: float) -> None:
        await (self.alarm(time_s) if time_s > self.time() else asyncio.sleep(0))


class SimulatedLoop(Loop):
    """A loop whose time advances whenever all tasks wait, and so must not advance while a thread works for one."""

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        """Complete the call in no simulated time. Without an `executor`, it runs in this thread."""
        future = self.create_future()
        try:
            result = executor.submit(func, *args).result() if executor else func(*args)
        except Exception as error:
            future.set_exception(error)
        else:
            self.call_soon(resolve, future, result)
        return future


def resolve(future: asyncio.Future[Any], result: Any) -> None:
    """Wake whoever waits on the future, unless they have been cancelled meanwhile."""
    if not future.done():
        future.set_result(result)


def first_cause(error: BaseException) -> BaseException:
    if isinstance(error, Stall):
        return error.to_input_error()
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
