"""Every algorithm learns a toy task, does not with its sign flipped, and resumes exactly."""

from dataclasses import replace
from functools import wraps
from statistics import fmean

import pytest
import support

import callgrove as cg
from callgrove.config import OFFLINE
from callgrove.config.presets import PRESETS, WITH_TEACHER
from callgrove.training.setup.functions import BUILT_IN, load_function
from callgrove.training.setup.resolving import resolve

RL = [name for name in PRESETS if name not in (*OFFLINE, *WITH_TEACHER)]
ON_REPLIES = [name for name in OFFLINE if name != "retriever"]  # It has test_retriever.py.


def flipped_advantage(algorithm):
    original = load_function("advantage", resolve(cg.Config(algorithm=algorithm)).advantage)

    def flipped(groups):
        return [replace(e, advantages=tuple(-a for a in e.advantages)) for e in original(groups)]

    return {"advantage": flipped}


def flipped_loss(algorithm):
    original = BUILT_IN["loss"][PRESETS[algorithm]["loss"]]

    @wraps(original)
    def flipped(inputs):
        if algorithm == "sft":
            return -original(inputs)
        values, _ = original(replace(inputs, advantages=-inputs.advantages))
        return values, original(inputs)[1]

    return {"loss": flipped}


@pytest.mark.parametrize("sign", [1, -1], ids=["as it is", "flipped"])
@pytest.mark.parametrize("algorithm", RL)
def test_rl_learns_to_write_even_ids(settings, algorithm, sign):
    settings |= {"steps": 12, "tasks_per_step": 4, "eval.every": 0, "optim.lr": 0.02}
    settings |= {"group_size": 8, "sampling.max_tokens": 3}
    lines, change = [], flipped_advantage(algorithm) if sign < 0 else {}
    cg.train(settings, algorithm=algorithm, on_step=lines.append, **change)
    first, last = (fmean(line["reward/mean"] for line in part) for part in (lines[:2], lines[-2:]))
    assert 0.3 < first < 0.7
    assert last > 0.85 if sign > 0 else last < 0.15


@pytest.mark.parametrize("sign", [1, -1], ids=["as it is", "flipped"])
@pytest.mark.parametrize("algorithm", ON_REPLIES)
def test_offline_are_learned_on_held_out_prompts(given, algorithm, sign):
    change = flipped_loss(algorithm) if sign < 0 else {}
    result = cg.train(given, algorithm=algorithm, steps=8, **change)
    before, after = support.evaluation_lines(result.out)
    if algorithm == "sft":
        ratio = after["eval/loss"] / before["eval/loss"]
        assert ratio < 0.5 if sign > 0 else ratio > 1
    else:
        assert (result.eval_before, result.eval_after) == (0.5, float(sign > 0))


class Crash(Exception):
    pass


MORE = {
    "ppo": {"shaping": {"kl": 0.05, "kl_target": 1e-3, "kl_horizon": 10}, "critic.warmup": 1},
    "dapo": {"reward": lambda task, episode: episode.turns[0].sampled_ids[0] % 4 == 0},
    "gspo": {"epochs": 2, "loss": {"kl": 0.01, "entropy": 0.01}},
}


@pytest.mark.parametrize("lora", [0, 2], ids=["full", "lora"])
@pytest.mark.parametrize("algorithm", RL + ON_REPLIES)
def test_a_resumed_run_equals_an_unbroken_one(settings, given, tmp_path, algorithm, lora):
    settings = (given if algorithm in OFFLINE else settings) | MORE.get(algorithm, {})
    settings |= {"algorithm": algorithm, "steps": 4, "lora.rank": lora, "eval.every": 0}
    whole = cg.train(settings, out=tmp_path / "whole")

    def crash(line):
        if line["step"] == 2:
            raise Crash

    with pytest.raises(Crash):
        cg.train(settings, on_step=crash)
    assert len(support.training_lines(settings["out"])) <= 2
    resumed = cg.train(settings, resume=True)
    assert support.weights(resumed.out) == support.weights(whole.out)
    lines = support.training_lines(resumed.out)
    assert lines == support.training_lines(whole.out)
    assert any(line["grad_norm"] > 0 for line in lines[-2:])
