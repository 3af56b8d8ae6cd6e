"""A worker process on this machine: messages to it and back, and the end of all that it started."""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from multiprocessing import Pipe
from typing import Any
from weakref import WeakSet

NUMBER_BYTES = 8
"""Each message begins with its number, and so does its answer."""
_LINES_KEPT = 30
_lifelines: WeakSet[Any] = WeakSet()


def _drop_lifelines() -> None:
    """A forked child, such as one of a reward's process pool, must not keep the workers alive."""
    for lifeline in _lifelines:
        lifeline.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_lifelines)


class Process:
    def __init__(self, env: Mapping[str, str]) -> None:
        self.ended: Future[str] = Future()
        """How it ended, and the last that it printed."""
        self._connection, theirs = Pipe()
        # Its standard input is a lifeline: when we die, however that is, its watchdog reads EOF.
        self._child = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", "callgrove.cluster.serving", str(theirs.fileno())],
            env={**os.environ, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the controller, which saves first.
        )
        theirs.close()
        _lifelines.add(self._child.stdin)
        self._numbers, self._lock = count(), threading.Lock()
        self._waiting: dict[bytes, Future[bytes]] = {}
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._lines: deque[str] = deque(maxlen=_LINES_KEPT)
        jobs = (self._write, self._read, self._echo)
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in (*self._threads, threading.Thread(target=self._watch, daemon=True)):
            thread.start()

    def send(self, payload: bytes) -> Future[bytes]:
        """The answer, or a `ChildProcessError` once the process has ended."""
        answer: Future[bytes] = Future()
        answer.set_running_or_notify_cancel()
        with self._lock:
            if self.ended.done():
                answer.set_exception(ChildProcessError(self.ended.result()))
            else:
                number = next(self._numbers).to_bytes(NUMBER_BYTES)
                self._waiting[number] = answer
                self._outbox.put(number + payload)
        return answer

    def kill(self) -> None:
        if not self.ended.done():
            self._kill_group()
            with suppress(TimeoutError):
                self.ended.result(timeout=10)

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def _write(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._connection.send_bytes(message)

    def _read(self) -> None:
        with suppress(EOFError, OSError, KeyError):
            while True:
                message = self._connection.recv_bytes()
                self._waiting.pop(message[:NUMBER_BYTES]).set_result(message[NUMBER_BYTES:])

    def _echo(self) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as output:
            for line in output:
                self._lines.append(text := line.decode(errors="replace"))
                with suppress(OSError, ValueError):
                    sys.stderr.write(text)

    def _watch(self) -> None:
        status = self._child.wait()
        self._kill_group()
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(timeout=1)
        assert self._child.stdin is not None
        self._child.stdin.close()
        last = "".join(self._lines).rstrip()
        reason = _describe_exit(status) + (f" Its last output:\n{last}" if last else "")
        with self._lock:
            self.ended.set_result(reason)
        while self._waiting:
            self._waiting.popitem()[1].set_exception(ChildProcessError(reason))


def _describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "It was killed by SIGKILL, which the system also sends when memory runs out."
    if status < 0:
        return f"It was killed by signal {-status} ({signal.strsignal(-status)})."
    return f"It exited with status {status}."
