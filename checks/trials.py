"""`callgrove train` in a forked process that says what it is doing, and checks on its folder."""

import functools
import json
import os
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from callgrove.runs.checkpoints import Checkpoints, locate_model
from callgrove.runs.folder import RunFolder
from callgrove.tools.cli import app
from callgrove.training.evaluator import Evaluator
from callgrove.training.sources import RolloutSource
from callgrove.training.updater import Updater

PHASES = {
    "begin": (RunFolder, "begin"),
    "sampling": (RolloutSource, "next_groups"),
    "update": (Updater, "update"),
    "log": (RunFolder, "log"),
    "episodes": (RunFolder, "write_episodes"),
    "evaluation": (Evaluator, "evaluate"),
    "checkpoint": (Checkpoints, "save"),
    "pruning": (Checkpoints, "prune"),
    "export": (Checkpoints, "export"),
}
DEADLINE = 600


class Failure(Exception):
    pass


def require(condition, otherwise):
    if not condition:
        raise Failure(otherwise)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Trial:
    """Its events are the starts of `PHASES`, `between` them, `saved` and each `rename`.

    With `trap=(event, n, action)`, the process itself calls `action` at the nth such event.
    """

    def __init__(self, out, words, trap=None):
        self.out, self.words, self.events = out, words, []
        self._log = out.parent.parent / f"{time.monotonic_ns()}.log"  # Not on the run's disk.
        reading, writing = os.pipe()
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                signal.alarm(DEADLINE)
                for stream in (1, 2):
                    os.dup2(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
                _report_events(writing, out, trap)
                app(["train", *words, f"out={out}"], prog_name="callgrove")
            except SystemExit as end:
                os._exit(end.code or 0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(70)
        os.close(writing)
        self.process, self._pipe = psutil.Process(pid), os.fdopen(reading)

    def until(self, event=None, n=1):
        """Follow it to the nth such event, or to its end."""
        while len(self.times(event)) < n and (line := self._pipe.readline()):
            self.events.append(json.loads(line))
        return self

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def end(self):
        self.until()._pipe.close()
        self.status, self.output = self.process.wait(), self._log.read_text()
        return self

    def expect(self, status, text=""):
        self.end()
        clear = self.status == status and text in self.output and "Traceback" not in self.output
        require(clear, f"wanted {status} and {text!r}, got {self.status}: {self.output[-600:]}")
        return self

    def times(self, event):
        return [when for name, when, _ in self.events if name == event]

    def durations(self, phase):
        ends = self.times("between")
        return [min(end for end in ends if end > start) - start for start in self.times(phase)]

    @property
    def phase(self):
        """The last that it was in."""
        return [name for name, *_ in self.events if name in (*PHASES, "between")][-1]

    def resume(self):
        """Check what it left, and finish the run. One that was never begun is started again."""
        folder = RunFolder(self.out)
        saved = [step for name, _, step in self.events if name == "saved"]
        kept = Checkpoints(folder).latest().step
        require(kept >= max(saved, default=0), f"it saved {saved}, but goes on from {kept}")
        Trial(self.out, [*self.words, *["--resume"] * folder.exists]).expect(0)
        return self


def _report_events(pipe, out, trap):
    seen = Counter()

    def tell(event, step=None):
        os.write(pipe, f"{json.dumps([event, time.monotonic(), step])}\n".encode())
        seen[event] += 1
        if trap and trap[:2] == (event, seen[event]):
            trap[2]()

    def watched(phase, method):
        @functools.wraps(method)
        def call(self, *arguments, **options):
            tell(phase)
            result = method(self, *arguments, **options)
            if phase == "checkpoint":
                tell("saved", arguments[0].step)
            tell("between")
            return result

        return call

    def audit(event, arguments):
        if event == "os.rename" and Path(arguments[0]).is_relative_to(out):
            tell("rename")

    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, watched(phase, getattr(owner, name)))
    sys.addaudithook(audit)


def outcome(out):
    """All that must not depend on interruptions."""
    folder = RunFolder(out)
    best = Path(locate_model(f"{out}@best"))
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return {
        "status": folder.status(),
        "weights": files(out / "model", "*.safetensors"),
        "model's files": sorted(files(out / "model")),
        "metrics and evaluations": [
            {key: value for key, value in line.items() if not key.startswith(("time/", "memory/"))}
            for line in lines
        ],
        "episodes": files(out / "episodes"),
        "best checkpoint": (best.parent.name, files(best, "*.safetensors")),
        "leftovers": [*out.rglob("*.partial"), *out.glob(".work-*")],
    }


def files(folder, pattern="*"):
    found = (file for file in folder.rglob(pattern) if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in found}


def require_same(out, whole):
    found, wanted = outcome(out), outcome(whole.out)
    differing = [name for name in wanted if found[name] != wanted[name]]
    require(not differing, f"the resumed run differs in: {', '.join(differing)}")
