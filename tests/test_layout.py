"""The shape of the source that docs/architecture.md promises."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import support

import callgrove as cg

SOURCE = support.ROOT / "src" / "callgrove"
FILES = sorted(SOURCE.rglob("*.py"))
CORE = ("training/", "engine/", "models/tree/", "models/model.py", "advantages/", "losses/")
"""Where a step's own logic lives. What it calls elsewhere is a library to it, as is its setup."""


def name_of(file):
    return ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_no_module_imports_itself_through_others():
    """Imports inside functions, and those for type checking, count too."""
    modules = {name_of(file): file for file in FILES}
    graph = {name: set() for name in modules}
    for name, file in modules.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                named = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {one if one in modules else node.module for one in named}
            elif isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
    graphlib.TopologicalSorter(graph).prepare()  # It raises, and names the cycle.


def test_folders_stay_small():
    sizes = Counter(file.parent for file in FILES if file.name != "__init__.py")
    assert sizes[SOURCE] <= 5
    assert {folder: size for folder, size in sizes.items() if size > 25} == {}


def test_the_reading_order_lists_all_the_core_that_a_step_runs(tiny, tmp_path):
    page = (support.ROOT / "docs" / "architecture.md").read_text()
    section = page.partition("## One step, in reading order")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| *\d+ *\| `([\w/]+\.py)`", section, re.MULTILINE)
    called, steps = set(), []

    def note(frame, event, argument):
        if len(steps) == 1 and Path(file := frame.f_code.co_filename).is_relative_to(SOURCE):
            called.add(Path(file).relative_to(SOURCE).as_posix())

    # The entropy bonus gives a random model a gradient, though all of its rewards are equal.
    settings = {"steps": 3, "tasks_per_step": 2, "loss.entropy": 0.01, "sampling.max_tokens": 128}
    settings |= {"group_size": 2}
    try:
        threading.setprofile(note)
        sys.setprofile(note)
        cg.train(settings, model=tiny, out=tmp_path, eval={"every": 0}, on_step=steps.append)
    finally:
        threading.setprofile(None)
        sys.setprofile(None)
    core = {file for file in called if file.startswith(CORE) and "/setup/" not in file}
    assert steps[1]["grad_norm"] > 0
    assert core - {"training/console.py", "training/progress.py"} == set(listed) - {"records.py"}
    assert len(listed) <= 41
    assert sum(len((SOURCE / file).read_text().splitlines()) for file in listed) <= 6400


def test_the_trainer_works_with_serving_and_the_tools_deleted(settings, tmp_path):
    left_out = shutil.ignore_patterns("serving", "tools", "__pycache__")
    shutil.copytree(SOURCE, tmp_path / "callgrove", ignore=left_out)
    given = {key: settings[key] for key in ("model", "data", "sampling")}
    program = (
        "import callgrove as cg; print(cg.__file__); "
        f"cg.train({given!r}, steps=1, reward=lambda task, episode: episode.tokens)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert Path(done.stdout.strip()).is_relative_to(tmp_path)
