"""Each official client, in its own spelling, gets what it asks for from random weights."""

import asyncio
import json

import anthropic
import families
import openai
import pydantic
import pytest
import scripted
import support
from google import genai
from google.genai import types
from web import chat, post

import callgrove as cg
from callgrove.chat.constraints.matching import Lexicon
from callgrove.chat.template import ChatTemplate
from callgrove.engine.sampling.sampler import BuiltinSampler

FUNCTIONS = [support.tool(name, "Does.", on="boolean")["function"] for name in ("lamp", "fan")]
ASK = support.ask("Hi")
THINKER = ChatTemplate(families.stand_in_tokenizer(families.template("qwen3_5_think")))


class Verdict(pydantic.BaseModel):
    fair: bool
    note: bool | None


def turns_of(talk, monkeypatch, template=scripted.TEMPLATE):
    async def rollout(task, ctx):
        await asyncio.to_thread(talk, ctx.base_url, ctx.api_key)

    monkeypatch.setattr(scripted, "TEMPLATE", template)
    model = support.model(vocab_size=len(template.tokenizer))
    model.lexicon = Lexicon(lambda: template.tokenizer)
    config = cg.Config(group_size=1, limits={"unscored": 1.0}, sampling={"max_tokens": 48})
    tasks = [cg.Task("1", ASK)]
    (group,) = scripted.collected(rollout, BuiltinSampler(model, 4096), tasks, config)
    assert [episode.error for episode in group.unscored] == []
    return group.episodes[0].turns


def gemini(url, key, **config):
    options = types.HttpOptions(base_url=url)
    with genai.Client(api_key=key, vertexai=False, http_options=options) as client:
        return client.models.generate_content(model="m", contents="Hi", config=config)


def by_chat(url, key):
    client = openai.OpenAI(base_url=url, api_key=key).chat.completions
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    fan = {"type": "function", "function": {"name": "fan"}}
    among = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [fan]}}
    for choice in ("required", fan, among):
        answer = client.create(model="m", messages=ASK, tools=tools, tool_choice=choice).choices[0]
        assert answer.finish_reason == "tool_calls"
        yield [
            (c.function.name, json.loads(c.function.arguments)) for c in answer.message.tool_calls
        ]
    yield client.parse(model="m", messages=ASK, response_format=Verdict).choices[0].message.parsed


def by_responses(url, key):
    client = openai.OpenAI(base_url=url, api_key=key).responses
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    fan = {"type": "function", "name": "fan"}
    for choice in ("required", fan, {"type": "allowed_tools", "mode": "required", "tools": [fan]}):
        answer = client.create(model="m", input="Hi", tools=tools, tool_choice=choice)
        type(answer).model_validate(answer.to_dict())
        yield [(call.name, json.loads(call.arguments)) for call in answer.output]
    with client.stream(model="m", input="Hi", text_format=Verdict) as events:
        yield events.get_final_response().output_parsed


def by_messages(url, key):
    client = anthropic.Anthropic(base_url=url, api_key=key).messages
    tools = [{"name": f["name"], "input_schema": f["parameters"]} for f in FUNCTIONS]
    usual = {"model": "m", "max_tokens": 48, "messages": ASK}
    for choice in ({"type": "any"}, {"type": "tool", "name": "fan"}):
        answer = client.create(**usual, tools=tools, tool_choice=choice)
        yield [(block.name, block.input) for block in answer.content]
    yield client.parse(**usual, output_format=Verdict).parsed_output


def by_gemini(url, key):
    declared = [{"name": f["name"], "parameters_json_schema": f["parameters"]} for f in FUNCTIONS]
    for names in (None, ["fan"]):
        calling = {"function_calling_config": {"mode": "ANY", "allowed_function_names": names}}
        answer = gemini(url, key, tools=[{"function_declarations": declared}], tool_config=calling)
        yield [(call.name, call.args) for call in answer.function_calls]
    yield gemini(url, key, response_mime_type="application/json", response_schema=Verdict).parsed


@pytest.mark.parametrize("talk", [by_chat, by_responses, by_messages, by_gemini])
def test_a_required_call_and_a_schema_are_honoured(talk, monkeypatch):
    heard = []
    turns = turns_of(lambda *access: heard.extend(talk(*access)), monkeypatch)
    required, *named, verdict = heard
    for name, arguments in required:
        assert (name in ("lamp", "fan"), arguments in ({"on": True}, {"on": False})) == (True, True)
    assert [{name for name, _ in calls} for calls in named] == [{"fan"}] * len(named)
    assert (bool(required), type(verdict)) == (True, Verdict)
    assert [turn.constraint is not None for turn in turns] == [True] * len(heard)


def test_each_client_sets_a_thinking_budget(monkeypatch):
    def talk(url, key):
        client = openai.OpenAI(base_url=url, api_key=key)
        client.chat.completions.create(
            model="m", messages=ASK, extra_body={"thinking_token_budget": 1}
        )
        client.responses.create(model="m", input="Hi", extra_body={"thinking_token_budget": 2})
        anthropic.Anthropic(base_url=url, api_key=key).messages.create(
            model="m", max_tokens=48, messages=ASK, thinking={"type": "enabled", "budget_tokens": 3}
        )
        gemini(url, key, thinking_config={"thinking_budget": 4})

    closer = THINKER.tokenizer.convert_tokens_to_ids("</think>")
    turns = turns_of(talk, monkeypatch, THINKER)
    assert [turn.sampled_ids.index(closer) for turn in turns] == [1, 2, 3, 4]


def test_a_client_is_sent_what_follows_its_prefill_and_can_go_on_from_the_whole():
    def talk(url, key):
        begun = [*ASK, {"role": "assistant", "content": "It is"}]
        client = anthropic.Anthropic(base_url=url, api_key=key).messages
        with client.stream(model="m", max_tokens=48, messages=begun) as events:
            assert events.get_final_text() == " late."
        whole = [*ASK, {"role": "assistant", "content": "It is late."}, *ASK, begun[-1]]
        vllms = {"continue_final_message": True, "add_generation_prompt": False}
        client = openai.OpenAI(base_url=url, api_key=key).chat.completions
        answer = client.create(model="m", messages=whole, extra_body=vllms)
        assert answer.choices[0].message.content == " dark."

    async def rollout(task, ctx):
        await asyncio.to_thread(talk, ctx.base_url, ctx.api_key)

    episode = scripted.episode(rollout, scripted.in_turn(" late.", " dark."))
    assert episode.error is None
    first, second = episode.turns
    assert (first.reply.text, second.parent) == ("It is late.", first)


SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"not": {"type": "null"}}}}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (chat(tool_choice={"type": "function", "function": {"name": "f"}}), "not offered"),
        (chat(response_format={"type": "json_schema"}), "has a `schema` if"),
        (chat(response_format=SCHEMA), "cannot be enforced"),
        (chat(continue_final_message=True), "end with an assistant's message"),
        (chat(add_generation_prompt=False), "`continue_final_message` only"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_the_episode_goes_on(body, cause):
    async def rollout(task, ctx):
        answer = await post(ctx, body)
        assert (answer.status_code, cause in answer.text) == (400, True), answer.text
        await post(ctx, chat())

    episode = scripted.episode(rollout, scripted.in_turn("Hello."))
    assert (episode.error, len(episode.turns)) == (None, 1)
