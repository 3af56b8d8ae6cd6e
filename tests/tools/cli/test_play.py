import pytest
import support

import callgrove as cg
from callgrove.chat.tools import VerbatimTool

TOOL = support.tool("f", "Old words.", city="string")


async def twice(task, ctx):
    """As an environment does, it shows texts that are not the task's."""
    messages = [{"role": "system", "content": "Old rules."}, *support.ask("Old request.")]
    tools = [VerbatimTool(TOOL["function"])] if task.id == "3" else [TOOL]
    reply = await ctx.chat(messages, tools)
    await ctx.chat([*messages, reply, *support.ask("Go on.")], tools)
    return len(ctx.turns[1].added_messages) == 2


@pytest.fixture
def run(settings):
    template = "{{ tools | tojson }}" + support.CHATML_WITH_TOOLS
    return cg.train(settings, steps=1, rollout=f"{__file__}:twice", chat={"template": template}).out


def test_a_task_is_named_by_the_id_in_the_runs_files(run):
    for file in ("eval-000001.jsonl", "step-000001.jsonl"):
        name = support.read_lines(run / "episodes" / file)[-1]["task"]
        assert support.document("play", run, "--task", name)["task"] == name
    for step in (0, 1):
        row = support.read_lines(run / f"episodes/eval-00000{step}.jsonl")[0]
        played = support.document("play", f"{run}@{step}", "--task", row["task"])
        assert played["reply"] == [[row["turns"][-1]["reply"]["text"], ""]]


@pytest.mark.parametrize("task", ["2", "3"])
def test_edits_reach_every_call_and_a_useless_one_is_refused(run, task):
    edits = ["--prompt=New request.", "--system=New rules.", "--describe=f=New words."]
    shown = support.callgrove(
        "play", run, "--task", task, *edits, "--describe=f/city=A town."
    ).stdout
    assert "Old" not in shown
    assert all(
        text in shown for text in ("New request", "New rules", "New words", "A town", "Go on")
    )
    assert "right, in 2 turns" in shown
    assert "Did you mean 'f/city'" in support.callgrove("play", run, "--describe=f/cty=A").stderr
