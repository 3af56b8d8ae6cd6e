from contextlib import ExitStack

import pytest
import support
from web import api

import callgrove as cg
from callgrove.chat.api_model import ApiModel
from callgrove.tools.collectors import collector_for


@pytest.mark.parametrize(
    "message",
    [
        {"content": "<think>Hm.</think>7"},
        {"content": "7", "reasoning_content": "Hm.\n"},
        {"content": "7", "reasoning_content": None, "reasoning": "Hm."},
    ],
)
def test_thinking_is_read_wherever_an_api_puts_it(message):
    with api(lambda body, headers: message) as url, ExitStack() as stack:
        functions = {"reward": cg.rewards.format}
        collector = collector_for(cg.Config(), functions, ApiModel(url, "m"), stack)
        task = cg.Task("1", support.ask("Q"))
        (group,) = collector.collect(cg.envs.single_turn, [task], batch=None)
    reply = group.episodes[0].reply
    assert (reply.reasoning, reply.content, group.rewards) == ("Hm.", "7", [1])


TOOLS = [support.tool("add", n="integer"), support.tool("sub", n="integer")]
SCHEMA = TOOLS[0]["function"]["parameters"]
ADD = {"type": "function", "function": {"name": "add"}}
CALLED = {"tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"n": 1}'}}]}


def asked_with(message, **options):
    """What the API is sent, and the episode's error."""
    bodies = []

    async def rollout(task, ctx):
        await ctx.chat(task.messages, TOOLS, **options)
        return 1

    with api(lambda body, headers: bodies.append(body) or message) as url, ExitStack() as stack:
        config, functions = cg.Config(limits={"unscored": 1.0}), {"reward": cg.rewards.format}
        collector = collector_for(config, functions, ApiModel(url, "m"), stack)
        (group,) = collector.collect(rollout, [cg.Task("1", support.ask("Q"))], batch=None)
    return bodies, (*group.episodes, *group.unscored)[0].error


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ("required", "required"),
        ("add", ADD),
        (["add"], {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ADD]}}),
    ],
)
def test_a_tool_choice_is_sent_in_openais_spelling_and_checked(choice, sent):
    (body,), error = asked_with(CALLED, tool_choice=choice)
    assert (body["tool_choice"], error) == (sent, None)
    assert "does not honour tool_choice" in asked_with("No.", tool_choice=choice)[1]


def test_a_schema_is_sent_and_checked_and_what_an_api_lacks_is_refused():
    (body,), error = asked_with('{"n": 1}', response_format=SCHEMA)
    assert (body["response_format"]["json_schema"]["schema"], error) == (SCHEMA, None)
    assert "does not honour response_format" in asked_with("{}", response_format=SCHEMA)[1]
    assert "does not honour tool_choice" in asked_with(CALLED, tool_choice="none")[1]
    for lacking in ({"prefill": "So"}, {"thinking_budget": 9}):
        bodies, error = asked_with("No.", **lacking)
        assert (bodies, "has no prefill or thinking_budget" in error) == ([], True)
