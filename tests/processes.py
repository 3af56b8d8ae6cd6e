"""Runs in processes of their own, to watch and to kill."""

import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil
import support

from callgrove.config.overrides import flatten


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return result


class Training:
    def __init__(self, settings, *more, wrap=lambda command: command):
        self.out, self._mark = settings["out"], uuid.uuid4().hex
        self._log = self.out.with_suffix(".log")
        words = [f"{key}={value}" for key, value in flatten(settings).items()]
        command = wrap([sys.executable, "-m", "callgrove", "train", *words, *more])
        folders = support.ROOT / "src", support.ROOT / "tests", support.STAND_INS
        path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"TEST_RUN": self._mark, "PYTHONPATH": path}
        with self._log.open("w") as log:
            self.controller = subprocess.Popen(command, env=env, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.controller.kill()
        self.controller.wait()

    @property
    def output(self):
        return self._log.read_text()

    def steps(self):
        metrics = self.out / "metrics.jsonl"
        return metrics.read_text().count('"loss"') if metrics.exists() else 0

    def wait_for_step(self, step):
        wait_until(lambda: self.steps() >= step or self.controller.poll() is not None)
        assert self.controller.poll() is None, self.output

    def processes(self, worker=None):
        """All that it started, however indirectly; or one worker and what that started."""
        return with_environment(
            TEST_RUN=self._mark, **{"CALLGROVE_WORKER": worker} if worker else {}
        )

    def worker(self, name):
        (found,) = [
            p for p in self.processes(name) if "callgrove.cluster.worker_process" in p.cmdline()
        ]
        return found

    def assert_nothing_is_left(self):
        wait_until(lambda: not self.processes(), seconds=10)


def with_environment(**wanted):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if wanted.items() <= process.environ().items():
                found.append(process)
    return found
