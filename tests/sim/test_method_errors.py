"""Mistakes in a method end the run with their cause, and blocking calls take no simulated time."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from fleetlearn import InputError, LinkError
from fleetlearn.runtime import stalls
from fleetlearn.runtime.node import MAILBOX_SIZE
from tests.fleets import Script, moving, simulate


def run_script(script, *vehicles):
    return simulate(Script(script=script), moving(*(vehicles or [0]), duration_s=5))


async def raise_error(error_type=ValueError, delay_s=0):
    await asyncio.sleep(delay_s)
    raise error_type("in a task")


async def keep_failed_task(node):
    _task = asyncio.create_task(raise_error())  # noqa: RUF006
    await asyncio.sleep(100)


async def cancel_failed_task(node):
    task = asyncio.create_task(raise_error())
    await asyncio.sleep(1)
    task.cancel()


async def wait_without_retrieving(node):
    _done, _ = await asyncio.wait([asyncio.create_task(raise_error(delay_s=4.999))])
    await asyncio.sleep(100)


async def keep_failed_gather(node):
    _future = asyncio.gather(raise_error())
    await asyncio.sleep(100)


async def fail_in_cleanup(node):
    async def sleep_and_fail():
        try:
            await asyncio.sleep(100)
        finally:
            raise ValueError("in a task")

    _task = asyncio.create_task(sleep_and_fail())  # noqa: RUF006


@pytest.mark.parametrize(
    "script", [keep_failed_task, cancel_failed_task, wait_without_retrieving, keep_failed_gather, fail_in_cleanup]
)
def test_unretrieved_task_exception_fails_the_run(script):
    with pytest.raises(ValueError, match="in a task"):
        run_script(script)


def test_handled_task_exception_and_link_error_do_not_fail_the_run():
    async def script(node):
        task, _lost = asyncio.create_task(raise_error()), asyncio.create_task(raise_error(LinkError))
        await asyncio.sleep(3)
        with suppress(ValueError):
            await task
        await asyncio.sleep(100)

    run_script(script)


def test_threads_take_no_simulated_time():
    async def script(node):
        await asyncio.sleep(1)
        await asyncio.to_thread(time.sleep, 0.02)
        with ThreadPoolExecutor() as executor:
            await asyncio.get_running_loop().run_in_executor(executor, time.sleep, 0.02)
            await asyncio.wrap_future(executor.submit(time.sleep, 0.05))
        with pytest.raises(ZeroDivisionError):
            await asyncio.to_thread(divmod, 1, 0)
        node.log(result=await asyncio.to_thread(abs, -2))

    assert run_script(script).log == [{"result": 2, "time_s": 1, "node": 0}]


def test_calling_the_loop_from_a_custom_thread_is_rejected():
    async def script(node):
        thread = threading.Thread(target=asyncio.get_running_loop().call_soon_threadsafe, args=[int])
        thread.start()
        thread.join()

    with pytest.raises(InputError, match="to_thread"):
        run_script(script)


async def merge_forever(node):
    while True:
        with suppress(Exception):
            await node.merge(await node.weights(), 0.5)


async def evaluate_forever(node):
    while True:
        await node.evaluate(node.data, await node.weights())


async def poll_time(node):
    while node.time_s < 1:
        pass


async def poll_neighbours(node):
    while len(node.neighbours()) < 5:
        pass


@pytest.mark.parametrize("script", [merge_forever, evaluate_forever, poll_time, poll_neighbours])
def test_loop_at_one_instant_is_an_input_error(script, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_TIMEOUT_S", 0.01)
    with pytest.raises(InputError, match="never lets time pass"):
        run_script(script, 0, 10)


def test_long_search_at_one_instant_is_not_a_stall(monkeypatch):
    async def script(node):
        for index in range(1100):
            await node.evaluate(node.data[:1], await node.weights() + index)

    monkeypatch.setattr(stalls, "STALL_TIMEOUT_S", 0)
    run_script(script)


def test_suppressed_cancellation_is_an_input_error():
    async def script(node):
        while node.time_s < 5000:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(100)

    with pytest.raises(InputError, match="CancelledError"):
        run_script(script)


def test_first_interrupt_stops_a_task_that_never_yields():
    async def script(node):
        signal.raise_signal(signal.SIGINT)
        deadline_s = time.monotonic() + 20
        while time.monotonic() < deadline_s:
            pass
        timeouts.append(node.number)

    timeouts, previous_handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_script(script)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and not timeouts
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_messages_evicted_from_a_full_inbox_are_counted():
    async def script(node):
        if node.number == 0:
            for index in range(MAILBOX_SIZE + 7):
                await node.send(1, index)
        else:
            await asyncio.sleep(4)
            node.log(first=(await node.receive()).message)

    simulation = run_script(script, 0, 10)
    assert simulation.measurements.messages_dropped == simulation.log[0]["first"] == 7
