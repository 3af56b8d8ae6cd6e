"""The official clients, each in a conversation with two calls, streamed and not."""

import asyncio
import json

import anthropic
import openai
import pytest
import scripted
import support
from google import genai
from google.genai import types
from scripted import Actor, in_turn

import callgrove as cg

QUESTION, SYSTEM = "Weather in Oslo and Rome?", "Be brief."
FUNCTION = support.tool("weather", "Forecast.", city="string")["function"]
# Spelled as no client would, so that only our record can give these ids back.
CALLS, FINAL = (
    "Let me  see.\nweather( city = 'Oslo' )\nweather(city='Rome')",
    "Cold, and\u2028warm é.",
)


def weather(city: str) -> str:
    """Forecast."""
    return f"{len(city)} degrees in {city}"


def by_chat(url, key, stream):
    client = openai.OpenAI(base_url=url, api_key=key)
    messages = [{"role": "system", "content": SYSTEM}, *support.ask(QUESTION)]
    while True:
        given = {"model": "gpt-4o", "messages": messages}
        given["tools"] = [{"type": "function", "function": FUNCTION | {"strict": True}}]
        if stream:
            with client.chat.completions.stream(
                **given, stream_options={"include_usage": True}
            ) as s:
                answer = s.get_final_completion()
        else:
            answer = client.chat.completions.create(**given)
        messages.append(said := answer.choices[0].message)
        if answer.choices[0].finish_reason == "stop":
            return said.content, answer.usage.prompt_tokens, answer.usage.completion_tokens
        for call in said.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def by_responses(url, key, stream, stateful=False):
    client, items, more = openai.OpenAI(base_url=url, api_key=key), support.ask(QUESTION), {}
    while True:
        given = {"model": "gpt-4o", "input": items, "instructions": SYSTEM, **more}
        given["tools"] = [{"type": "function", **FUNCTION}]
        if stream:
            with client.responses.stream(**given) as events:
                text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
                answer = events.get_final_response()
            assert text == answer.output_text
        else:
            answer = client.responses.create(**given)
            type(answer).model_validate(answer.to_dict())
        if not (calls := [item for item in answer.output if item.type == "function_call"]):
            return answer.output_text, answer.usage.input_tokens, answer.usage.output_tokens
        items = [] if stateful else items + answer.output
        more = {"previous_response_id": answer.id} if stateful else {}
        for call in calls:
            result = weather(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )


def by_previous_response(url, key, stream):
    return by_responses(url, key, stream, stateful=True)


def by_messages(url, key, stream):
    client, messages = anthropic.Anthropic(base_url=url, api_key=key), support.ask(QUESTION)
    tool = {"name": "weather", "description": "Forecast.", "input_schema": FUNCTION["parameters"]}
    while True:
        given = {"model": "claude", "max_tokens": 4096, "system": SYSTEM, "tools": [tool]}
        if stream:
            with client.messages.stream(messages=messages, **given) as events:
                answer = events.get_final_message()
        else:
            answer = client.messages.create(messages=messages, **given)
        if answer.stop_reason == "end_turn":
            return answer.content[0].text, answer.usage.input_tokens, answer.usage.output_tokens
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": weather(**block.input)}
            for block in answer.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": answer.content}, *support.ask(results)]


def gemini(url, key):
    return genai.Client(api_key=key, vertexai=False, http_options=types.HttpOptions(base_url=url))


