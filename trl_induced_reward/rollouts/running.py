"""Running users' functions side by side, each under a time limit."""

import asyncio
import os
import signal
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from queue import SimpleQueue
from typing import Any, NamedTuple

from ..rewards.adapters.calling import event_loop


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class _TimeIsUp(BaseException):
    """Not an `Exception`, so that a tool's own `except Exception` does not swallow it."""


class Worker:
    """A thread that runs functions in turn. It is a daemon, so a function that hangs cannot keep the program alive."""

    def __init__(self) -> None:
        self.has_hung = False
        self._jobs: SimpleQueue | None = None

    def submit(self, function: Callable[[], Any]) -> Future[Outcome]:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_work, args=(self._jobs,), name="tools", daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)
        self._jobs.put((function, future := Future[Outcome]()))
        return future

    def abandon(self) -> None:
        """Leave a function that hangs to its thread, since Python cannot stop one. Later functions get a new thread."""
        self.has_hung, self._jobs = True, None


Job = tuple[Callable[[], Any], Worker | None]  # a synchronous function without a worker runs in the calling thread


def run_all(jobs: Sequence[Job], timeout: float | None, at_once: int) -> list[Outcome]:
    """Run the jobs. Those in the calling thread run in order, while up to `at_once` of the others run beside them."""
    late = Outcome(error=TimeoutError(f"The call did not finish within {timeout} seconds."))
    slots, loop = asyncio.Semaphore(at_once), event_loop(os.getpid())

    async def elsewhere(function: Callable[[], Any], worker: Worker | None) -> Outcome:
        async with slots:
            task = asyncio.wrap_future(worker.submit(function)) if worker else loop.create_task(_awaited(function))
            if (await asyncio.wait([task], timeout=timeout))[0]:
                return task.result()
            if worker:
                worker.abandon()
            else:
                task.cancel()
            return late

    def here(function: Callable[[], Any]) -> Outcome:
        if timeout is None:
            return _called(function)
        if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGALRM"):
            return asyncio.run_coroutine_threadsafe(elsewhere(function, Worker()), loop).result()
        return _called_with_alarm(function, timeout) or late

    started = {
        index: asyncio.run_coroutine_threadsafe(
            elsewhere(function, None if iscoroutinefunction(function) else worker), loop
        )
        for index, (function, worker) in enumerate(jobs)
        if worker or iscoroutinefunction(function)
    }
    own = {index: here(function) for index, (function, _) in enumerate(jobs) if index not in started}
    outcomes = [own[index] if index in own else started[index].result() for index in range(len(jobs))]
    # A decorator may hide an async function behind a synchronous one, which then returns a coroutine.
    if pending := [index for index, outcome in enumerate(outcomes) if isawaitable(outcome.value)]:
        awaited = run_all(
            [(partial(asyncio.wait_for, outcomes[i].value, None), None) for i in pending], timeout, at_once
        )
        for index, outcome in zip(pending, awaited, strict=True):
            outcomes[index] = outcome
    return outcomes


def _called(function: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(function())
    except (Exception, SystemExit) as error:  # a tool that runs the policy's code may call exit()
        return Outcome(error=error)


async def _awaited(function: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(await function())
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return Outcome(error=error)


def _called_with_alarm(function: Callable[[], Any], timeout: float) -> Outcome | None:
    """Interrupt the function when its time is up, and return None in that case."""

    def interrupt(*_: Any) -> None:
        raise _TimeIsUp

    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, timeout, timeout)
    try:
        outcome = _called(function)
        signal.setitimer(signal.ITIMER_REAL, 0)
        return outcome
    except _TimeIsUp:
        return None
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _work(jobs: SimpleQueue) -> None:
    for function, future in iter(jobs.get, None):
        future.set_result(_called(function))
        del function, future  # otherwise this thread would keep the environment alive, and so never end
