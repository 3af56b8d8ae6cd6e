import asyncio
import json
from dataclasses import replace

import peft
import pytest
import support
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import callgrove as cg
from callgrove.engine.learning import learner
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.training.updater import schedule as share_of_rate

LORA = {"lora": {"rank": 4}}


def plain_logprobs(network, turn):
    logits = network.eval()(torch.tensor([turn.prompt_ids + turn.sampled_ids])).logits[0]
    rows = (logits[len(turn.prompt_ids) - 1 : -1] / turn.temperature).log_softmax(-1)
    return rows[range(len(rows)), turn.sampled_ids].tolist()


def last_turn(settings, needs):
    """Train, then sample a turn from the final weights and score it."""
    with cg.Run(**settings) as run:
        for groups in run.rollouts():
            run.update(run.advantages(groups))
        return run.score(run.collect(None, run.tasks[:1]), needs)[0].episodes[0].turns[0]


@pytest.mark.parametrize(
    "options", [LORA, pytest.param({"precision": "bf16"}, marks=pytest.mark.slow)], ids=str
)
def test_reward_rises_and_falls_with_its_sign_flipped(settings, options, tmp_path):
    def flipped(groups):
        return cg.advantages.per_episode(groups, lambda g: [0.5 - r for r in g.rewards])

    def last_five(lines):
        return sum(line["reward/mean"] for line in lines[-5:]) / 5

    settings |= {"steps": 50, "group_size": 16, **options}
    up = support.training_lines(cg.train(**settings).out)
    down = cg.train(**settings | {"out": tmp_path / "down"}, advantage=flipped)
    assert last_five(up) > up[0]["reward/mean"] + 0.2
    assert last_five(support.training_lines(down.out)) < up[0]["reward/mean"] - 0.2


def test_the_run_folder_keeps_its_contract(settings):
    seen = []
    out = cg.train(**settings, on_step=seen.append).out
    required = {"step", "loss", "grad_norm", "time/step", "reward/mean", "episodes/unscored"}
    required |= {"logprob_gap/mean", "logprob_gap/max", "tokens/flat", "tokens/computed"}
    lines = [line for line in support.read_lines(out / "metrics.jsonl") if "loss" in line]
    assert lines == [{k: v for k, v in one.items() if not k.startswith("eval/")} for one in seen]
    assert [line["step"] for line in lines if required <= set(line)] == [1, 2, 3]
    # The model's dropout and generation defaults would each open this gap.
    assert max(line["logprob_gap/max"] for line in lines) < 1e-4
    info = json.loads((out / "run.json").read_text())
    assert (info["format"], info["status"], info["path"]) == (1, "finished", "tree")
    assert torch.__version__.startswith(info["packages"]["torch"])  # PyPI's adds its CUDA.
    assert info["functions"]["reward"][0]["source"].startswith("def even_ids(")
    episodes = support.read_lines(out / "episodes/step-000001.jsonl")
    assert len({episode["turns"][0]["sampled_ids"][0] for episode in episodes}) > 2


def test_the_flat_path_trains_to_the_same_numbers(settings, tmp_path):
    settings |= {"steps": 1, "sampling": {"max_tokens": 6, "temperature": 0.7}}
    (tree,) = support.training_lines(cg.train(**settings).out)
    (flat,) = support.training_lines(cg.train(**settings | {"out": tmp_path / "f"}, tree=False).out)
    assert tree["grad_norm"] == pytest.approx(flat["grad_norm"], rel=1e-4)
    assert tree["tokens/computed"] < flat["tokens/computed"]


@pytest.mark.parametrize("options", [{}, LORA], ids=str)
def test_the_saved_model_gives_the_trained_logprobs_and_the_reference_the_first(settings, options):
    turn = last_turn(settings | options, ["old", "reference"])
    saved = AutoModelForCausalLM.from_pretrained(settings["out"] / "model")
    initial = AutoModelForCausalLM.from_pretrained(settings["model"])
    assert plain_logprobs(saved, turn) == pytest.approx(turn.old_logprobs, abs=1e-4)
    assert plain_logprobs(initial, turn) == pytest.approx(turn.reference_logprobs, abs=1e-4)
    assert turn.old_logprobs != pytest.approx(turn.reference_logprobs, abs=1e-2)
    assert AutoTokenizer.from_pretrained(settings["out"] / "model").chat_template == support.CHATML