def by_gemini(url, key, stream):
    settings = types.GenerateContentConfig(system_instruction=SYSTEM, tools=[weather])
    with gemini(url, key) as client:
        talk = client.chats.create(model="gemini-flash", config=settings)
        answer = (
            list(talk.send_message_stream(QUESTION))[-1] if stream else talk.send_message(QUESTION)
        )
    usage = answer.usage_metadata
    return answer.text, usage.prompt_token_count, usage.candidates_token_count


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "talk", [by_chat, by_responses, by_previous_response, by_messages, by_gemini]
)
def test_a_tool_conversation_is_recorded_as_if_it_were_made_here(talk, stream):
    heard = []

    async def rollout(task, ctx):
        heard.extend(await asyncio.to_thread(talk, ctx.base_url, ctx.api_key, stream))

    async def here(task, ctx):
        await cg.use_tools(
            [{"role": "system", "content": SYSTEM}, *support.ask(QUESTION)], ctx, [weather]
        )

    episode = scripted.episode(rollout, in_turn(CALLS, FINAL))
    assert episode.error is None
    first, second = episode.turns
    assert heard == [FINAL, len(second.prompt_ids), len(second.sampled_ids)]
    assert second.parent is first
    assert second.prompt_ids == scripted.episode(here, in_turn(CALLS, FINAL)).turns[1].prompt_ids


def test_each_client_understands_an_error():
    def ask_wrongly(url, key):
        client = openai.OpenAI(base_url=url, api_key=key)
        with pytest.raises(openai.BadRequestError) as error:
            client.chat.completions.create(model="m", messages=support.ask("a " * 5000))
        assert error.value.code == "context_length_exceeded"
        with pytest.raises(openai.BadRequestError, match="needs tools"):
            client.responses.create(model="m", input="Hi", tool_choice="required")
        with pytest.raises(anthropic.AuthenticationError) as error:
            by_messages(url, "wrong", stream=True)
        assert error.value.body["error"]["type"] == "authentication_error"
        with gemini(url, key) as client, pytest.raises(genai.errors.ClientError) as error:
            client.models.generate_content(model="m", contents="Hi", config={"presence_penalty": 1})
        assert error.value.status == "INVALID_ARGUMENT"
        assert "presencePenalty" in error.value.message

    async def rollout(task, ctx):
        await asyncio.to_thread(ask_wrongly, ctx.base_url, ctx.api_key)
        await ctx.chat(task.messages)

    assert scripted.episode(rollout, in_turn("Hi")).error is None


class Slow(Actor):
    """It lets the listener hear each id."""

    async def generate(self, request):
        completion = await super().generate(request)
        for end in range(1, len(completion.ids)):
            request.listener(completion.ids[:end])
            await asyncio.sleep(0.005)
        return completion


@pytest.mark.parametrize(
    ("said", "content"),
    [
        (" Two  words é日本 [1] a<b. ", "Two  words é日本 [1] a<b."),
        ("<think>Hm.</think>Well then.", "Well then."),
        ("Up to here. END and not this", "Up to here."),
    ],
)
def test_text_streams_as_it_is_sampled(said, content):
    heard = []

    def listen(url, key):
        client, asked = openai.OpenAI(base_url=url, api_key=key), support.ask("Hi")
        chunks = client.chat.completions.create(model="m", messages=asked, stream=True, stop="END")
        heard.append([chunk.choices[0].delta.content or "" for chunk in chunks])
        with client.responses.stream(model="m", input="Hi") as events:
            heard.append([e.delta for e in events if e.type == "response.output_text.delta"])
        client, more = anthropic.Anthropic(base_url=url, api_key=key), {"stop_sequences": ["END"]}
        with client.messages.stream(model="m", messages=asked, max_tokens=99, **more) as events:
            heard.append(list(events.text_stream))
        with gemini(url, key) as client:
            chunks = client.models.generate_content_stream(model="m", contents="Hi", config=more)
            heard.append([chunk.text for chunk in chunks])

    async def rollout(task, ctx):
        await asyncio.to_thread(listen, ctx.base_url, ctx.api_key)

    config = cg.Config(group_size=1)
    (group,) = scripted.collected(rollout, Slow(lambda _: said), [cg.Task("1", [])], config)
    whole = said if "END" in said else content  # Responses has no stop texts.
    assert list(map("".join, heard)) == [content, whole, content, content]
    assert all(len(pieces) > 3 for pieces in heard) != ("think" in said)
    trained = scripted.TEMPLATE.decode(group.episodes[0].turns[0].sampled_ids)
    assert trained == (said.partition(" and")[0] if "END" in said else f"{said}<|im_end|>")
