import subprocess
import sys
from importlib.metadata import version

import pytest
import support
from support import callgrove, document

from callgrove.config.overrides import flatten

EXAMPLES = support.ROOT / "examples" / "data"
SCORE = ["score", EXAMPLES / "calls.jsonl", EXAMPLES / "replies.jsonl"]
TOOLS = f"data.tools={EXAMPLES / 'tools.json'}"
MINE = """
def noisy(task, episode):
    print("from the reward")
    return len(episode.reply.text) % 2 == 0

def raises(task, episode):
    return task.extra["level"]

def picky(task, episode):
    return 1 / (task.id != "t0")

def not_async(task, ctx):
    pass
"""


@pytest.fixture
def train(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.py").write_text(MINE)
    (tmp_path / "broken.jsonl").write_text('{"messages": []}\n')
    return ["train", *(f"{key}={value}" for key, value in flatten(settings).items())]


def test_train_then_eval_agree_and_standard_output_is_only_json(train, tiny):
    trained = document(*train, "reward=my.py:noisy", "data.held_out=12")
    assert set(trained) == {"out", "steps", "eval_before", "eval_after"}
    after = document("eval", trained["out"], "--trust")
    assert (after["accuracy"], after["tasks"]) == (trained["eval_after"], 12)
    assert after["interval"][0] <= after["accuracy"] <= after["interval"][1]
    assert document("eval", f"{trained['out']}@3", "--trust") == after
    settings = ["data.eval=tasks.jsonl", "reward=my.py:noisy", "sampling.max_tokens=3"]
    assert document("eval", tiny, *settings)["tasks"] == 20


def test_the_built_in_task_needs_no_data_and_shows_what_changed(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = callgrove("train", f"model={tiny}", "steps=1", "group_size=2", "data.held_out=3")
    for shown in ("0:00 left", "before wrong", "Held out, after:  accuracy", "model is in runs/"):
        assert shown in result.stderr
    assert document("train", "--resume", "steps=2")["steps"] == 2


def test_no_evaluation_at_all(train):
    assert document(*train, "eval.every=0")["eval_after"] is None


def test_a_dry_run_shows_the_prompt_and_writes_nothing(train, settings):
    result = callgrove(*train, "--dry-run")
    assert "<|im_start|>user\nhello" in result.stderr
    assert (result.exit_code, settings["out"].exists()) == (0, False)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("stepz=3", "Did you mean 'steps'"),
        ("lr=1", "Did you mean 'optim.lr'"),
        ("optm.lr=1", "Did you mean 'optim.lr'"),
        ("steps=many", "steps='many' is not valid"),
        ("optim.lr=nan", "optim.lr='nan' is not valid"),
        ("optim=3", "optim is a section"),
        ("steps", "key=value"),
        ("algorithm=gpro", "Choose from: guided_grpo, grpo"),
        ("group_size=1", "no other sample"),
        ("sampling.temperature=0", "greater than 0"),
        ("data.train=task.jsonl", "Did you mean 'tasks.jsonl'"),
        ("data.train=broken.jsonl", "broken.jsonl, line 1"),
        ("data.held_out=20", "leaves none"),
        ("model=./nowhere", "no model or run"),
        ("model=.", "Cannot load the model"),
        ("out=my.py/run", "not a writable folder"),
        ("out=.", "is not empty"),
        ("reward=call", "Did you mean 'calls'"),
        ("reward=calls", "needs expected calls"),
        ("reward=yours.py:f", "yours.py does not exist"),
        ("reward=my.py:nosy", "Did you mean 'noisy'"),
        ("reward=my.py:raises", "KeyError: 'level'"),
        ("rollout=my.py:not_async", "async def"),
        ("loss=my.py:raises", "must take (inputs)"),
        ("loss.k1=0.1", "has no parameter 'k1'"),
        ("loss.kl=-1", "loss.kl=-1 is not valid"),
        ("sampling.max_prompt_tokens=3", "over sampling.max_prompt_tokens=3"),
        ("--resume", "no run to resume"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_no_traceback_of_ours(train, argument, message):
    result = callgrove(*train, argument, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert "src/callgrove" not in result.stderr


def test_score():
    scores = document(*SCORE, TOOLS, "--reward", "calls")["scores"]
    assert [tuple(score.values()) for score in scores] == [
        ("t0", 1.0, True),
        ("t1", 0.65, False),
        ("t3", 1.0, True),
        ("t5", 0.0, False),
        ("t9", 1.0, True),
    ]


def test_score_gives_null_and_not_zero_where_the_reward_fails(train):
    first, second, *_ = document(*SCORE, TOOLS, "--reward", "my.py:picky")["scores"]
    assert (first["reward"], second["reward"]) == (None, 1.0)
    assert callgrove(*SCORE, TOOLS, "--reward", "my.py:raises").exit_code == 2


def test_score_finds_tasks_by_row_number_and_names_an_unknown_id(train, tmp_path):
    support.write_lines(tmp_path / "replies.jsonl", [{"id": 19, "reply": "ab"}])
    command = ["score", "tasks.jsonl", "replies.jsonl", "--reward", "my.py:noisy"]
    assert document(*command)["scores"] == [{"id": 19, "reward": 1.0, "correct": True}]
    support.write_lines(tmp_path / "replies.jsonl", [{"id": 20, "reply": "ab"}])
    assert "line 1: no task has the id 20" in callgrove(*command).stderr


@pytest.mark.parametrize("arguments", [["--help"], [*SCORE, TOOLS]])
def test_help_and_score_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "callgrove", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "callgrove" in imported
    assert not imported & {"torch", "transformers"}


def test_eval_never_passes_off_training_tasks_as_held_out(train, tmp_path):
    out = document(*train)["out"]
    assert document("eval", f"{out}/model", "--trust")["tasks"] == 2
    assert "held out 2 tasks" in callgrove("eval", out, "--trust", "data.held_out=8").stderr
    assert (
        "20 held-out tasks are in"
        in callgrove("eval", out, "--trust", "data.eval=tasks.jsonl").stderr
    )
    support.write_lines(tmp_path / "tasks.jsonl", [{"messages": support.ask("new")}] * 9)
    assert callgrove("eval", out, "--trust").exit_code == 2


@pytest.mark.parametrize("argument", ["reward=calls", "sampling.max_prompt_tokens=3"])
def test_a_dry_run_refuses_what_could_not_train(train, argument):
    assert callgrove(*train, argument, "--dry-run").exit_code == 2


def test_the_version_is_the_packages():
    assert callgrove("--version").stdout.strip() == version("callgrove")
