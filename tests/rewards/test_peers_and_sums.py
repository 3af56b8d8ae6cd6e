import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import support
from support import callgrove, document
from web import api

import callgrove as cg

WRITTEN = """
import asyncio
import torch

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    assert (data_source, extra_info) == ("mine", {"level": 2})
    right = solution_str.endswith(ground_truth)
    return {"score": right + bonus, "acc": right, "pred": solution_str}

async def verl_async(solution_str, ground_truth, **kwargs):
    await asyncio.sleep(0)
    return float(solution_str.endswith(ground_truth))

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(s.endswith(g)) for s, g in zip(solution_strs, ground_truths)]

def trl(prompts, completions, reward_model, log_metric, **kwargs):
    assert prompts[0] == [{"role": "user", "content": "Q"}]
    log_metric("seen", len(completions))
    truth = reward_model[0]["ground_truth"]
    return [float(completion[0]["content"].endswith(truth)) for completion in completions]

async def trl_async(completions, **kwargs):
    return [float("7" in c[0]["content"]) for c in completions]

def reward_func(queries, prompts, labels, **kwargs):
    replies = [query[len(prompt):] for query, prompt in zip(queries, prompts)]
    rewards = torch.tensor([float(r == f"It is {label}") for r, label in zip(replies, labels)])
    return {"rewards": rewards, "scores": rewards, "extra_logs": {"again": rewards}}

def trl_columns(completions, ground_truth, **kwargs):
    return [float(c[0]["content"].endswith(g)) for c, g in zip(completions, ground_truth)]

def tidy(task, episode):
    return True

def judge(task, episodes):
    return [float(e.reply.text == min(e.reply.text for e in episodes)) for e in episodes]

def not_applicable(completions, **kwargs):
    return [None] * len(completions)

def unscored(task, episode):
    return None

def too_few(completions, **kwargs):
    return [1.0]
"""
ROW = {"prompt": support.ask("Q"), "data_source": "mine", "extra_info": {"level": 2}}
ROW |= {"reward_model": {"ground_truth": "7"}, "ground_truth": "7"}


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").write_text(WRITTEN)
    support.write_lines(tmp_path / "tasks.jsonl", [ROW])
    support.write_lines(
        tmp_path / "replies.jsonl", [{"id": 0, "reply": f"It is {n}"} for n in (7, 8)]
    )
    return ["score", "tasks.jsonl", "replies.jsonl"]


def values(*arguments):
    return [entry["reward"] for entry in document(*arguments)["scores"]]


NAMES = "compute_score verl_async verl_batch trl trl_async trl_columns reward_func judge".split()


@pytest.mark.parametrize("name", NAMES)
def test_rewards_written_for_other_trainers_work_unchanged(score, name):
    assert values(*score, "--reward", f"my.py:{name}") == [1, 0]


def test_a_file_alone_means_its_compute_score_which_takes_parameters(score):
    scores = document(*score, "--reward", "my.py", "reward.bonus=2")["scores"]
    assert [(entry["reward"], entry["correct"]) for entry in scores] == [(3, True), (2, False)]


def test_trls_own_rewards_work(score, tmp_path):
    replies = [{"id": 0, "reply": text} for text in ("<think>a</think>7", "7")]
    support.write_lines(tmp_path / "replies.jsonl", replies)
    assert values(*score, "--reward", "trl.rewards:think_format_reward") == [1, 0]


