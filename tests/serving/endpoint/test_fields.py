"""Fields and routes beyond a plain conversation, through the official clients."""

import asyncio

import anthropic
import openai
import pytest
import scripted
import support
from google import genai
from google.genai import types
from scripted import in_turn
from web import chat, post

from callgrove.chat.template import ChatTemplate

ASK = support.ask("Hi")
ADD = support.tool("add", "Adds.", n="integer")["function"]


def talk(speak, *replies):
    """`speak` gets a client of each API, in a thread."""

    def with_clients(url, key):
        options = types.HttpOptions(base_url=url)
        with genai.Client(api_key=key, vertexai=False, http_options=options) as google:
            theirs = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
            speak(openai.OpenAI(base_url=url, api_key=key, max_retries=0), theirs, google)

    async def rollout(task, ctx):
        await asyncio.to_thread(with_clients, ctx.base_url, ctx.api_key)

    episode = scripted.episode(rollout, in_turn(*replies) if replies[1:] else lambda _: replies[0])
    assert episode.error is None
    return episode


def prompt_of(turn):
    return scripted.TEMPLATE.decode(turn.prompt_ids)


@pytest.mark.parametrize(
    ("path", "body", "reported"),
    [
        ("/chat/completions", chat(reasoning_effort="high", brand_new=1), "brand_new"),
        ("/chat/completions", chat(stream_options={"brand_new": 1}), "stream_options.brand_new"),
        (
            "/responses",
            {"input": "Hi", "client_metadata": {}, "reasoning": {"summary": "auto", "new": 1}},
            "reasoning.new",
        ),
        (
            "/messages",
            {
                "messages": [*ASK, {"role": "system", "content": "Be kind."}],
                "system": [{"type": "text", "text": "x-anthropic-billing-header: cc=1"}],
                "thinking": {"type": "adaptive", "display": "omitted"},
                "output_config": {"effort": "high"},
                "context_management": {"edits": []},
            },
            "context_management",
        ),
        (
            "/v1beta/models/m:generateContent",
            {
                "contents": [{"parts": [{"text": "Hi", "partMetadata": {}}]}],
                "generationConfig": {
                    "thinkingConfig": {"thinkingBudget": 99, "thinkingLevel": "HIGH"}
                },
            },
            "contents.parts.partMetadata",
        ),
    ],
)
def test_an_unknown_field_is_accepted_and_reported_once(path, body, reported, caplog):
    async def rollout(task, ctx):
        for number in "12":
            answer = await post(ctx, body, path, headers={"idempotency-key": number})
            assert answer.status_code == 200, answer.text

    episode = scripted.episode(rollout, lambda _: "Hello.")
    assert (episode.error, len(episode.turns)) == (None, 2)
    assert caplog.text.count("has no effect") == caplog.text.count(f"`{reported}`") == 1
    assert ("Be kind." in prompt_of(episode.turns[0])) == (path == "/messages")
    assert "billing" not in prompt_of(episode.turns[0])


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/chat/completions", chat(logprobs=True, top_logprobs=2), "`top_logprobs`"),
        ("/chat/completions", chat(functions=[ADD]), "`functions`"),
        ("/chat/completions", chat(repetition_penalty=1.1), "`repetition_penalty`"),
        ("/responses", {"input": "Hi", "conversation": "conv_1"}, "`conversation`"),
        ("/messages", {"messages": ASK, "mcp_servers": [{}]}, "`mcp_servers`"),
        (
            "/v1beta/models/m:generateContent",
            {"contents": [{"parts": [{"fileData": {"fileUri": "x"}}]}]},
            "`fileData`",
        ),
    ],
)
def test_what_would_change_the_result_is_refused(path, body, cause):
    async def rollout(task, ctx):
        answer = await post(ctx, body, path)
        assert (answer.status_code, cause in answer.text) == (400, True), answer.text
        await post(ctx, chat(presence_penalty=0, logit_bias={}, top_logprobs=0))

    episode = scripted.episode(rollout, lambda _: "Hello.")
    assert (episode.error, len(episode.turns)) == (None, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_n_samples_is_a_turn_and_has_its_logprobs(stream):
    def speak(client, _, google):
        asked = {"model": "m", "messages": ASK, "n": 2, "logprobs": True}
        if stream:
            with client.chat.completions.stream(**asked) as events:
                answer = events.get_final_completion()
        else:
            answer = client.chat.completions.create(**asked)
        assert [one.message.content for one in answer.choices] == ["One é日.", "Two."]
        tokens = answer.choices[0].logprobs.content
        assert b"".join(bytes(one.bytes) for one in tokens).decode() == "One é日."
        assert {one.logprob for one in tokens} == {-1}
        kept = [*ASK, answer.choices[0].message.model_dump(include={"role", "content"}), *ASK]
        client.chat.completions.create(model="m", messages=kept)
        settings = {"candidate_count": 2, "response_logprobs": True}
        found = google.models.generate_content(model="m", contents="Yo", config=settings).candidates
        assert [one.content.parts[0].text for one in found] == ["A.", "B."]
        assert "".join(one.token for one in found[1].logprobs_result.chosen_candidates) == "B."

    turns = talk(speak, "One é日.", "Two.", "Well.", "A.", "B.").turns
    assert [turn.parent for turn in turns] == [None, None, turns[0], None, None]


@pytest.mark.parametrize("stream", [False, True])
def test_namespaced_and_custom_tools_come_back_as_they_were_offered(stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "GO" /.+/'}
    run = {"type": "custom", "name": "run", "format": grammar}
    maths = {
        "type": "namespace",
        "name": "maths",
        "description": "",
        "tools": [{"type": "function", **ADD}],
    }

    def speak(client, *_):
        items = [{"type": "additional_tools", "role": "developer", "tools": [maths]}, *ASK]
        asked = {"model": "m", "tools": [run, {"type": "web_search"}]}
        if stream:
            *_, last = client.responses.create(input=items, stream=True, **asked)
        answer = last.response if stream else client.responses.create(input=items, **asked)
        add, written = answer.output
        assert (add.type, add.namespace, add.name) == ("function_call", "maths", "add")
        assert (written.type, written.name, written.input) == ("custom_tool_call", "run", "GO on")
        results = [
            {"type": f"{one.type}_output", "call_id": one.call_id, "output": "ok"}
            for one in answer.output
        ]
        client.responses.create(input=[*items, *answer.output, *results], **asked)

    first, second = talk(speak, "maths__add( n = 1 )\nrun(input='GO on')", "Done.").turns
    assert second.parent is first
    assert 'start: "GO"' in prompt_of(first)


def test_a_custom_tool_and_a_failed_result_in_chat_completions():
    def speak(client, *_):
        asked = {"model": "m", "tools": [{"type": "custom", "custom": {"name": "run"}}]}
        said = client.chat.completions.create(messages=ASK, **asked).choices[0].message
        (call,) = said.tool_calls
        assert (call.type, call.custom.input) == ("custom", "ls")
        result = {"role": "tool", "tool_call_id": call.id, "content": "No.", "is_error": True}
        client.chat.completions.create(messages=[*ASK, said, result], **asked)

    first, second = talk(speak, "run( input = 'ls' )", "Done.").turns
    assert (second.parent, second.messages[-1]["content"]) == (first, "Error: No.")


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_reaches_each_client_and_is_known_when_it_comes_back(stream):
    def speak(client, claude, google):
        asked = {"model": "m", "max_tokens": 99, "thinking": {"type": "adaptive"}}
        if stream:
            with claude.messages.stream(messages=ASK, **asked) as events:
                blocks = events.get_final_message().content
        else:
            blocks = claude.messages.create(messages=ASK, **asked).content
        assert (blocks[0].thinking, blocks[1].text) == ("Hm.", "Yes.")
        claude.messages.create(
            messages=[*ASK, {"role": "assistant", "content": blocks}, *ASK], **asked
        )

        asked = {"model": "m", "reasoning": {"summary": "auto"}}
        if stream:
            with client.responses.stream(input="Yo", **asked) as events:
                answer = events.get_final_response()
        else:
            answer = client.responses.create(input="Yo", **asked)
        assert (answer.output[0].summary[0].text, answer.output_text) == ("Hm.", "Yes.")
        client.responses.create(input=[*support.ask("Yo"), *answer.output, *ASK], **asked)

        talking = google.chats.create(
            model="m", config={"thinking_config": {"include_thoughts": True}}
        )
        answer = next(talking.send_message_stream("Hey")) if stream else talking.send_message("Hey")
        assert [(part.text, part.thought) for part in answer.parts] == [
            ("Hm.", True),
            ("Yes.", None),
        ]

    turns = talk(speak, "<think>Hm.</think>Yes.").turns
    assert [turn.parent for turn in turns] == [None, turns[0], None, turns[2], None]


def test_each_api_counts_the_tokens_of_the_prompt_and_records_nothing():
    counts = []

    def speak(client, claude, google):
        tool = {"name": "add", "description": "Adds.", "input_schema": ADD["parameters"]}
        tools = [{"type": "function", **ADD}]
        counts.append(
            claude.messages.count_tokens(model="m", messages=ASK, tools=[tool]).input_tokens
        )
        counts.append(
            client.responses.input_tokens.count(model="m", input="Hi", tools=tools).input_tokens
        )
        counts.append(google.models.count_tokens(model="m", contents="Hi").total_tokens)
        client.responses.create(model="m", input="Hi", tools=tools)
        client.responses.create(model="m", input="Hi")

    with_tools, without = (len(turn.prompt_ids) for turn in talk(speak, "Hello.").turns)
    assert counts == [with_tools, with_tools, without]


def test_a_request_sets_the_templates_variables_and_cannot_replace_the_template(
    monkeypatch, caplog
):
    tokenizer = support.tokenizer()
    monkeypatch.setattr(
        tokenizer, "chat_template", "{{ mood or 'calm' }}" + tokenizer.chat_template
    )
    monkeypatch.setattr(scripted, "TEMPLATE", ChatTemplate(tokenizer))

    def speak(client, *_):
        for options in ({"mood": "glad"}, {"chat_template": "Mine", "tokenize": False}, {}):
            client.chat.completions.create(
                model="m", messages=ASK, extra_body={"chat_template_kwargs": options}
            )

    assert [prompt_of(turn)[:4] for turn in talk(speak, "Hello.").turns] == ["glad", "calm", "calm"]
    assert "`chat_template_kwargs.chat_template` has no effect" in caplog.text
