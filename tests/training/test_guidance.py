"""Whole runs with guides, and with solved tasks drawn less often."""

from collections import Counter

import pytest
import support

import callgrove as cg
from callgrove.training.setup.prepare import prepare
from callgrove.training.setup.resolving import as_config
from callgrove.training.warm_start import is_at_a_loss

TOOLS = [support.tool("weather", city="string"), support.tool("room")]


@pytest.fixture
def calling(settings):
    call = {"name": "weather", "arguments": {"city": "there"}}
    rows = [{"prompt": f"hello {n}", "tools": TOOLS, "answer": [call]} for n in range(20)]
    return settings | {"data": rows, "reward": "calls", "sampling": {"max_tokens": 16}}


async def one_tool(task, ctx):
    await ctx.chat(task.messages, task.tools[:1])


def episodes_of(out, kind="step"):
    files = sorted(out.glob(f"episodes/{kind}-*.jsonl"))
    return [row for file in files for row in support.read_lines(file)]


def test_random_weights_learn_a_call_by_default_and_not_with_grpo(calling, tmp_path):
    guided = cg.train(calling, steps=40)
    assert (guided.eval_before, guided.eval_after) == (0, 1)
    first = support.training_lines(guided.out)[0]
    assert (first["groups/guided"], first["reward/mean"], first["episodes/scored"]) == (1, 0, 8)
    assert first["logprob_gap/max"] < 1e-4  # The guard runs though only guides are learned.
    marked = [row for row in episodes_of(guided.out) if row.get("guide")]
    assert marked
    assert all(row["id"].endswith("/guide") and row["turns"][0]["given"] for row in marked)
    assert not any(row.get("guide") for row in episodes_of(guided.out, "eval"))

    plain = cg.train(calling, algorithm="grpo", out=tmp_path / "plain")
    assert {line["grad_norm"] for line in support.training_lines(plain.out)} == {0}


def test_only_expected_calls_raise_the_default_rate(calling, settings):
    def optim(base, **more):
        base = {key: value for key, value in base.items() if key != "optim"}
        config = prepare(as_config(base, more)).config
        return config.optim.weak_model_factor, config.optim.schedule

    assert optim(calling) == (10 / 3, "linear")
    assert optim(calling, optim={"schedule": "cosine"}) == (10 / 3, "cosine")
    assert optim(calling, optim={"lr": 1e-5}) == (1, "constant")
    assert optim(settings) == optim(calling, algorithm="grpo") == (1, "constant")


@pytest.mark.parametrize("is_weak", [True, False])
def test_only_a_model_that_begins_weak_gets_the_higher_rate(calling, is_weak):
    def reward(task, episode):
        return episode.is_guide or not is_weak

    calling |= {"optim": {"lr": 1e-3, "weak_model_factor": 3}, "limits.unwinnable": 1}
    out = cg.train(calling, reward=reward, steps=1).out
    cg.train(calling, reward=reward, steps=2, resume=True)
    rates = [line["lr"] for line in support.training_lines(out)]
    assert rates == pytest.approx([3e-3 if is_weak else 1e-3] * 2)


def test_right_refusals_do_not_hide_a_model_that_cannot_call():
    def group(answer, *, guided):
        return cg.Group(
            cg.Task("", (), answer=answer), (), guide=cg.Episode("", ()) if guided else None
        )

    call = [cg.ToolCall("f", {})]
    assert is_at_a_loss([group([], guided=False)] * 3 + [group(call, guided=True)] * 5)
    assert not is_at_a_loss([group([], guided=True)] * 6 + [group(call, guided=False)] * 2)


def test_with_no_expected_replies_it_is_grpo(settings, tmp_path):
    runs = [cg.train(settings, algorithm=a, out=tmp_path / a) for a in ("grpo", "guided_grpo")]
    assert support.weights(runs[0].out) == support.weights(runs[1].out)


@pytest.mark.parametrize("algorithm", ["rloo", "remax", "dapo", "gspo", "ppo", "gigpo"])
def test_any_algorithm_can_be_guided(calling, algorithm):
    out = cg.train(calling, algorithm=algorithm, guidance=True, steps=1).out
    (line,) = support.training_lines(out)
    assert line["groups/guided"] == 1
    assert line["grad_norm"] > 0


def test_sft_follows_a_rollout(calling):
    calling.pop("group_size")
    result = cg.train(calling, algorithm="sft", rollout=one_tool, steps=30)
    assert result.eval_after == 1
    rows = episodes_of(result.out)
    assert len(rows) == 60
    assert all(row["guide"] and row["turns"][0]["tools"] == TOOLS[:1] for row in rows)


def test_sft_of_an_environment_has_a_dry_run(tiny):
    words = f"model={tiny}", "algorithm=sft", "rollout=household", "rollout.count=20"
    shown = support.callgrove("train", *words, "--dry-run")
    assert shown.exit_code == 0, shown.stderr
    assert all(part in shown.output for part in ("The first prompt", "sft with loss nll"))


