"""What an episode makes of the requests under its key."""

import asyncio
import json
import re
import socket
import urllib.request

import httpx2
import pytest
import scripted
import support
from scripted import Actor, in_turn
from web import chat, post

import callgrove as cg
from callgrove.engine.rollouts import stalls
from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.serving.endpoint.for_rollouts import EpisodeEndpoint
from callgrove.serving.endpoint.forms import Refused
from callgrove.serving.endpoint.routes import model_api
from callgrove.serving.service.access import Access
from callgrove.util.deadlines import Clock

TOOL = support.tool("add", n="integer")


def run(rollout, say=lambda prompt: "Hi", **settings):
    episode = scripted.episode(rollout, say, **settings)
    assert episode.error is None
    return episode


def message(answer):
    assert answer.status_code == 200, answer.text
    return answer.json()["choices"][0]["message"]


def test_256_episodes_at_once_never_mix():
    everyone = asyncio.Barrier(256)

    async def rollout(task, ctx):
        messages = list(task.messages)
        for _ in range(3):
            await everyone.wait()
            messages += [message(await post(ctx, {"messages": messages})), *task.messages]
        return {m["content"] for m in messages} == {f"task {task.id}", f"I saw {task.id}"}

    groups = scripted.groups(rollout, lambda p: "I saw " + re.search(r"\d+", p)[0], tasks=256)
    for group in groups:
        (episode,) = group.episodes
        assert episode.reward.correct
        assert [turn.reply.text for turn in episode.turns] == [f"I saw {group.task.id}"] * 3
        assert [turn.parent for turn in episode.turns] == [None, *episode.turns[:2]]


def test_a_key_ends_with_its_episode():
    first, over = [], asyncio.Event()

    async def rollout(task, ctx):
        message(await post(ctx, chat()))
        if task.id == "0":
            first.append(ctx.api_key)
            return over.set()
        await over.wait()
        await asyncio.sleep(0.05)
        return (await post(ctx, chat(), key=first[0])).status_code

    assert scripted.groups(rollout, lambda _: "Hi", tasks=2)[1].rewards == [401]


@pytest.mark.parametrize(
    ("headers", "heard", "kept"),
    [
        ([{"x-stainless-retry-count": n} for n in "01"], "aa", "a"),
        ([{"x-stainless-retry-count": n} for n in "00"], "ab", "ab"),
        ([{"idempotency-key": n} for n in "11"], "aa", "a"),
        ([{"idempotency-key": n} for n in "12"], "ab", "ab"),
        ([{}, {}], "ab", "b"),
    ],
)
def test_a_retry_is_trained_on_once_and_a_second_sample_is_no_retry(headers, heard, kept):
    async def rollout(task, ctx):
        said = [message(await post(ctx, chat(), headers=one))["content"] for one in headers]
        assert "".join(said) == heard

    assert "".join(turn.reply.text for turn in run(rollout, in_turn(*"ab")).turns) == kept


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_work_and_its_retry_is_the_only_turn(stream):
    class Stuck(Actor):
        freed = asyncio.Event()

        async def generate(self, request):
            if not self.freed.is_set():
                try:
                    await asyncio.Event().wait()
                finally:
                    self.freed.set()
            return await super().generate(request)

    async def rollout(task, ctx):
        with pytest.raises(httpx2.ReadTimeout):
            await post(ctx, chat(stream=stream), timeout=httpx2.Timeout(60, read=2))
        await asyncio.wait_for(Stuck.freed.wait(), 30)
        message(await post(ctx, chat(), headers={"x-stainless-retry-count": "1"}))

    config = cg.Config(group_size=1)
    (group,) = scripted.collected(rollout, Stuck(lambda _: "Hi"), [cg.Task("1", [])], config)
    assert len(group.episodes[0].turns) == 1


def test_the_runs_sampling_overrides_the_agents_on_trained_turns_and_says_so_once(caplog):
    seen = []

    class Noting(Actor):
        async def generate(self, request):
            seen.append((request.policy, request.temperature, request.top_p, request.max_tokens))
            return await super().generate(request)

    async def rollout(task, ctx):
        for model in ("policy", "user", "policy"):
            message(await post(ctx, chat(model=model, temperature=0.2, top_p=0.5, max_tokens=999)))
        return (await post(ctx, chat(model="usr"))).status_code

    config = cg.Config(group_size=1, policies={"user": {"trainable": False}})
    (group,) = scripted.collected(rollout, Noting(lambda _: "Hi"), [cg.Task("1", [])], config)
    assert seen[:2] == [("policy", 1, 1, 256), ("user", 0.2, 0.5, 256)]
    assert group.rewards == [404]
    assert caplog.text.count("override the agent's") == 1
    assert "Did you mean 'user'" in caplog.text


def test_plain_use_samples_at_the_servers_temperature_unless_the_request_gives_one():
    seen = []

    class Noting(Actor):
        async def generate(self, request):
            seen.append(request.temperature)
            return await super().generate(request)

    async def use():
        config = cg.Config(sampling={"temperature": 0.7})
        chats = {"policy": (scripted.TEMPLATE, None)}
        runtime = EpisodeRuntime(Noting(lambda _: "Hi"), chats, config)
        app = model_api(Access(runtime, EpisodeEndpoint(runtime), None), config.limits)
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as web:
            for asked in (chat(), chat(temperature=0), chat(temperature=0.2)):
                message(await web.post("http://localhost/v1/chat/completions", json=asked))

    asyncio.run(use())
    assert seen == [0.7, 0, 0.2]