def test_trls_plain_prompts_get_plain_completions_and_the_rows_own_columns(settings):
    seen = []

    def reward(prompts, completions, completion_ids, answer, trainer_state, **kwargs):
        seen.append(
            (
                prompts[0],
                type(completions[0]),
                answer[0],
                len(completion_ids),
                trainer_state.global_step,
            )
        )
        return list(range(len(completions)))

    answer = '[{"name": "f", "arguments": {}}]'
    cg.train(
        **settings
        | {
            "data": [{"prompt": "Q", "answer": answer}],
            "reward": reward,
            "algorithm": "grpo",
            "steps": 2,
            "tasks_per_step": 1,
        }
    )
    assert seen == [("Q", str, answer, 4, 0), ("Q", str, answer, 4, 1)]


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(
                404 if self.path != "/get_reward" else 503 if len(bodies) == 1 else 200
            )
            self.end_headers()
            self.wfile.write(
                json.dumps({"rewards": [len(body["query"][0])], "extra_logs": {"n": [2]}}).encode()
            )

        def log_message(self, *arguments):
            pass

    bodies = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", bodies
        running.shutdown()


def test_a_reward_server_gets_what_openrlhf_sends_and_is_asked_again(server, settings, score):
    url, bodies = server
    cg.train(
        **settings | {"data": [ROW], "reward": f"{url}/get_reward", "steps": 1}, guidance=False
    )
    prompt = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert (bodies[0]["prompts"], bodies[0]["labels"], len(bodies)) == ([prompt], ["7"], 9)
    assert all(body["query"][0].startswith(prompt) for body in bodies)
    (line,) = support.training_lines(settings["out"])
    assert (line["episodes/unscored"], line["reward/n"]) == (0, 2)
    assert line["reward/mean"] > len(prompt)
    refused = callgrove(*score, "--reward", f"{url}/wrong")
    assert (refused.exit_code, "404" in refused.stderr) == (2, True)


def test_a_local_reward_server_is_not_asked_through_a_proxy(score, monkeypatch):
    def paying(reward):
        return api(lambda body, headers: (200, {}, json.dumps({"rewards": [reward]})))

    with paying(1) as url, paying(-1) as proxy:
        for name in ("HTTP_PROXY", "http_proxy"):
            monkeypatch.setenv(name, proxy.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert values(*score, "--reward", url) == [1, 1]


@pytest.mark.parametrize("form", ["http://me:secret@{}/get_reward", "http://{}/?key=secret"])
def test_an_address_that_may_hold_a_key_is_never_stored(server, settings, form):
    url = form.format(server[0].removeprefix("http://"))
    uses = [{"reward": url}, {"reward": ["format", url]}]
    for use in (*uses, {"rollout": {"use": "nemo_gym", "url": url}}):
        with pytest.raises(cg.InputError, match="no password or query") as error:
            cg.train(**settings | use)
        assert "secret" not in str(error.value)
    assert not settings["out"].exists()


def test_a_sum_weighs_its_terms_and_a_failed_term_is_not_a_zero(score):
    terms = "reward=[gsm8k,my.py:verl_async,my.py:not_applicable]"
    scores = document(*score, terms, "reward.weights=[1,0.5,9]")["scores"]
    assert [(entry["reward"], entry["correct"]) for entry in scores] == [(1.5, True), (0, False)]
    verdicts = [
        entry["correct"] for entry in document(*score, "reward=[my.py:tidy,gsm8k]")["scores"]
    ]
    assert verdicts == [True, False]
    for term, cause in (("unscored", "unscored: It gave None"), ("too_few", "Give one each")):
        result = callgrove(*score, f"reward=[gsm8k,my.py:{term}]")
        assert (result.exit_code, cause in result.stderr) == (2, True)


def test_a_run_logs_each_term_and_resumes_with_the_same_sum(settings):
    terms = [settings["reward"], {"use": "length", "free": 0, "limit": 12}]
    cg.train(**settings | {"reward": terms, "reward.weights": [1, 0.5], "steps": 1})
    cg.train(out=settings["out"], steps=2, resume=True, trust=True)
    for line in support.training_lines(settings["out"]):
        assert line["reward/length"] == pytest.approx(-line["replies/tokens"] / 12)
        assert line["reward/mean"] == pytest.approx(
            line["reward/even_ids"] + line["reward/length"] / 2
        )
