"""How a SWE-bench row's tests are run, and whether their log resolves it."""

import re
import shlex
import tempfile
from collections.abc import Iterable
from typing import Any

from callgrove.data.task_columns import cell, column
from callgrove.envs.adapters import library
from callgrove.records import Task

_OF_THE_TESTS = (
    "test/* tests/* testing/* */test/* */tests/* */testing/* test_*.py */test_*.py *_test.py "
    "*.test.* *.spec.* *conftest.py *pytest.ini *tox.ini setup.cfg pyproject.toml *pytest.toml "
    "*sitecustomize* *usercustomize* *.pth *.pyc *.egg-info/* *.dist-info/* pytest.py pytest/* "
    "_pytest/* pluggy.py pluggy/* unittest.py unittest/*"
).split()
"""Tests, and the files by which a test runner can be configured or replaced."""


def files_in(patch: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"(?m)^(?:\+\+\+ b|--- a)/([^\t\n]+)", patch)))


def applying(task: Task) -> str:
    """The command that applies a patch, except to tests that the row's own patch leaves alone."""
    tests, own = (files_in(column(task, key, str, "")) for key in ("test_patch", "patch"))
    rules = [f"--exclude={path}" for path in tests] + [f"--include={path}" for path in own]
    rules += [f"--exclude={pattern}" for pattern in _OF_THE_TESTS]
    return shlex.join(["git", "apply", *rules, "--include=*"])


def test_script(task: Task) -> str:
    if cell(task, "eval_script"):
        return str(_spec(task).eval_script)
    # Ids may be cut short or hold spaces, so whole files are run.
    files = dict.fromkeys(
        name.partition("::")[0] for name in _named(task, "FAIL_TO_PASS", "PASS_TO_PASS")
    )
    patch = column(task, "test_patch", str, "")
    added = (
        f"printf '%s\\n' {shlex.quote(patch.removesuffix(chr(10)))} | git apply && "
        if patch
        else ""
    )
    options = "-rA --color=no --tb=short -p no:cacheprovider"
    return f"{added}python3 -m pytest {options} -- {shlex.join(files)}"


def is_resolved(task: Task, log: str) -> bool:
    if cell(task, "eval_script"):
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(log)
            file.flush()
            prediction = {"instance_id": task.id, "model_patch": ""}
            grading = library("swebench.harness.grading", "swe")
            report = grading.get_eval_report(_spec(task), prediction, file.name, False)
            return bool(report[task.id]["resolved"])
    passed, failed = set[str](), set[str]()
    summary = log.partition("short test summary info")[2]
    for status, rest in re.findall(r"(?m)^(PASSED|XFAIL|FAILED|ERROR) (.+)", summary):
        # SWE-bench's own ids end at the first space.
        (passed if status in ("PASSED", "XFAIL") else failed).update(
            (rest.split(" - ")[0], rest.split()[0])
        )
    wanted = set(_named(task, "FAIL_TO_PASS", "PASS_TO_PASS"))
    return bool(wanted) and wanted <= passed - failed


def _named(task: Task, *columns: str) -> Iterable[str]:
    return [name for key in columns for name in column(task, key.lower(), list[str])]


def _spec(task: Task) -> Any:
    row = {"instance_id": task.id, **task.extra}
    row |= {key: _named(task, key) for key in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    return library("swebench.harness.utils", "swe").make_test_spec(row | {"instance_id": task.id})
