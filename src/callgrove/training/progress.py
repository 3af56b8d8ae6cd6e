"""Show how far long work has come, and how long is left."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from callgrove.training.console import CLEAR_LINE, clock_time, say

_TERMINAL_SECONDS, _LOG_SECONDS = 1.0, 30.0


@contextmanager
def progress(label: str, total: int, *, announce: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes how much is done.

    A terminal has one line that is rewritten. A log or a notebook gets a line now and then.
    """
    on_terminal, started, done = sys.stderr.isatty(), time.monotonic(), 0
    over = threading.Event()

    def advance(count: int) -> None:
        nonlocal done
        done = min(count, total)

    def report() -> None:
        with suppress(OSError):  # The reader has gone, which the work will find out for itself.
            while not over.wait(_TERMINAL_SECONDS if on_terminal else _LOG_SECONDS):
                line = f"{label}: {describe_progress(done, total, time.monotonic() - started)}"
                if on_terminal:
                    print(CLEAR_LINE + line, end="\r", file=sys.stderr, flush=True)
                else:
                    say(line)
            if on_terminal:
                print(CLEAR_LINE, end="", file=sys.stderr, flush=True)

    if announce and not on_terminal:
        say(f"{label}...")
    # On a thread, since one forward pass over long prompts can take a CPU minutes.
    (reporter := threading.Thread(target=report, name="progress", daemon=True)).start()
    try:
        yield advance
    finally:
        over.set()
        reporter.join()


def describe_progress(done: int, total: int, seconds: float) -> str:
    text = f"{done}/{total} in {clock_time(seconds)}"
    return f"{text}, about {clock_time(seconds * (total - done) / done)} left" if done else text
