"""Images and sounds from the APIs' own clients."""

import asyncio
import base64

import anthropic
import hearing
import openai
import pytest
import seeing
from google import genai
from google.genai import types
from web import chat, post

import callgrove as cg
from callgrove.chat.media import contents

PNG, WAV = seeing.as_bytes(seeing.picture(0)), hearing.as_bytes(hearing.samples(0))
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL[22:]}}


def by_chat(url, key, file):
    image = {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}
    talk = hearing.saying("hello", hearing.samples(0)) if file == WAV else chat([image])["messages"]
    openai.OpenAI(base_url=url, api_key=key).chat.completions.create(model="m", messages=talk)


def by_responses(url, key, file):
    client = openai.OpenAI(base_url=url, api_key=key)
    talk = chat([{"type": "input_image", "image_url": URL}])["messages"]
    first = client.responses.create(model="m", input=talk)
    client.responses.create(model="m", input="And?", previous_response_id=first.id)


def by_messages(url, key, file):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [BLOCK]}
    talk = [("user", "hello"), ("assistant", [call]), ("user", [result])]
    anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=key).messages.create(
        model="m", max_tokens=4, messages=[{"role": r, "content": c} for r, c in talk]
    )


def by_gemini(url, key, file):
    client = genai.Client(api_key=key, http_options={"base_url": url.removesuffix("/v1")})
    part = types.Part.from_bytes(data=file, mime_type="audio/wav" if file == WAV else "image/png")
    client.models.generate_content(model="m", contents=["hello", part])


def episodes(settings, model, rollouts):
    with cg.Run(settings, model=model, eval={"every": 0}, group_size=2) as run:
        return [run.collect(rollout, run.tasks[:1])[0].episodes[0] for rollout in rollouts]


@pytest.mark.parametrize(
    ("file", "clients"),
    [(PNG, [by_chat, by_responses, by_messages, by_gemini]), (WAV, [by_chat, by_gemini])],
    ids=["image", "sound"],
)
def test_each_client_reaches_the_model_with_its_file(settings, tmp_path, file, clients):
    def sending(client):
        async def rollout(task, ctx):
            await asyncio.to_thread(client, ctx.base_url, ctx.api_key, file)

        return rollout

    builder, kind = (seeing, "qwen3_vl") if file == PNG else (hearing, "qwen2_audio")
    for episode in episodes(settings, builder.build(kind, tmp_path / kind), map(sending, clients)):
        assert episode.error is None
        assert list(map(contents, episode.turns[-1].images)) == [file]
        assert min(episode.turns[-1].prompt_ids) < 0


def test_a_client_cannot_name_a_file_or_have_an_image_dropped(settings, tmp_path):
    (tmp_path / "own.png").write_bytes(PNG)
    own, said = str(tmp_path / "own.png"), {"role": "assistant", "content": [BLOCK]}
    refused = [
        (chat([{"type": "image_url", "image_url": {"url": own}}]), "never fetched"),
        (chat([{"type": "image", "path": own}]), "never fetched"),
        (chat([{"type": "image_url", "image_url": {"url": f"file://{own}"}}]), "never fetched"),
        (chat([{"type": "image_url", "image_url": {"url": URL[:102]}}]), "damaged"),
        (chat([{"type": "file", "file": {"file_id": "a"}}]), "`file` is not supported"),
        ({"messages": [*chat()["messages"], said, *chat()["messages"]]}, "user's message"),
        ({"messages": hearing.saying("a", hearing.samples(0))}, "cannot hear"),
    ]

    async def rollout(task, ctx):
        for body, cause in refused:
            answer = await post(ctx, body)
            assert (answer.status_code, cause in answer.text) == (400, True), answer.text
        await post(ctx, {"messages": [{"role": "user", "content": "a", "images": [own]}]})

    (episode,) = episodes(settings, seeing.build("qwen3_vl", tmp_path / "model"), [rollout])
    assert (episode.error, [turn.images for turn in episode.turns]) == (None, [()])
