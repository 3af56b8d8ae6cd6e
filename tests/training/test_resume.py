import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import support

import callgrove as cg
from callgrove.engine.learning.learner import TorchLearner
from callgrove.runs.checkpoints import locate_model
from callgrove.training.setup.prepare import prepare

KILLED_AT_STEP_5 = """
import json, os, signal, sys
import callgrove as cg

def die(line):
    if line["step"] == 5:
        os.kill(os.getpid(), signal.SIGKILL)

cg.train(json.loads(sys.argv[1]), on_step=die)
"""


def stop_at(step, number=signal.SIGINT):
    return lambda line: line["step"] == step and signal.raise_signal(number)


def assert_same_run(first, second):
    assert support.weights(first) == support.weights(second)
    assert support.training_lines(first) == support.training_lines(second)
    for file in (first / "episodes").iterdir():
        assert file.read_bytes() == (second / "episodes" / file.name).read_bytes()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_killed_and_resumed_run_equals_an_uninterrupted_one(settings, tmp_path, rank):
    settings |= {
        "steps": 12,  # Into the second pass over the tasks.
        "lora": {"rank": rank},
        "loss": {"kl": 0.05},
        "optim": {"lr": 0.01, "schedule": "cosine", "warmup": 2},
        "checkpoint": {"every": 3},
    }
    whole = cg.train(**settings | {"out": tmp_path / "whole"})
    command = [sys.executable, "-c", KILLED_AT_STEP_5, json.dumps(settings, default=str)]
    killed = subprocess.run(command, cwd=support.ROOT / "tests", capture_output=True, timeout=300)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with (settings["out"] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')

    resumed = cg.train(out=settings["out"], resume=True, trust=True)
    assert_same_run(whole.out, resumed.out)
    assert (resumed.eval_before, resumed.eval_after) == (whole.eval_before, whole.eval_after)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("during", ["reward", "loss"])
def test_a_signal_in_the_middle_of_a_step_saves_and_stops(settings, tmp_path, number, during):
    steps, sent = [], []
    handler_before = signal.getsignal(signal.SIGINT)  # A background job starts with it ignored.

    def signalling(function):
        def wrapper(*arguments):
            if len(steps) == 1 and not sent:
                sent.append(os.kill(os.getpid(), number))
            return function(*arguments)

        return wrapper

    functions = {"reward": support.even_ids, "loss": cg.losses.clipped}
    settings |= {during: signalling(functions[during]), "eval": {"every": 2}}
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        cg.train(**settings, on_step=steps.append)
    assert json.loads((settings["out"] / "run.json").read_text())["status"] == "interrupted"
    assert (
        settings["out"] / f"checkpoints/step-{len(steps):06d}/optimizer-00-00000.safetensors"
    ).exists()
    assert signal.getsignal(signal.SIGINT) is handler_before
    resumed = cg.train(**settings, resume=True)
    assert_same_run(cg.train(**settings | {"out": tmp_path / "whole"}).out, resumed.out)


def test_an_own_loop_gets_its_state_back_and_no_other_loop_resumes_it(settings):
    def loop(**options):
        with cg.Run(**settings, **options) as run:
            for groups in run.rollouts():
                run.update(run.advantages(groups))
                run.state["seen"] = [*run.state.get("seen", []), run.step]
        return run.state

    with pytest.raises(KeyboardInterrupt):
        loop(on_step=stop_at(2))
    with pytest.raises(cg.InputError, match="another training loop"):
        cg.train(**settings, resume=True)
    assert loop(resume=True) == {"seen": [0, 1, 2]}


def test_a_reward_that_starts_to_fail_loses_no_finished_step(settings):
    steps = []

    def reward(task, episode):
        return support.even_ids(task, episode).value / (not steps)

    with pytest.raises(cg.InputError, match="ZeroDivisionError"):
        cg.train(**settings | {"reward": reward}, on_step=steps.append, limits={"unscored": 0})
    assert locate_model(f"{settings['out']}@1").endswith("step-000001/model")


def test_a_checkpoint_that_fails_half_way_is_not_there(settings, monkeypatch):
    def full_disk(learner, folder):
        raise OSError("No space left on device")

    def fill(line):
        if line["step"] == 2:
            monkeypatch.setattr(TorchLearner, "save_optimizer", full_disk)

    with pytest.raises(OSError, match="No space"):
        cg.train(**settings, checkpoint={"every": 1}, on_step=fill)
    assert os.listdir(settings["out"] / "checkpoints") == ["step-000001"]


def test_a_truncated_checkpoint_is_named(settings):
    out = cg.train(**settings).out
    (out / "checkpoints/step-000003/optimizer-00-00000.safetensors").write_bytes(b"PK")
    with pytest.raises(
        cg.InputError, match=r"optimizer-00-00000\.safetensors is missing or cut short"
    ):
        cg.train(out=out, steps=4, resume=True, trust=True)


def test_a_run_is_never_overwritten_or_shared(settings):
    before = support.weights(cg.train(**settings).out)
    with pytest.raises(cg.InputError, match="never overwritten"):
        cg.train(**settings)
    with (
        cg.Run(prepare(cg.Config(**settings), resume=True)),
        pytest.raises(cg.InputError, match="Another"),
    ):
        cg.train(**settings, resume=True)
    assert support.weights(settings["out"]) == before


def test_resuming_takes_more_steps_but_not_other_settings_or_data(settings):
    out = cg.train(**settings).out
    assert cg.train(out=out, steps=5, resume=True, trust=True).steps == 5
    with pytest.raises(cg.InputError, match="has group_size=4"):
        cg.train(out=out, group_size=8, resume=True, trust=True)
    with open(settings["data"], "a") as file:
        file.write(json.dumps({"messages": support.ask("new")}))
    with pytest.raises(cg.InputError, match="not those that the run"):
        cg.train(out=out, resume=True, trust=True)


def test_old_checkpoints_are_pruned_to_weights_and_then_removed(settings):
    keep = {"every": 1, "keep": 2, "keep_weights": 1}
    out = cg.train(**settings | {"steps": 5}, checkpoint=keep).out
    found = {
        p.name: (p / "optimizer-00-00000.safetensors").exists()
        for p in (out / "checkpoints").iterdir()
    }
    assert found == {"step-000003": False, "step-000004": True, "step-000005": True}
    assert cg.train(**settings | {"model": f"{out}@3", "out": out.with_name("next")}).steps == 3
    with pytest.raises(cg.InputError, match=r"no checkpoint '1'. It has: .*@3"):
        locate_model(f"{out}@1")


def test_the_best_step_is_kept(settings):
    async def rollout(task, ctx):
        await ctx.chat(task.messages)
        return None if ctx.training else support.last_step(settings["out"]) == 2

    options = {"steps": 5, "eval": {"every": 1}, "checkpoint": {"every": 1, "keep": 1}}
    out = cg.train(**settings | options, rollout=rollout).out
    assert locate_model(f"{out}@best").endswith("step-000002/model")


def test_a_run_without_its_checkpoints_is_not_trained_again(settings):
    before = support.weights(out := cg.train(**settings).out)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(cg.InputError, match=r"checkpoints of .* are gone"):
        cg.train(**settings, resume=True)
    assert (support.weights(out), len(support.training_lines(out))) == (before, 3)


def test_a_step_is_not_best_for_leaving_hard_tasks_unscored(settings):
    def reward(task, episode):
        is_hard = task.messages[0]["content"][-1] in "13579"
        if is_hard and support.last_step(settings["out"]) == 2:
            raise TimeoutError
        return not is_hard

    options = {"eval.every": 1, "data.held_out": 10, "limits.unscored": 1}
    out = cg.train(settings, reward=reward, **options).out
    assert [line["eval/accuracy"] == 1 for line in support.evaluation_lines(out)] == [0, 0, 1, 0]
    assert locate_model(f"{out}@best").endswith("step-000001/model")
