"""How a SWE-bench row's tests are run, and whether their log resolves it."""

import re
import shlex
import tempfile
from typing import Any

from callgrove.data.task_columns import cell, column
from callgrove.envs.adapters import library
from callgrove.errors import InputError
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
    mended = _named(task, "FAIL_TO_PASS")
    if not mended or not all("::" in name or name.endswith(".py") for name in mended):
        raise InputError(
            f"FAIL_TO_PASS must be pytest's ids, as in tests/test_a.py::test_b, and is "
            f"{mended[:1]}. Rows of Django and SymPy need SWE-bench's `eval_script` column."
        )
    # Ids may be cut short or hold spaces, so whole files are run.
    files = dict.fromkeys(name.partition("::")[0] for name in mended + _named(task, "PASS_TO_PASS"))
    run = "python3 -m pytest -rA --verbosity=1 --color=no --tb=short -p no:cacheprovider -- "
    if patch := column(task, "test_patch", str, "").removesuffix("\n"):
        run = f"printf '%s\\n' {shlex.quote(patch)} | git apply && {run}"
    return run + shlex.join(files)


def unmet(task: Task, log: str) -> list[str]:
    """The tests that had to pass, and did not."""
    if cell(task, "eval_script"):
        return _unmet_by_swebench(task, log)
    passed, failed = set[str](), set[str]()
    progress, _, summary = log.partition("short test summary info")
    for status, rest in re.findall(r"(?m)^(PASSED|XFAIL|FAILED|ERROR) (.+)", summary):
        (passed if status in ("PASSED", "XFAIL") else failed).update(_ids(rest))
    # As in SWE-bench, a skip is no regression. The summary does not name skipped tests.
    skipped = {id for line in re.findall(r"(?m)^(\S.*?) SKIPPED", progress) for id in _ids(line)}
    mended, kept = passed - failed, (passed | skipped) - failed
    return [name for name in _named(task, "FAIL_TO_PASS") if name not in mended] + [
        name for name in _named(task, "PASS_TO_PASS") if name not in kept
    ]


def _unmet_by_swebench(task: Task, log: str) -> list[str]:
    grading = library("swebench.harness.grading", "swe")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(log)
        file.flush()
        prediction = {"instance_id": task.id, "model_patch": ""}
        report = grading.get_eval_report(_spec(task), prediction, file.name, True)[task.id]
    if report["resolved"]:
        return []
    failed = [name for kind in report.get("tests_status", {}).values() for name in kind["failure"]]
    return failed or ["all, since SWE-bench cannot read their log"]


def _ids(line: str) -> tuple[str, str]:
    """SWE-bench's own ids end at the first space."""
    return line.split(" - ")[0], line.split()[0]


def _named(task: Task, key: str) -> list[str]:
    return list(column(task, key.lower(), list[str]))


def _spec(task: Task) -> Any:
    row = {"instance_id": task.id, **task.extra}
    row |= {key: _named(task, key) for key in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    return library("swebench.harness.utils", "swe").make_test_spec(row | {"instance_id": task.id})