@pytest.mark.parametrize(
    ("said", "asked", "calls"),
    [
        ("add(n=1)\nadd(n=2)", {}, 2),
        ("add(n=1)\nadd(n=2)", {"parallel_tool_calls": False}, 1),
        ("add(n=1)", {"tool_choice": "none"}, 0),
        ("subtract(n=1)", {}, 0),
        ("add(n='x')", {}, 1),
        ("add(n='x')", {"tools": [TOOL | {"function": TOOL["function"] | {"strict": True}}]}, 0),
    ],
)
def test_an_agent_gets_only_the_calls_that_it_allowed(said, asked, calls):
    async def rollout(task, ctx):
        answer = message(await post(ctx, chat(**{"tools": [TOOL]} | asked)))
        assert (len(answer.get("tool_calls", ())), answer["content"]) == (
            calls,
            None if calls else said,
        )
        await post(
            ctx,
            {"messages": [*support.ask("Hi"), answer, *support.ask("So?")], "tools": [TOOL]}
            | asked,
        )

    first, second = run(rollout, lambda _: said).turns
    assert second.parent is first


def test_a_reply_that_the_agent_rewrote_is_context_and_carries_no_loss():
    async def rollout(task, ctx):
        edited = message(await post(ctx, chat())) | {"content": "Goodbye."}
        await post(ctx, {"messages": [*support.ask("Hi"), edited, *support.ask("So?")]})

    episode = run(rollout, in_turn("Hello.", "Well."))
    assert "Goodbye." in scripted.TEMPLATE.decode(episode.turns[1].prompt_ids)
    scripted.assert_trains_on_just(["Hello.", "Well."], episode)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (chat(n=0), 400, "`n`"),
        (chat(frequency_penalty=0.5), 400, "`frequency_penalty`"),
        (chat(response_format={"type": "grammar"}), 400, "`response_format.type`"),
        (chat(tools=[{"type": "web_search"}]), 400, "`web_search` is not shown"),
        (chat([{"type": "image_url", "image_url": {"url": "x"}}]), 400, "never fetched"),
        (chat("word " * 10**5), 400, "far over the model's context"),
        (chat("a" * 2 * 10**6), 413, "limits.request_bytes"),
        (b"{", 400, "not JSON"),
        (b'{"temperature": NaN}', 400, "not JSON"),
        (b"[" * 10**5, 400, "not JSON"),
    ],
    ids=range(10),
)
def test_what_cannot_be_honoured_is_refused(body, status, cause):
    async def rollout(task, ctx):
        answer = await post(ctx, body)
        assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True)
        message(await post(ctx, json.dumps(chat("\ud83d", n=1, stop=None, user="me")).encode()))

    assert len(run(rollout, **{"limits.request_bytes": 10**6}).turns) == 1


def test_a_full_queue_answers_429():
    class Held(Actor):
        release = asyncio.Event()

        async def generate(self, request):
            await self.release.wait()
            return await super().generate(request)

    async def rollout(task, ctx):
        jobs = [asyncio.create_task(post(ctx, chat(str(n)))) for n in range(3)]
        refused = await next(asyncio.as_completed(jobs))
        Held.release.set()
        assert refused.headers["retry-after"] == "1"
        assert sorted(a.status_code for a in await asyncio.gather(*jobs)) == [200, 200, 429]

    config = cg.Config(group_size=1, limits={"requests": 2})
    assert scripted.collected(rollout, Held(lambda _: "Hi"), [cg.Task("1", [])], config)[0].episodes


def test_the_key_of_an_episode_that_ends_while_the_endpoint_is_made_is_not_admitted(monkeypatch):
    async def episode():
        runtime, clock = EpisodeRuntime(None, {}, cg.Config()), Clock(None)
        ctx = EpisodeContext(runtime, training=True, seed=0, sample=0, clock=clock)

        def make_endpoint(runtime):  # An agent's thread is here when its deadline passes.
            clock.close()
            ctx.close()
            return EpisodeEndpoint(runtime)

        monkeypatch.setattr(EpisodeRuntime, "make_endpoint", make_endpoint)
        key = ctx.api_key
        with pytest.raises(Refused, match="not that of an open episode"):
            runtime.endpoint.admit(key)

    asyncio.run(episode())


def test_a_plain_client_in_an_async_rollout_is_told_why_it_would_hang(monkeypatch):
    async def rollout(task, ctx):
        urllib.request.urlopen(f"{ctx.base_url}/models", timeout=3)

    monkeypatch.setattr(stalls, "DEADLOCK_SECONDS", 0.5)
    with pytest.raises(cg.InputError, match="its endpoint cannot answer"):
        scripted.episode(rollout, in_turn())


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_passes_the_guard_keeps_no_key_and_closes_its_port(
    settings, workers, capfd, tmp_path
):
    async def rollout(task, ctx):
        with (tmp_path / "secrets").open("a") as file:
            print(ctx.base_url, ctx.api_key, file=file)
        messages = support.ask(f"My key is {ctx.api_key}")
        for _ in range(2):
            messages += [message(await post(ctx, {"messages": messages})), *support.ask("More.")]
        if ctx.training and ctx.turns[0].sampled_ids[0] % 5 == 0:
            raise ValueError(ctx.api_key)

    result = cg.train(settings, rollout=rollout, cluster={"rollout_workers": workers})
    lines = support.training_lines(result.out)
    assert all(line["logprob_gap/max"] < 1e-4 < line["grad_norm"] for line in lines)
    assert sum(line["episodes/unscored"] for line in lines)
    written = "".join(f.read_text() for f in result.out.rglob("*.json*")) + capfd.readouterr().err
    assert "ValueError: [key]" in written
    url, *keys = (tmp_path / "secrets").read_text().split()
    assert not any(key in written for key in keys[::2])
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", httpx2.URL(url).port))
