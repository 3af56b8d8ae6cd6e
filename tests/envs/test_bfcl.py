"""BFCL's own tasks, played by a script in place of the model."""

import json
from dataclasses import replace
from functools import partial

import pytest
import scripted
import support

import callgrove as cg
from callgrove.chat.parsing import auto
from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import tool_name
from callgrove.envs.benchmarks.bfcl import MULTI_TURN, in_steps, tasks
from callgrove.envs.benchmarks.bfcl_apis import Apis
from callgrove.envs.benchmarks.bfcl_package import package

pytest.importorskip("bfcl_eval", reason="pip install --no-deps bfcl-eval")
MALFORMED = '<tool_call>\n{"name": '


@pytest.fixture(autouse=True)
def any_syntax(monkeypatch):
    template = ChatTemplate(support.tokenizer(), parser=lambda text, tools: auto(text, tools))
    monkeypatch.setattr(scripted, "TEMPLATE", template)


def task_named(name):
    category = name.rpartition("_")[0]
    return next(task for task in tasks(category) if task.id == name)


def entry_of(task):
    return package().entries(task.extra["category"])[task.id]


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def gold(task):
    read = Apis(package(), entry_of(task)).read_call
    return [
        ["\n".join(calling(c.name, **c.arguments) for c in step) for step in in_steps(calls)]
        + ["Done."]
        for calls in (list(map(read, truth)) for truth in entry_of(task).truth)
    ]


def played(task, *requests, **settings):
    # The script reads no prompt, and thirty tools would take most of the test's time.
    task = replace(task, tools=task.tools[:1])
    replies = (text for request in requests for text in request)
    return scripted.played(cg.envs.bfcl, task, scripted.saying(*replies), **settings)


@pytest.mark.parametrize("category", MULTI_TURN)
def test_gold_replies_pass_and_silence_fails(category):
    for task in list(tasks(category))[38::40]:  # 38 has more calls than a request has steps.
        assert played(task, *gold(task)).reward == cg.Reward(1.0, True), task.id
        assert played(task).reward == cg.Reward(0.0, False), task.id


def test_a_request_needs_the_right_state_and_every_result():
    task = task_named("multi_turn_base_0")
    first, second, *rest = gold(task)
    looks_first = played(task, [calling("ls"), *first], second, *rest)
    assert looks_first.reward.correct
    assert played(task, [first[0] + MALFORMED, *first[1:]], second, *rest).reward == cg.Reward(
        0, True
    )
    litters = played(task, first, [calling("touch", file_name="x"), *second], *rest)
    assert litters.reward == cg.Reward(0.25, False)
    assert "grep" in second[1]  # It changes nothing, so only its result shows that it is missing.
    assert played(task, first, [second[0], "Done."], *rest).reward == cg.Reward(0.25, False)


def test_a_missing_tool_is_offered_at_its_turn():
    task = task_named("multi_turn_miss_func_0")
    assert "sort" not in [tool["function"]["name"] for tool in task.tools]
    messages = played(task, *gold(task)).last_turn.messages
    (offer,) = [m["content"] for m in messages if "more functions" in m["content"]]
    assert "'name': 'sort'" in offer


def test_a_model_that_never_stops_calling_is_stopped():
    episode = played(task_named("multi_turn_base_0"), [calling("ls")] * 50)
    assert (len(episode.turns), episode.reward.correct) == (21, False)


def test_a_call_is_never_run_as_code(tmp_path):
    task, mark = next(t for t in tasks() if "MathAPI" in entry_of(t).row["involved_classes"]), "x"
    apis, code = Apis(package(), entry_of(task)), f"open({str(tmp_path / mark)!r}, 'w')"
    for call in (
        cg.ToolCall(code, {}),
        cg.ToolCall("open", {"file": str(tmp_path / mark), "mode": "w"}),
        cg.ToolCall("add", {f"a={code},b": 1}),
        cg.ToolCall("_load_scenario", {"scenario": {}}),
        cg.ToolCall("power", {"base": 9, "exponent": 9**12}),
        cg.ToolCall("logarithm", {"value": 2, "base": 3, "precision": "20000"}),
    ):
        assert apis.result(call).startswith("Error during execution: ")
    assert not list(tmp_path.iterdir())
    assert apis.result(cg.ToolCall("power", {"base": 9, "exponent": 2})) == '{"result": 81}'


def test_a_guide_plays_the_answers():
    task = task_named("multi_turn_miss_param_0")
    config = cg.Config(group_size=1, guidance=True)
    task = replace(task, tools=task.tools[:1])
    (group,) = scripted.collected(cg.envs.bfcl, scripted.Actor(lambda _: "No."), [task], config)
    assert group.guide.reward.correct
    assert all(turn.given for turn in group.guide.turns)


TRIANGLE = calling("calculate_triangle_area", base=10, height=5)


@pytest.mark.parametrize(
    ("name", "text", "value", "correct"),
    [
        ("simple_python_0", TRIANGLE, 1, True),
        ("simple_python_0", TRIANGLE.replace("10", '"10"'), 0, False),
        ("simple_python_0", TRIANGLE + MALFORMED, 0, True),
        ("simple_python_0", "", 0, False),
        ("irrelevance_0", "I cannot.", 1, True),
        ("irrelevance_0", MALFORMED, 0, True),
        ("irrelevance_0", TRIANGLE + MALFORMED, 0, False),
        ("live_relevance_0-0-0", TRIANGLE, 1, True),
        ("live_relevance_0-0-0", "I cannot.", 0, False),
    ],
)
def test_a_reply_is_judged_as_on_the_leaderboard(name, text, value, correct):
    assert played(task_named(name), [text]).reward == cg.Reward(value, correct)


@pytest.mark.parametrize("category", ["simple_java", "simple_javascript"])
def test_other_languages_take_their_arguments_as_source_code(category):
    plain = (task for task in tasks(category) if task.id != "simple_java_1")  # It has a HashMap.
    task = next(task for task in plain if "true" in task.answer[0].arguments.values())
    call, shown = task.answer[0], task.tools[0]["function"]["parameters"]["properties"]
    assert {about["type"] for about in shown.values()} == {"string"}
    typed = {key: value == "true" or value for key, value in call.arguments.items()}
    assert played(task, [calling(call.name, **call.arguments)]).reward.correct
    assert not played(task, [calling(call.name, **typed)]).reward.correct


def test_tools_are_spelled_as_the_leaderboard_shows_them(monkeypatch):
    listing = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    template = ChatTemplate(support.tokenizer(listing + support.CHATML), parser=lambda *_: [])
    monkeypatch.setattr(scripted, "TEMPLATE", template)
    task = task_named("irrelevance_4")
    published = json.dumps(entry_of(task).row["function"][0])
    assert '"type": "dict"' in published
    assert template.decode(played(task, ["No."]).last_turn.prompt_ids).startswith(published)


def test_only_training_is_shown_fewer_tools():
    task = task_named("multi_turn_base_0")
    needed = {call.partition("(")[0] for calls in entry_of(task).truth for call in calls}

    def shown(batch):
        rollout, actor = partial(cg.envs.bfcl, others=2), scripted.Actor(lambda prompt: "No.")
        (group,) = scripted.collected(rollout, actor, [task], cg.Config(group_size=1), batch=batch)
        return set(map(tool_name, group.episodes[0].last_turn.tools))

    assert (needed <= shown("1"), len(shown("1"))) == (True, len(needed) + 2)
    assert len(shown(None)) == len(task.tools)
