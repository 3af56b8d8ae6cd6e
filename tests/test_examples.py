import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import support

EXAMPLES = sorted((support.ROOT / "examples").glob("0*"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_is_short_and_runs(example, tiny, tmp_path):
    assert len(example.read_text().splitlines()) < 60
    settings = {"model": tiny, "out": tmp_path / "run", "steps": 2, "group_size": 2}
    if example.suffix == ".py":
        runpy.run_path(example)["main"](**settings, tasks_per_step=2, data={"held_out": 4})
    else:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        arguments = [f"{key}={value}" for key, value in settings.items()]
        subprocess.run(["sh", example, *arguments], env=os.environ | {"PATH": path}, check=True)
    lines = support.training_lines(settings["out"])
    assert [(line["step"], line["episodes/unscored"]) for line in lines] == [(1, 0), (2, 0)]
    assert support.weights(settings["out"])
