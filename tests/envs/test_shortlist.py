import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import embedders
import pytest
import scripted
import support
from embedders import TOOLS, names

import callgrove as cg
from callgrove.envs.shortlist import needed_tools, query_of, text_of
from callgrove.models.retrieval.encoder import Encoder
from callgrove.training.evaluation import evaluation_of

TASK = cg.Task("t", support.ask("unbar my mug"), TOOLS, [cg.ToolCall("fix_desk", {})])
SHORTLIST = cg.envs.ROLLOUTS["shortlist"]


@pytest.fixture
def model(tmp_path):
    return embedders.save(tmp_path / "embedder")


def groups_of(rollout, model, tasks=(TASK,), batch="1"):
    config = cg.Config(group_size=2, retriever={"model": model})
    actor = scripted.Actor(lambda prompt: "No.")
    return scripted.collected(rollout, actor, tasks, config, batch=batch)


def shown(*arguments, **options):
    """The list of each episode of the last task."""
    return [names(e.turns[0].tools) for e in groups_of(*arguments, **options)[-1].episodes]


def test_the_default_model_finds_a_tool_that_shares_no_word_with_the_request():
    tools = [
        support.tool("play_music", "Play a song"),
        support.tool("getForecast", "The weather in a city"),
        support.tool("send_email", "Send a message to a contact"),
    ]
    task = cg.Task("t", support.ask("Will it rain tomorrow?"), tools)
    try:
        found = cg.shortlist(task, 1)
    except cg.InputError as error:
        pytest.skip(f"It cannot be downloaded: {error}")
    assert names(found) == ["getForecast"]
    assert names(cg.shortlist(task, 1, model="keywords")) == ["play_music"]


def test_the_nearest_tools_come_in_the_catalogues_order(model):
    for tool in TOOLS:
        task = replace(TASK, messages=support.ask(text_of(tool)))
        assert cg.shortlist(task, 1, model=model) == [tool]
        assert (five := cg.shortlist(task, 5, model=model)) == [t for t in TOOLS if t in five]


def test_with_k_or_fewer_tools_no_model_is_needed(tmp_path):
    assert cg.shortlist(TASK, len(TOOLS), model=tmp_path / "gone") == TOOLS
    with pytest.raises(cg.InputError, match=r"(?s)no model or run at .*gone.*`keywords`"):
        cg.shortlist(TASK, 3, model=tmp_path / "gone")


def test_the_newest_message_leads_the_request():
    answer = {"role": "assistant", "content": "Done"}
    assert query_of([*support.ask("First"), answer, *support.ask("Then")]) == "Then\nFirst"


def test_a_rollout_and_its_threads_use_the_runs_model_whatever_the_batch(model):
    async def in_a_pool(task, ctx):
        with ThreadPoolExecutor() as pool:
            await ctx.chat(task.messages, await asyncio.wrap_future(pool.submit(three, task)))

    three = partial(cg.shortlist, k=3)
    other = replace(TASK, id="other", messages=support.ask("colour my ship please " * 3))
    expected = {name: names(three(TASK, model=name)) for name in (model, "keywords")}
    assert expected[model] != expected["keywords"]
    for name, tools in expected.items():
        assert shown(partial(SHORTLIST, k=3), name, [other, TASK]) == [tools] * 2
        assert shown(in_a_pool, name) == [tools] * 2


def test_the_tool_loop_uses_the_runs_model(model):
    def paint():
        """a boat"""

    def hide():
        """a cup"""

    loop = partial(cg.envs.tools, functions=[paint, hide], k=1)
    assert shown(loop, model, [cg.Task("t", support.ask("hide a cup"))]) == [["hide"]] * 2
    with pytest.raises(cg.InputError, match="no model or run at"):
        shown(loop, f"{model}/gone")


def test_needed_tools_are_put_in_for_training_alone(model):
    plain = names(cg.shortlist(TASK, 3, model=model))
    assert "fix_desk" not in plain
    rollout = partial(SHORTLIST, k=3, needed=True)
    wanted = {"fix_desk", *names(cg.shortlist(TASK, 2, model=model))}
    assert shown(rollout, model) == [[name for name in names(TOOLS) if name in wanted]] * 2
    assert shown(rollout, model, batch=None) == [plain]
    with pytest.raises(cg.InputError, match="needed=True is for training"):
        cg.shortlist(TASK, 3, model=model, needed=True)


def test_evaluation_reports_recall_if_the_rollout_chooses_tools():
    calls = [cg.ToolCall(name, {}) for name in ("fix_desk", "hide_cup")]
    half = replace(TASK, id="half", messages=support.ask("fix desk"), answer=calls)
    tasks = [half, replace(half, id="all", answer=calls[:1]), replace(half, id="no", answer=[])]

    def measured(rollout):
        return evaluation_of(groups_of(rollout, "keywords", tasks, batch=None)).measured

    assert measured(partial(SHORTLIST, k=1)) == {"recall": 0.75}
    assert measured(cg.envs.single_turn) == {}


def test_a_large_catalogue_is_embedded_once_and_off_the_event_loop(model, monkeypatch):
    threads, tool_ids = [], Encoder.tool_ids

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        return tool_ids(*arguments)

    async def own(task, ctx):
        await ctx.chat(task.messages, cg.shortlist(task, 3))

    monkeypatch.setattr(Encoder, "tool_ids", noted)
    large = replace(TASK, tools=[support.tool(f"sell_{n}") for n in range(300)])
    assert len(shown(own, model, [large, replace(large, id="other")])[0]) == 3
    assert len(threads) == 1
    assert threads != ["rollouts"]


def test_a_tool_is_needed_for_a_question_about_its_argument_too():
    tools = (support.tool("track", number="string"), support.tool("clock"))
    task = cg.Task("t", support.ask("Hm?"), tools, [], {"missing_arguments": ["number"]})
    assert needed_tools(task) == {"track"}