def test_lora_on_an_earlier_adapter_takes_it_as_the_reference(settings, tmp_path):
    first = cg.train(**settings | LORA).out
    second = settings | LORA | {"model": first, "out": tmp_path / "second"}
    turn = last_turn(second, ["old", "reference"])
    earlier = peft.AutoPeftModelForCausalLM.from_pretrained(first / "model")
    saved = AutoModelForCausalLM.from_pretrained(second["out"] / "model")
    assert plain_logprobs(earlier, turn) == pytest.approx(turn.reference_logprobs, abs=1e-4)
    assert plain_logprobs(saved, turn) == pytest.approx(turn.old_logprobs, abs=1e-4)


@pytest.mark.parametrize(("options", "kl", "copies"), [({}, 0, 1), ({}, 0.1, 2), (LORA, 0.1, 1)])
def test_a_second_copy_is_loaded_only_for_kl_without_lora(
    settings, monkeypatch, options, kl, copies
):
    loads, load = [], learner.load_model
    monkeypatch.setattr(learner, "load_model", lambda *a, **k: loads.append(a) or load(*a, **k))
    lines = support.training_lines(cg.train(**settings | options, loss={"kl": kl}).out)
    assert len(loads) == copies
    if kl:
        assert lines[0]["kl"] < 1e-6 < lines[-1]["kl"]


def test_bf16_keeps_updates_too_small_for_it(settings):
    out = cg.train(**settings | {"precision": "bf16", "optim": {"lr": 1e-6}}).out
    trained, initial = map(AutoModelForCausalLM.from_pretrained, (out / "model", settings["model"]))
    moved = (trained.model.norm.weight - initial.model.norm.weight).abs().max()
    assert 0 < moved < 1e-5


def test_a_stale_cache_stops_the_run_before_the_update(settings, monkeypatch):
    release = BuiltinSampler.release
    monkeypatch.setattr(BuiltinSampler, "release", lambda s: hasattr(s, "_decoder") or release(s))
    with pytest.raises(cg.CallgroveError, match="stale weights"):
        cg.train(**settings)
    assert len(support.training_lines(settings["out"])) == 1


def test_the_guard_runs_even_when_every_example_is_skipped(settings):
    def tampered(groups):
        turn = replace(groups[0].episodes[0].turns[0], temperature=0.3)
        return [cg.Example((turn,), (0.0,) * len(turn.sampled_ids))]

    with pytest.raises(cg.CallgroveError, match="log-probabilities differ"):
        cg.train(**settings, advantage=tampered)


def test_later_epochs_are_clipped_against_the_weights_from_before_the_first(settings):
    with cg.Run(**settings) as run:
        examples = cg.advantages.grpo(run.collect(None, run.tasks[:2]))
        assert run.update(examples, epochs=3, minibatches=2)["clip_share"] > 0
        assert run.step == 1


def test_a_loss_that_is_never_finite_stops_the_run(settings):
    with pytest.raises(cg.CallgroveError, match="not finite 5 times"):
        cg.train(**settings | {"steps": 9}, loss=lambda inputs: inputs.logprobs / 0)
    assert [line["loss"] for line in support.training_lines(settings["out"])] == [None] * 4


def test_a_run_with_no_signal_says_so(settings, caplog):
    result = cg.train(**settings | {"reward": lambda task, episode: 0.5})
    assert "teaches nothing" in caplog.text
    assert (result.eval_before, result.eval_after) == (None, None)


def test_training_works_inside_a_running_event_loop(settings):
    async def cell():
        return cg.train(**settings)

    assert asyncio.run(cell()).steps == 3


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.854, 0.5, 0.146]),
    ],
)
def test_schedules(schedule, rates):
    config = cg.Config(steps=7, optim={"lr": 1, "warmup": 3, "schedule": schedule})
    actual = [config.optim.lr * share_of_rate(config, step) for step in range(1, 8)]
    assert actual == pytest.approx([0.25, 0.5, 0.75, *rates], abs=1e-3)
