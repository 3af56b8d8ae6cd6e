import json

import pytest
import support

import callgrove as cg


async def always_right(task, ctx):
    await ctx.chat(task.messages)
    return True


def one_step(run, rollout=None, **options):
    return run.update(cg.advantages.grpo(run.collect(rollout, run.tasks[:2])), **options)


def test_the_configured_loss_keeps_its_parameters_and_another_cannot_drop_them(settings):
    with cg.Run(**settings, loss={"kl": 0.5}) as run:
        assert "kl" in one_step(run, loss=cg.losses.clipped)
        with pytest.raises(cg.InputError, match=r"loss\.kl is set"):
            one_step(run, loss=lambda inputs: inputs.logprobs)


@pytest.mark.parametrize(
    "more", [{}, {"algorithm": "dapo"}, {"algorithm": "ppo", "shaping.kl": 0.1}]
)
def test_the_three_line_loop_equals_the_built_in_one(settings, tmp_path, more):
    expected = cg.train(settings | more, out=tmp_path / "built-in").out
    with cg.Run(settings | more) as run:
        for groups in run.rollouts():
            run.update(run.advantages(groups))
    assert support.weights(run.result.out) == support.weights(expected)
    assert support.training_lines(run.result.out) == support.training_lines(expected)


def test_a_step_trains_on_groups_from_elsewhere(settings):
    with cg.Run(**settings) as run:
        groups = run.collect(None, run.tasks[:2])
    with cg.Run(**settings | {"out": settings["out"].with_name("other")}) as other:
        line = other.train_step(groups)
    assert (other.step, line["episodes/scored"]) == (1, 8)
    assert line["grad_norm"] > 0
    assert support.training_lines(other.result.out)[0]["loss"] == line["loss"]


def test_what_a_loop_does_after_train_step_belongs_to_that_step(settings):
    def loop(failing=None, **more):
        with cg.Run(**settings, checkpoint={"every": 1}, **more) as run:
            for step in run.steps():
                if step == failing:
                    raise ZeroDivisionError
                run.train_step()
                run.log({"mine": step})
                run.state.setdefault("seen", []).append(step)
        return run

    with pytest.raises(ZeroDivisionError):
        loop(failing=3)
    run = loop(resume=True)
    assert run.state == {"seen": [1, 2, 3]}
    assert [line["mine"] for line in support.training_lines(run.result.out)] == [1, 2, 3]


def test_a_metric_with_a_name_that_the_run_uses_is_kept_beside_the_runs(settings):
    def reward(task, episode):
        return cg.Reward(support.even_ids(task, episode).value, parts={"mean": -5})

    def loss(inputs):
        sevens = inputs.entropy * 0 + 7
        return inputs.logprobs, dict.fromkeys(["entropy", "loss", "logprob_gap/mean"], sevens)

    (line,) = support.training_lines(cg.train(settings, steps=1, reward=reward, loss=loss).out)
    assert line["reward/parts/mean"] == -5 < line["reward/mean"]
    for name in ("entropy", "loss", "logprob_gap/mean"):
        assert line[f"loss/{name}"] == 7 != line[name]


def test_a_second_update_on_one_batch_is_clipped(settings):
    with cg.Run(**settings) as run:
        examples = cg.advantages.grpo(run.collect(None, run.tasks[:2]))
        first, second = (run.update(examples)["clip_share"] for _ in range(2))
    assert first == 0 < second


def test_a_resumed_run_is_not_evaluated_with_another_rollout(settings):
    def loop(**options):
        with cg.Run(**settings | {"steps": 1}, **options) as run:
            for _ in run.steps():
                one_step(run, always_right)
            if not options:
                raise ZeroDivisionError
        return run.result

    with pytest.raises(ZeroDivisionError):
        loop()
    with pytest.raises(cg.InputError, match="its rollout always_right"):
        loop(resume=True)
    assert loop(resume=True, rollout=always_right).eval_after == 1


def test_state_and_logs_outside_a_loop_are_kept(settings):
    with cg.Run(**settings) as run:
        one_step(run)
        run.save()
        run.state["level"] = 2
        run.log({"mine": 7})
    assert {"step": 1, "mine": 7} in support.read_lines(settings["out"] / "metrics.jsonl")
    with cg.Run(**settings, resume=True) as run:
        assert run.state == {"level": 2}


def test_resuming_with_another_reward_is_reported_and_recorded(settings, caplog):
    cg.train(**settings | {"reward": support.even_ids})
    cg.train(**settings | {"reward": lambda task, episode: 1.0, "steps": 4}, resume=True)
    assert "reward is not the one that the run began with" in caplog.text
    history = json.loads((settings["out"] / "run.json").read_text())["functions"]["reward"]
    assert [entry["first_step"] for entry in history] == [1, 4]


def test_an_adapter_is_refused_once_its_base_has_changed(settings, tmp_path):
    base = cg.train(**settings).out
    adapter = cg.train(**settings | {"model": base, "out": tmp_path / "b"}, lora={"rank": 2}).out
    cg.train(out=base, steps=4, resume=True, trust=True)
    with pytest.raises(cg.InputError, match="has since changed"):
        cg.train(**settings | {"model": adapter, "out": tmp_path / "c"})


def test_restarts_are_refused_for_an_own_loop(settings):
    config = cg.Config(**settings, cluster={"restarts": 1})
    with pytest.raises(cg.InputError, match="cannot rewind a loop of your own"):
        cg.Run(config)
