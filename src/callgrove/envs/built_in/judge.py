"""Runs in the sandbox. The tests stay in this process, and the solution gets one of its own.

Only literal values pass between the two. So a solution cannot read the tests, end them early,
patch them, or return an object that equals everything.
"""

import ast
import builtins
import math
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_SOLUTION = """
import ast, os, runpy, sys
calls, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
os.dup2(os.open(os.devnull, os.O_RDWR), 0), os.dup2(0, 1)
function = runpy.run_path("solution.py")[sys.argv[1]]
for line in calls:
    args, kwargs = ast.literal_eval(line)
    try:
        value = function(*args, **kwargs)
        answer = None, dict(value) if isinstance(value, dict) else value
    except Exception as error:
        answer = type(error).__name__, None
    print(repr(answer), file=answers, flush=True)
"""


def main(name: str) -> None:
    tests = Path("tests.py").read_text(encoding="utf-8")
    os.remove("tests.py")
    with suppress(Exception):
        import ctypes

        ctypes.CDLL(None).prctl(4, 0)  # Linux: no other process may read this one's memory.
    words, pipe = [sys.executable, "-c", _SOLUTION, name], subprocess.PIPE
    child: Any = subprocess.Popen(words, stdin=pipe, stdout=pipe, encoding="utf-8")
    calls = []

    def function(*args: Any, **kwargs: Any) -> Any:
        calls.append(name)
        try:
            print(repr((args, kwargs)), file=child.stdin, flush=True)
            raised, value = ast.literal_eval(child.stdout.readline())
        except Exception:  # Not as an exception, which a test may be expecting.
            os._exit(1)
        kind = getattr(builtins, str(raised), RuntimeError)
        if raised is not None:
            raise kind if isinstance(kind, type) and issubclass(kind, Exception) else RuntimeError
        return value

    # Some data sets count on these modules.
    names: dict[str, Any] = {name: function, "math": math, "re": re}
    exec(tests, names)
    if not calls and "check" in names:  # HumanEval's tests only define it.
        names["check"](function)
    for key in [key for key in names if key.startswith("test_") and key != name]:
        if callable(names[key]):
            names[key]()
    child.kill()
    sys.exit(not calls)


if __name__ == "__main__":
    main(sys.argv[1])
