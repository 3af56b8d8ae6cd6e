import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest
import support
from web import Server

import callgrove as cg

DOCS = support.ROOT / "docs"
PAGES = [*support.ROOT.glob("*.md"), *sorted(DOCS.glob("*.md"))]


def commands_of(text, folder):
    """Each command's words. A block that begins with a file's name is written there first."""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "sh":
            yield from map(shlex.split, block.splitlines())
        else:
            (folder / block.split("\n")[0].removeprefix("# ")).write_text(block)


def test_the_tutorial_runs(tiny, tmp_path, monkeypatch):
    """On a tiny model. Ray's step is left to tests/cluster/test_ray.py."""
    monkeypatch.chdir(tmp_path)
    small = "steps = 1\ntasks_per_step = 2\ngroup_size = 2\ndata.held_out = 2"
    text = (DOCS / "tutorial.md").read_text().replace("steps = 10", small)
    with ExitStack() as stack:
        for program, *words in commands_of(text.replace(cg.Config().model, tiny), tmp_path):
            if words[0] == "serve":
                server = stack.enter_context(Server(tmp_path / "log", tmp_path / words[1]))
            elif program == "callgrove":
                result = support.callgrove(*words)
                assert result.exit_code == 0, result.stderr
            elif words == ["ask.py"]:
                script = (tmp_path / "ask.py").read_text().replace("8000", server.port)
                assert b"assistant" in subprocess.check_output([sys.executable, "-c", script])
            elif "cluster.nodes=2" not in words:
                monkeypatch.setattr(sys, "argv", words)
                runpy.run_path(words[0], run_name="__main__")
    runs = {run.name: support.training_lines(run) for run in (tmp_path / "runs").iterdir()}
    assert runs.keys() == {"toy", "reward", "agent", "algorithm", "sharded"}
    assert all(lines and not lines[-1]["episodes/unscored"] for lines in runs.values())
    assert runs["agent"][0]["episodes/turns"] == 2
    assert (tmp_path / "home-model/model.safetensors").exists()


def test_the_reference_is_what_the_types_give():
    page = runpy.run_path(DOCS / "generate.py")["page"]()
    assert (DOCS / "configuration.md").read_text() == page, "Run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
