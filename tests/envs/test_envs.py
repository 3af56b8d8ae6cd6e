import pytest
import support

import callgrove as cg
from callgrove.data.splits import Splits
from callgrove.envs import assistant

VERBS = "open close paint weigh count sell clean move find lock rent fix hide pack ship".split()
NOUNS = "door boat lamp desk coat bike book drum kite vase rope tent".split()
NOUNS += "sofa oven ring map pen cup box hat".split()


def test_held_out_tasks_share_no_value_and_no_phrasing_with_training():
    def values_and_phrasings(tasks):
        values, phrasings = set(), set()
        for task in tasks:
            text = task.messages[0]["content"]
            for value in (value for call in task.answer for value in call.arguments.values()):
                assert str(value) in task.messages[0]["content"]
                values.add(value)
                text = text.replace(str(value), "_")
            phrasings.add(text)
        return values | phrasings

    held_out, train = assistant.tasks(held_out=True), assistant.tasks(held_out=False)
    assert len({task.messages[0]["content"] for task in held_out}) == 300
    assert len({call.name for task in held_out for call in task.answer}) == 6
    assert {len(task.answer) for task in held_out} == {0, 1, 2}
    assert not any("(" in tool["function"]["description"] for tool in held_out[0].tools)
    assert not values_and_phrasings(held_out) & values_and_phrasings(train)


def test_a_stored_run_on_the_first_built_in_task_still_has_its_tasks(tiny, tmp_path):
    first = Splits(*(assistant.tasks(held_out=side, version=1) for side in (False, True)))
    assert first.digest.startswith("2400+300:e20584d036282d5b1a8436cebc03f7eb")  # As released.

    small = {"tasks_per_step": 1, "group_size": 2, "sampling.max_tokens": 2, "algorithm": "grpo"}
    out = cg.train(
        small, model=tiny, out=tmp_path, steps=1, data={"built_in": 1, "held_out": 2}
    ).out
    lines = (out / "config.toml").read_text().splitlines()
    kept = [line for line in lines if not line.startswith(("built_in ", "guidance "))]
    (out / "config.toml").write_text("\n".join(kept))
    assert support.document("eval", out)["tasks"] == 2
    assert cg.train(out=out, resume=True, steps=2).steps == 2


@pytest.fixture
def catalogue(settings, tmp_path):
    """300 tools, and tasks of which one in four shares no word with the tool that it needs."""
    tools = [support.tool(f"{verb}_{noun}", f"{verb} a {noun}") for verb in VERBS for noun in NOUNS]
    requests = ["Paint my kite", "Please lock the oven", "Ship that hat", "Zzz"]
    names = ["paint_kite", "lock_oven", "ship_hat", "ship_hat"]
    rows = [
        {"messages": support.ask(request), "answer": [{"name": name, "arguments": {}}]}
        for request, name in zip(requests, names, strict=True)
    ]
    data = {
        "train": support.write_lines(tmp_path / "tasks.jsonl", rows),
        "tools": support.write_lines(tmp_path / "tools.jsonl", tools),
    }
    assert len(tools) == 300
    return settings | {"data": data, "reward": "calls", "tasks_per_step": 4, "steps": 1}


def test_a_shortlist_of_300_tools_fits_the_context_and_its_misses_are_logged(catalogue):
    out = cg.train(
        catalogue | {"retriever.model": "keywords"}, rollout={"use": "shortlist", "k": 5}
    ).out
    shown = {}
    for episode in support.read_lines(out / "episodes/step-000001.jsonl"):
        tools = episode["turns"][0]["tools"]
        assert len(tools) == 5
        assert shown.setdefault(episode["task"], tools) == tools
    (line,) = support.training_lines(out)
    assert (line["tools/expected_not_shown"], line["episodes/unscored"]) == (0.25, 0)


def test_all_300_tools_do_not_fit_and_are_not_cut(catalogue):
    with pytest.raises(cg.InputError, match=r"context of 2048.*rollout=shortlist"):
        cg.train(**catalogue)
