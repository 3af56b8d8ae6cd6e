"""An episode's deadline, which does not run while the episode waits for the model."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Clock:
    def __init__(self, seconds: float) -> None:
        self._loop, self._waits = asyncio.get_running_loop(), 0
        self.over: asyncio.Future[Any] = self._loop.create_future()
        """Done when the time is up, and cancelled when the episode has ended before."""
        self._start(seconds)

    @contextmanager
    def stopped(self) -> Iterator[None]:
        if not self._waits:
            self._left = self._alarm.when() - self._loop.time()
            self._alarm.cancel()
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits and not self.over.done():
                self._start(self._left)

    def close(self) -> None:
        self._alarm.cancel()
        self.over.cancel()

    def _start(self, seconds: float) -> None:
        self._alarm = self._loop.call_later(seconds, self.over.set_result, None)
