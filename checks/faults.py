"""Plant each fault of faults.toml in a copy of src/, and check that its test then fails.

python checks/faults.py [WORD]...    # only the faults whose kind or description has a word
"""

import importlib
import json
import os
import shutil
import signal
import sys
import tempfile
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FAULTS = [
    {"kind": kind, **fault}
    for kind, faults in tomllib.loads((ROOT / "checks/faults.toml").read_text()).items()
    for fault in faults
]
ON_PURPOSE = {"AssertionError", "Failed"}
"""From `assert`, and from a `pytest.raises` whose error never came."""
DEADLINE = 600


class Recorder:
    """A pytest plugin. It notes each case as `passed`, or by what it raised."""

    def __init__(self):
        self.outcomes = []

    def pytest_runtest_makereport(self, call):
        if call.excinfo and call.when != "call":
            self.outcomes.append(f"{call.excinfo.typename} in {call.when}")
        elif call.when == "call":
            self.outcomes.append(call.excinfo.typename if call.excinfo else "passed")


def outcomes_of(test, source):
    """In a forked process, which has torch already but imports callgrove from `source`."""
    result = source.with_name("outcomes.json")
    result.write_text("[]")
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            os.setsid()
            signal.alarm(DEADLINE)
            log = os.open(source.with_name("log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            for stream in (1, 2):
                os.dup2(log, stream)
            sys.path.insert(0, str(source))
            os.environ["PYTHONPATH"] = str(source)
            options = ["-qx", "--tb=short", "-p", "no:cacheprovider"]
            options.append(f"--basetemp={source.with_name('tmp')}")
            pytest.main([str(ROOT / "tests" / test), *options], [recorder := Recorder()])
            if Path(sys.modules["callgrove"].__file__).is_relative_to(source):
                result.write_text(json.dumps(recorder.outcomes))
        finally:
            os._exit(0)
    try:
        os.waitpid(pid, 0)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    return json.loads(result.read_text()) or ["no result"]


@cache
def passes(test, source):
    return set(outcomes_of(test, source)) == {"passed"}


def verdict(fault, source):
    source.with_name("log").write_text("")
    file = source / "callgrove" / fault["file"]
    if (text := file.read_text()).count(fault["old"]) != 1:
        return "BAD: the text is not there once"
    if not passes(fault["test"], source):
        return "BAD: it fails with no fault"
    file.write_text(text.replace(fault["old"], fault["new"]))
    try:
        last = outcomes_of(fault["test"], source)[-1]
    finally:
        file.write_text(text)
        for compiled in file.parent.glob(f"__pycache__/{file.stem}.*"):
            compiled.unlink()
    if last == "passed":
        return "MISSED"
    return "caught" if last in ON_PURPOSE or last == fault.get("raises") else f"BAD: {last}"


def main(words):
    chosen = [f for f in FAULTS if any(word in f["kind"] + f["fault"] for word in words or [""])]
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for module in ("peft", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)
    caught = 0
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "src").resolve()
        shutil.copytree(ROOT / "src", source, ignore=shutil.ignore_patterns("__pycache__"))
        for fault in chosen:
            caught += (found := verdict(fault, source)) == "caught"
            print(f"{found:7} {fault['kind']:12}{fault['fault']:66} {fault['test']}")
            if found.startswith("BAD"):
                print(source.with_name("log").read_text()[-1500:])
    print(f"{caught} of {len(chosen)} faults were caught.")
    return not chosen or caught < len(chosen)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