def test_sft_follows_an_environments_solver(settings):
    chores = {"rollout": {"use": "household", "count": 12}, "sampling": {"max_tokens": 40}}
    own = {key: settings[key] for key in ("model", "out", "tasks_per_step")}
    out = cg.train(own | chores, algorithm="sft", eval={"every": 0}).out
    assert len(support.training_lines(out)) == 6
    assert all(row["turns"][-1]["reply"]["text"] == "Done." for row in episodes_of(out))


def test_sft_says_why_it_cannot_follow_a_rollout(calling):
    calling.pop("group_size")
    with pytest.raises(cg.InputError, match="finds the expected reply wrong"):
        cg.train(calling, algorithm="sft", rollout=one_tool, reward=lambda task, episode: False)


def test_sft_refuses_an_environment_with_no_solver(tiny, tmp_path):
    with pytest.raises(cg.InputError, match="has no expected reply"):
        cg.train(model=tiny, out=tmp_path, algorithm="sft", rollout="bandit", eval={"every": 0})


def solves_even_tasks(task, episode):
    return cg.Reward(support.even_ids(task, episode).value, int(task.id) % 2 == 0)


def drawn(out):
    return [row["task"] for row in episodes_of(out) if row["id"].endswith("/0")]


@pytest.fixture
def repeating(settings):
    small = {"group_size": 2, "tasks_per_step": 10, "sampling": {"max_tokens": 2}}
    return settings | small | {"reward": solves_even_tasks, "eval": {"every": 0}}


def test_solved_tasks_are_drawn_less_often_and_never_dropped(repeating, tmp_path):
    for algorithm, (low, high) in {"guided_grpo": (0.1, 0.3), "grpo": (0.5, 0.5)}.items():
        out = cg.train(repeating, algorithm=algorithm, steps=22, out=tmp_path / algorithm).out
        later = Counter(int(task) % 2 for task in drawn(out)[20:])
        assert low <= later[0] / later.total() <= high


@pytest.mark.parametrize("ahead", [{}, {"staleness": 1}])
def test_a_resumed_run_draws_the_same_tasks(repeating, tmp_path, ahead):
    def stop(line):
        if line["step"] == 5:
            raise KeyboardInterrupt

    settings = repeating | ahead | {"steps": 7, "checkpoint.every": 4, "tasks_per_step": 16}
    whole = cg.train(settings, out=tmp_path / "whole").out
    with pytest.raises(KeyboardInterrupt):
        cg.train(settings, on_step=stop)
    resumed = cg.train(settings, resume=True).out
    assert drawn(resumed) == drawn(whole)
    assert ahead or support.weights(resumed) == support.weights(whole)


@pytest.fixture
def untuned(calling):
    del calling["optim"]
    return calling | {"eval.every": 0, "limits.unwinnable": 1}


def warm_steps(out):
    lines = support.read_lines(out / "metrics.jsonl")
    return [line["step"] for line in lines if "time/warm_start" in line]


def test_a_model_at_a_loss_learns_more_guides_in_its_first_step_alone(untuned, tmp_path):
    assert prepare(as_config(untuned, {})).config.warm_start == 10  # One epoch.
    untuned["warm_start"] = 6
    whole = cg.train(untuned, out=tmp_path / "whole").out
    # Every step has samples, and so a reward, though the first has six batches without.
    assert [line["episodes/scored"] for line in support.training_lines(whole)] == [8, 8, 8]
    assert warm_steps(whole) == [1]
    guides = [row["task"] for row in episodes_of(whole) if row.get("guide")]
    assert len(guides) == len(set(guides)) == 2 * (3 + 6)

    def stop(line):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cg.train(untuned, on_step=stop)
    assert support.weights(cg.train(untuned, resume=True).out) == support.weights(whole)
    cold = cg.train(untuned, warm_start=0, out=tmp_path / "cold").out
    assert len([row for row in episodes_of(cold) if row.get("guide")]) == 2 * 3
    assert support.weights(cold) != support.weights(whole)


def test_a_model_that_gets_some_right_has_no_warm_start(untuned):
    out = cg.train(untuned, reward=lambda task, episode: episode.id.endswith(("/0", "/guide"))).out
    assert warm_steps(out) == []


def test_a_warm_start_goes_on_past_tasks_that_have_no_guide(untuned):
    def reward(task, episode):
        return episode.is_guide and (episode.id.startswith("1.1/") or int(task.id) % 2 == 0)

    out = cg.train(untuned, reward=reward).out
    assert (support.training_lines(out)[0]["episodes/unscored"], warm_steps(out)) == (0, [1])


def test_a_warm_start_is_not_for_batches_that_are_sampled_ahead(untuned):
    assert prepare(as_config(untuned, {"staleness": 1})).config.warm_start == 0
    with pytest.raises(cg.InputError, match="warm_start=2 needs guidance=true, and does not go"):
        cg.train(untuned, staleness=1, warm_start=2)


def test_a_warm_start_ends_once_the_guides_are_learned(calling):
    out = cg.train(calling, warm_start=200, steps=2, eval={"every": 0}).out
    guides = [
        row for row in support.read_lines(out / "episodes/step-000001.jsonl") if "guide" in row
    ]
    assert 2 * 4 < len(guides) < 2 * 100
    assert support.training_lines(out)[1]["reward/correct"] > 0.5
