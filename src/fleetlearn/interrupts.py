"""Making the first Ctrl-C stop an event loop whose current task never yields."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_REPEAT_INTERVAL_S = 1.0


def has_default_interrupt_handler() -> bool:
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@contextmanager
def repeat_interrupts() -> Iterator[None]:
    """After a SIGINT, call the current handler again each second. On exit, install Python's default handler.

    `asyncio.Runner` cancels its main task at the first call, and raises `KeyboardInterrupt` only at the second.
    """
    handler, has_exited = signal.getsignal(signal.SIGINT), threading.Event()
    threads: list[threading.Thread] = []

    def repeat_interrupt() -> None:
        while not has_exited.wait(_REPEAT_INTERVAL_S):
            _thread.interrupt_main()

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if not has_exited.is_set() and callable(handler):
            if not threads:
                threads.append(threading.Thread(target=repeat_interrupt, daemon=True))
                threads[0].start()
            handler(signal_number, frame)

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        has_exited.set()
        for thread in threads:
            thread.join()
        signal.signal(signal.SIGINT, signal.default_int_handler)
