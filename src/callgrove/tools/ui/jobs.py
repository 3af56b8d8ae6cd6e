"""callgrove's own commands, each in a process of its own."""

import json
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from callgrove.errors import InputError
from callgrove.training.setup.reopening import OPT_IN

_COMMAND = (sys.executable, "-P", "-m", "callgrove")
_WAIT_SECONDS, _LOG_BYTES, _ERROR_CHARACTERS = 900, 200_000, 3000


@dataclass
class Job:
    action: str
    process: subprocess.Popen[bytes]
    log: Path
    was_stopped: bool = False

    @property
    def is_active(self) -> bool:
        return self.process.poll() is None

    def state(self) -> str:
        if self.is_active:
            return "stopping" if self.was_stopped else "running"
        if self.process.returncode == 0:
            return "done"
        # A run that a terminal stopped says so in its last line. So does one that could not save.
        last = self.tail().rstrip().rpartition("\n")[2]
        stopped = last.startswith("Stopped") or (self.was_stopped and self.process.returncode < 0)
        return "stopped" if stopped else "failed"

    def tail(self) -> str:
        with self.log.open("rb") as raw:
            raw.seek(max(0, self.log.stat().st_size - _LOG_BYTES))
            return _for_the_page(raw.read())


class Jobs:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self.latest: dict[str, Job] = {}
        """By the name of its run."""

    def new_file(self, suffix: str) -> Path:
        self._scratch.mkdir(parents=True, exist_ok=True)
        return self._scratch / f"{uuid.uuid4().hex}{suffix}"

    def active(self, run: str) -> Job | None:
        return job if (job := self.latest.get(run)) and job.is_active else None

    def check_idle(self, run: str) -> None:
        if job := self.active(run):
            raise InputError(f"{run} is busy with `{job.action}`. Wait for that, or stop it.")

    def launch(self, action: str, run: str, *words: str) -> None:
        self.check_idle(run)
        log = self.new_file(".log")
        with log.open("wb") as output:  # In a session of its own, so that it outlives the page.
            process = subprocess.Popen(
                [*_COMMAND, *words],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.latest[run] = Job(action, process, log)


def answer_of(command: str, *words: str) -> Any:
    """Wait for a command, and give its JSON document."""
    argv = [*_COMMAND, command, "--json", *words]
    try:
        done = subprocess.run(
            argv, capture_output=True, stdin=subprocess.DEVNULL, timeout=_WAIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"That took too long. Run `callgrove {command}` in a terminal.") from None
    except ValueError as error:
        raise InputError(f"The text cannot be passed on: {error}.") from None
    if done.returncode:
        raise InputError(_for_the_page(done.stderr).split("Error: ", 1)[-1][-_ERROR_CHARACTERS:])
    return json.loads(done.stdout)


def _for_the_page(output: bytes) -> str:
    return output.decode(errors="replace").replace(OPT_IN, 'tick "Trust the code that it names"')
