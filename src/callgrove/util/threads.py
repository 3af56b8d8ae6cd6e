"""Call the user's functions, plain or async, without holding up the event loop."""

import asyncio
import inspect
import os
import queue
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from callgrove.util.containers import cpu_quota

T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a call that never returns does not stop Python from exiting."""
    future: Future[T] = Future()
    threading.Thread(target=resolve, args=(future, function), daemon=True).start()
    return await asyncio.wrap_future(future)


class OwnThread:
    """Makes plain calls on one thread, which a database connection or a browser insists on."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._work = queue.SimpleQueue()
        self._last: Future[Any] | None = None

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        work = partial(function, *args, **kwargs)
        if inspect.iscoroutinefunction(function):
            return await work()
        if self._last is None:
            threading.Thread(target=self._serve, daemon=True).start()
        elif self._last.running():  # It hangs, and must not keep `close` from being called.
            return await awaited(await in_thread(work))
        self._last = Future()
        self._work.put((self._last, work))
        return await awaited(await asyncio.wrap_future(self._last))

    def close(self) -> None:
        self._work.put(None)

    def _serve(self) -> None:
        while job := self._work.get():
            resolve(*job)


async def all_of(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but when one fails the others are cancelled."""
    jobs = list(map(asyncio.create_task, work))
    try:
        return await asyncio.gather(*jobs)
    finally:
        for job in jobs:
            job.cancel()


async def awaited(result: T | Awaitable[T]) -> T:
    return await result if inspect.isawaitable(result) else result


def resolve(future: Future[T], function: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except (StopIteration, SystemExit) as error:  # Neither can pass through an event loop.
        future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
    except Exception as error:
        future.set_exception(error)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cpu_quota() or sys.maxsize)


def prepare_torchs_threads() -> None:
    """Set what torch reads once, as it is imported."""
    # Setting the count later makes attention on a CPU nearly twice as slow.
    if "torch" not in sys.modules and cpu_quota() == usable_cores() < (os.cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
    # Beside other programs, a thread that spins uses up its turn while the one it awaits has none.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
