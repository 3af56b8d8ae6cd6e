"""`callgrove serve`, in a process of its own."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import fmean

import httpx2
import hypothesis
import numpy as np
import openai
import pytest
import schemathesis
import support
from PIL import Image
from processes import wait_until
from web import Server, chat

import callgrove as cg
from callgrove.client import Client, ServiceError
from callgrove.serving.service import routes
from callgrove.serving.service.store import Store

KEY = "a-secret-of-some-length"
SMALL = ["sampling.max_tokens=4", "optim.lr=0.02", "group_size=3", "reward=support:even_ids"]
SMALL += ["precision=fp32"]  # The default depends on the CPU.


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("served"), os.environ | {"CALLGROVE_API_KEY": KEY}
    words = [tiny, "--train", f"out={folder / 'run'}", *SMALL, "limits.rollout_seconds=4"]
    with Server(folder / "log", *words, env=env) as running:
        yield running
        assert KEY not in running.output
        assert not any(KEY.encode() in f.read_bytes() for f in folder.rglob("*") if f.is_file())


def ask(url, key, text="hello", **more):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx2.post(
        f"{url}/chat/completions", json=chat(text, **more), headers=headers, timeout=120
    )


def play(client, group):
    """Its reward is the share of the reply that is ASCII letters."""
    with client.episode(group) as episode:
        said = ask(episode.base_url, episode.api_key).json()["choices"][0]["message"]["content"]
        episode.reward(reward := fmean(c.isascii() and c.isalpha() for c in said or "?"))
    return episode.id, reward


def status_of(call, *arguments):
    with pytest.raises(ServiceError) as error:
        call(*arguments)
    return error.value.status


def test_a_client_trains_while_others_use_the_newest_weights(server):
    client, stop, used = Client(server.url, KEY), threading.Event(), []

    def use():
        while not stop.wait(0.05):
            used.append(ask(client.base_url, KEY).status_code)

    with ThreadPoolExecutor(9) as pool:
        pool.submit(use)
        try:
            lines = []
            for _ in range(10):
                list(pool.map(play, [client] * 24, "abc" * 8))
                lines.append(client.update())
        finally:
            stop.set()
    assert lines[0]["reward/mean"] + 0.2 < lines[-1]["reward/mean"]
    assert max(line["logprob_gap/max"] for line in lines if "logprob_gap/max" in line) < 1e-4
    assert set(used) == {200}
    *_, last = client.episodes("a")
    moved = sum(line["grad_norm"] > 0 for line in lines[:9])  # With equal rewards, it does not.
    assert (last["step"], set(last["turns"][0]["versions"])) == (10, {moved})
    # Only the last update is after the older of the two checkpoints.
    kept = [
        (one["step"], bool(one["turns"]), one["reward"] is None) for one in client.episodes("a")
    ]
    assert kept == [(step, step == 10, False) for step in range(1, 11) for _ in range(8)]
    assert client.call("POST", "updates", {"step": 3}) == lines[2]
    assert status_of(client.update) == 409


def test_keys(server):
    client = Client(server.url, KEY)
    assert status_of(Client(server.url, "wrong").status) == 401
    with client.episode("keys") as ours:
        agent = Client(server.url, ours.api_key)
        assert status_of(agent.call, "POST", f"episodes/{ours.id}/reward", {"reward": 9}) == 403
        assert status_of(agent.call, "GET", "episodes") == 403
        first = agent.call("POST", "responses", {"input": "Hi"})["id"]
        onward = {"input": "More", "previous_response_id": first}
        assert status_of(client.call, "POST", "responses", onward) == 400
    assert ask(ours.base_url, ours.api_key).status_code == 401


def test_a_reward_is_given_once_and_an_abandoned_episode_expires(server):
    client = Client(server.url, KEY)
    given, silent, left = (client.episode("once") for _ in range(3))
    for episode in (given, left):
        ask(episode.base_url, episode.api_key)
    given.reward(True, parts={"a": 1})
    given.reward(np.True_, parts={"a": np.float32(1)})
    assert (status_of(given.reward, 0), status_of(silent.reward, 1)) == (409, 410)
    errors = [episode["error"] for episode in client.episodes("once")]
    assert errors == [
        None,
        "No request was answered under its key.",
        "It expired: limits.rollout_seconds=4.",
    ]
    assert status_of(left.reward, 1) == 410


def test_a_trainer_submits_tasks_and_gets_exact_tokens(server):
    client = Client(server.url, KEY)
    assert [client.submit({"given": {"prompt": "hello there"}}) for _ in range(2)] == [
        [],
        ["given"],
    ]
    assert status_of(list, client.episodes("givn")) == 404
    episodes = list(client.episodes("given"))
    assert len(episodes) == 3
    for episode in episodes:
        (turn,) = episode["turns"]
        assert "user\nhello there" in support.tokenizer().decode(turn["prompt_ids"])
        assert len(turn["sampled_ids"]) == len(turn["logprobs"])
        assert episode["reward"] == fmean(token % 2 == 0 for token in turn["sampled_ids"])
    assert status_of(client.submit, {"file": {"prompt": "?", "Database": "a.sqlite"}}) == 400
    assert status_of(client.submit, {"broken": {"messages": 3}}) == 400


def test_no_request_that_the_schema_suggests_fails_the_server(server):
    headers = {"Authorization": f"Bearer {KEY}"}
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=headers)
    operations, statuses = [result.ok() for result in schema.get_all_operations()], set()
    assert len(operations) == 16
    for operation in operations:
        for mode in schemathesis.GenerationMode:

            @hypothesis.given(operation.as_strategy(generation_mode=mode))
            @hypothesis.settings(
                max_examples=int(os.environ.get("CALLGROVE_EXAMPLES", 12)),
                suppress_health_check=list(hypothesis.HealthCheck),
                phases=[hypothesis.Phase.generate],
            )
            def check(case):
                answer = case.call(headers=headers, timeout=60)
                assert answer.status_code < 500, (case, server.output[-500:])
                statuses.add(answer.status_code)

            if mode == "positive" or operation.body or operation.query:
                check()
    assert {200, 400, 404} <= statuses


def test_killing_the_server_loses_no_acknowledged_reward(tiny, tmp_path):
    words = [tiny, "--train", f"out={tmp_path / 'run'}", *SMALL, "checkpoint.every=2"]
    with Server(tmp_path / "first", *words) as server, ThreadPoolExecutor(4) as pool:
        client, acknowledged = Client(server.url, patience=0), {}
        for _ in range(3):  # The third is in no checkpoint.
            acknowledged |= dict(play(client, "a") for _ in range(4))
            client.update()
        unrewarded = client.episode("b")
        jobs = [pool.submit(play, client, "b") for _ in range(200)]
        wait_until(lambda: sum(job.done() for job in jobs) > 10)
        server.process.kill()
    acknowledged |= dict(job.result() for job in jobs if not job.exception())
    assert 22 < len(acknowledged) < 212

    with Server(tmp_path / "second", *words, port=server.port) as server:
        kept = {episode["id"]: episode["reward"] for episode in client.episodes()}
        assert acknowledged.items() <= kept.items()
        assert client.status() == {
            "step": 2,
            "open": 0,
            "waiting": len(kept) - 8,
            "trained": 8,
            "unscored": 0,
        }
        assert status_of(unrewarded.reward, 1) == 404
        line = client.update()
        assert (line["step"], line["episodes/scored"]) == (3, len(kept) - 8)
        runpy.run_path(support.ROOT / "examples" / "07_service.py")["main"](server.url, steps=1)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0, server.output
    assert support.weights(tmp_path / "run")


def test_a_finished_run_is_served_for_use(settings, tmp_path):
    out = cg.train(settings, steps=1, policies={"critic": {"trainable": False}}).out
    with Server(tmp_path / "log", out) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")
        assert [model.id for model in client.models.list()] == ["policy", "critic"]

        def said(**more):
            more = {"model": "policy", "max_tokens": 8, "messages": support.ask("hello"), **more}
            return client.chat.completions.create(**more)

        def varies(**more):
            return len({said(**more).choices[0].message.content for _ in range(4)}) > 1

        assert [varies(), varies(seed=1), varies(temperature=0), varies(top_p=1e-300)] == [
            True,
            False,
            False,
            False,
        ]
        whole = said(seed=2, max_tokens=40).choices[0].message.content
        chunks = said(seed=2, max_tokens=40, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
        assert said(messages=support.ask("\n" * 2030), max_tokens=10**9).usage.total_tokens <= 2048
        for headers in ({"Origin": "http://page.example"}, {"Host": "page.example"}):
            assert httpx2.get(f"{server.url}/v1/models", headers=headers).status_code == 403
        assert status_of(Client(server.url).status) == 404
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0, server.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", ["--collect", "--train staleness=1", "--train algorithm=ppo mesh.shard=2"]
)
def test_other_ways_to_serve(tiny, tmp_path, more):
    with Server(
        tmp_path / "log", tiny, f"out={tmp_path / 'run'}", "sampling.max_tokens=4", *more.split()
    ) as server:
        client = Client(server.url)
        for step in (1, 2):
            for _ in range(4):
                play(client, "a")
            if more == "--collect":
                assert status_of(client.update) == 409
            else:
                assert client.update()["step"] == step
        assert len(list(client.episodes())) == 8


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--host 0.0.0.0", "Set CALLGROVE_API_KEY"),
        ("--train", "out=FOLDER"),
        ("optim.lr=1", "Add --train"),
        ("--train out=x algorithm=sft", "cannot serve sft"),
        ("data.train=a.jsonl", "no use for"),
    ],
)
def test_what_cannot_be_served_is_refused(words, cause, monkeypatch):
    monkeypatch.delenv("CALLGROVE_API_KEY", raising=False)
    result = support.callgrove("serve", "no-such-model", *words.split())
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_the_client_needs_only_python(tmp_path):
    shutil.copy(support.ROOT / "src" / "callgrove" / "client.py", tmp_path)
    subprocess.run([sys.executable, "-S", "-c", "import client"], cwd=tmp_path, check=True)
    light = "import sys, callgrove.client; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", light], check=True)


def test_one_folder_collects_from_one_model(tmp_path):
    for _ in range(2):
        with closing(Store(tmp_path)) as store:
            store.keep_to("first")
            with pytest.raises(cg.InputError, match="are from first"):
                store.keep_to("second")


def test_a_client_may_name_no_image_of_the_servers(tmp_path):
    Image.new("RGB", (8, 8)).save(file := tmp_path / "private.png")
    with pytest.raises(Exception, match="has an image"):
        routes._task("a", {"prompt": "What is this?", "images": [str(file)]})
