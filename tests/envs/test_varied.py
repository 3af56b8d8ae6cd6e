"""Tools that are shown as they were written, and the rollout that varies how they are shown."""

import asyncio
from types import SimpleNamespace

import scripted
import support

import callgrove as cg
from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import VerbatimTool, as_tool, in_python_terms, tool_name

WHOLE = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
BY_FIELD = "{% for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}"
WRITTEN = {
    "name": "move",
    "parameters": {
        "type": "dict",
        "properties": {
            "type": {"type": "array", "items": {"type": "float"}},
            "to": {"type": "dict", "default": {"type": "object"}},
        },
    },
}


def template_with(listing):
    return ChatTemplate(support.tokenizer(listing + support.CHATML), parser=lambda text, tools: [])


def test_a_template_that_prints_tools_whole_shows_the_written_spelling():
    template, asked = template_with(WHOLE), support.ask("Go.")
    usual = template.render(asked, [as_tool(WRITTEN)]).text
    written = template.render(asked, [VerbatimTool(WRITTEN)]).text
    assert usual.startswith('{"type": "function"')
    assert written.startswith('{"name": "move", "parameters": {"type": "dict"')


def test_any_other_template_gets_the_usual_shape():
    template, asked = template_with(BY_FIELD), support.ask("Go.")
    shown = template.render(asked, [VerbatimTool(WRITTEN)]).text
    assert shown == template.render(asked, [as_tool(WRITTEN)]).text
    assert '"type": "number"' in shown


def test_respelling_changes_types_and_no_value():
    respelled = in_python_terms(as_tool(WRITTEN))
    assert (respelled.written, respelled) == (WRITTEN, as_tool(WRITTEN))


def test_evaluation_does_not_choose_tools_by_the_answer():
    tools, shown = [support.tool(f"rain_{n}") for n in range(9)], []

    async def chat(messages, tools):
        shown.extend(map(tool_name, tools))

    answer = [cg.ToolCall("pay", {})]
    task = cg.Task("a", tuple(support.ask("Rain?")), (*tools, support.tool("pay")), answer)
    asyncio.run(cg.envs.varied(task, SimpleNamespace(training=False, chat=chat)))
    assert (len(shown), "pay" in shown) == (8, False)


def test_groups_differ_in_number_order_and_spelling_and_keep_what_is_needed():
    names = "forecast rain_radar pay sing ping".split()
    earlier = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"name": "ping", "arguments": {}}],
    }
    messages = [*support.ask("Hi"), earlier, *support.ask("Is rain on the radar?")]
    row = {"messages": messages, "tools": list(map(support.tool, names))}
    tasks = support.tasks_in([row | {"answer": [{"name": "forecast", "arguments": {}}]}] * 40)
    config, actor = cg.Config(group_size=2), scripted.Actor(lambda prompt: "No.")

    async def rollout(task, ctx):
        await cg.envs.varied(task, ctx, others=1)

    seen = set()
    for group in scripted.collected(rollout, actor, tasks, config):
        first, second = (episode.last_turn.tools for episode in group.episodes)
        assert repr(first) == repr(second)
        seen.add((tuple(map(tool_name, first)), isinstance(first[0], VerbatimTool)))
    needed = frozenset(["forecast", "ping"])
    assert {frozenset(shown) for shown, _ in seen} == {needed, needed | {"rain_radar"}}
    assert len({shown for shown, _ in seen}) > 4
    assert {is_respelled for _, is_respelled in seen} == {True, False}
