"""Turn Ctrl-C and SIGTERM into a request that the run answers when it can save."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any

_NOTICE = "Stopping after a checkpoint. Ctrl-C again stops now, without one."


class StopRequest:
    def __init__(self, notice: str = _NOTICE) -> None:
        self.made, self._notice = False, notice
        self._previous: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)

    def close(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _handle(self, number: int, frame: object) -> None:
        if self.made and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.made = True
        # Not through sys.stderr, whose buffer the interrupted code may be using.
        with suppress(OSError):  # The signal may have ended its reader too, such as `tee`.
            os.write(2, f"\n{self._notice}\n".encode())
