"""The options that the RL algorithms share, in whole runs."""

import tomllib
from statistics import fmean

import pytest
import support
import transformers

import callgrove as cg
from callgrove.config.overrides import parse_overrides
from callgrove.training.setup.prepare import BUILT_IN_LOOP, prepare
from callgrove.training.updater import split


def prepared(settings, *overrides):
    config = cg.Config(**settings).updated(parse_overrides(overrides))
    return prepare(config, resume=False, loop=BUILT_IN_LOOP).config


def lines_of(settings, **more):
    return support.training_lines(cg.train(settings, **{"eval.every": 0} | more).out)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm=rlo", "Choose from: guided_grpo, grpo, dr_grpo, rloo"),
        ("algorithm=rloo group_size=1", "no other sample"),
        ("algorithm=reinforce++ group_size=1 filter.no_signal=true", "group's rewards differ"),
        ("algorithm=ipo", "algorithm=dpo loss=ipo"),
        ("algorithm=rloo advantage=grpo", "undoes algorithm=rloo"),
        ("advantage=gae", "needs critic.model. Use algorithm=ppo"),
        ("advantage=remax", "needs sampling.baseline"),
        ("algorithm=ppo advantage=rloo", "no use of critic.model"),
        ("algorithm=ppo critic.warmup=3", "leaves the policy no step"),
        ("critic.lr=0.1", "nothing without critic.model"),
        ("loss.kl=0.1 loss.kl_estimator=k1", "k1 has no gradient"),
        ("loss.kl_estimator=k2", "nothing without loss.kl"),
        ("loss.divisor=4", "aggregation=constant"),
        ("loss.aggregation=mean", "loss.aggregation='mean' is not valid"),
        ("algorithm=gspo loss.dual_clip=3", "no parameter 'dual_clip'"),
        ("shaping.kl_target=0.1", "nothing without shaping.kl"),
        ("shaping.normalise=true", "already undoes"),
        ("staleness=1 loss.importance=off", "older weights"),
        ("minibatches=9", "more than a step's 8 episodes"),
        ("loss=dpo", "does not fit algorithm=guided_grpo"),
        ("data.max_tokens=9", "means nothing to algorithm=guided_grpo"),
        ("algorithm=sft", "group_size=4 means nothing to algorithm=sft"),
        ("algorithm=dpo eval.temperature=1", "eval.temperature=1.0 means nothing"),
        ("algorithm=dpo", "reward=support:even_ids means nothing"),
    ],
)
def test_a_meaningless_combination_is_refused(settings, overrides, message):
    with pytest.raises(cg.InputError, match=message):
        prepared(settings, *overrides.split())


def test_a_preset_lies_beneath_the_users_settings(settings, caplog):
    config = prepared(settings | {"loss": cg.losses.clipped}, "algorithm=dapo", "loss.kl=0.1")
    assert config.loss.model_extra == {"clip_high": 0.28, "kl": 0.1}
    assert prepared(settings, "algorithm=dr_grpo").loss.model_extra["divisor"] == 6
    assert not caplog.text
    prepared(settings, "algorithm=dapo", "minibatches=1")
    assert "loss.clip_high never acts" in caplog.text
    prepared(settings | {"loss": lambda inputs: inputs.logprobs}, "algorithm=dr_grpo")
    assert "stands for loss.aggregation=constant" in caplog.text


def test_an_own_loop_is_held_to_the_same_rules(settings, tmp_path):
    with cg.Run(settings, group_size=1) as run:
        groups = run.collect(None, run.tasks[:2])
        with pytest.raises(cg.InputError, match="no other sample"):
            run.advantages(groups)
        with pytest.raises(cg.InputError, match="needs greedy episodes"):
            cg.advantages.remax(groups)
        with pytest.raises(cg.InputError, match="for preference pairs"):
            run.update(cg.advantages.reinforce_pp(groups), cg.losses.dpo)


def test_a_run_with_no_gradient_says_so(settings, caplog):
    lines_of(settings, algorithm="reinforce++", group_size=1, tasks_per_step=1)
    assert "the last 3 steps had nothing to learn from" in caplog.text


def test_a_stored_config_starts_the_same_run(settings, tmp_path):
    first = cg.train(settings, algorithm="ppo", steps=1).out
    again = cg.train(first / "config.toml", out=tmp_path / "again").out
    assert support.weights(again) == support.weights(first)
    assert tomllib.loads((first / "config.toml").read_text())["advantage"] == {"use": "gae"}


def test_minibatches_are_equal_and_keep_a_prompt_together():
    examples = [cg.Example((support.turn([n % 4], [n]),), (1.0,)) for n in range(12)]
    parts = split(examples, 2, "seed")
    assert sorted(e.turns[0].sampled_ids[0] for part in parts for e in part) == list(range(12))
    assert [len({e.turns[0].prompt_ids for e in part}) for part in parts] == [2, 2]


def test_later_epochs_are_clipped_and_the_metrics_are_there(settings):
    line = lines_of(settings, epochs=3, minibatches=2, loss={"kl": 0.01}, steps=2)[-1]
    assert min(line[key] for key in ("clip_share", "kl", "kl/old", "entropy", "replies/tokens")) > 0
    assert line["staleness/max"] == 0
    assert {"replies/truncated", "groups/no_signal"} <= line.keys()


def test_an_entropy_bonus_raises_entropy_with_no_other_signal(settings):
    lines = lines_of(settings, reward=lambda task, episode: 1.0, loss={"entropy": 1.0}, steps=5)
    assert lines[-1]["entropy"] > lines[0]["entropy"] + 0.1


@pytest.mark.parametrize("place", ["loss", "shaping"])
def test_kl_holds_the_policy_near_the_reference(settings, tmp_path, place):
    def drift(beta):
        more = {"algorithm": "rloo", place: {"kl": beta}, "out": tmp_path / str(beta)}
        lines = lines_of(settings, steps=10, group_size=8, **more)[-3:]
        return fmean(line["kl" if place == "loss" else "kl/reward"] for line in lines)

    assert drift(2.0) < drift(1e-6) / 2


def test_the_kl_coefficient_follows_the_target(settings):
    lines = lines_of(settings, shaping={"kl": 0.1, "kl_target": 1e-4, "kl_horizon": 16})
    assert [line["kl/coefficient"] for line in lines] == pytest.approx([0.1, 0.09, 0.099])


def test_dynamic_sampling_fills_the_step_with_new_tasks(settings):
    def only_even_tasks(task, episode):
        return int(episode.id[-1]) * (int(task.id) % 2 == 0)

    more = {"algorithm": "dapo", "tasks_per_step": 3, "data.held_out": 0, "steps": 2}
    with cg.Run(settings, reward=only_even_tasks, **more) as run:
        seen = []
        for groups in run.rollouts():
            seen += [int(group.task.id) for group in groups]
            run.update(run.advantages(groups))
    assert len(set(seen)) == 6
    assert all(number % 2 == 0 for number in seen)
    lines = support.training_lines(run.result.out)
    assert all(line["dropped/groups"] == 3 * (line["groups/rounds"] - 1) for line in lines)
    assert sum(line["groups/rounds"] for line in lines) > 2


def test_dynamic_sampling_is_bounded_and_ignores_the_length_penalty(settings, caplog):
    more = {"algorithm": "dapo", "filter.rounds": 3, "steps": 1, "shaping.overlong": 1.0}
    (line,) = lines_of(settings, reward=lambda task, episode: 1.0, **more)
    assert (line["groups/rounds"], line["dropped/groups"], line["grad_norm"]) == (3, 6, 0)
    assert "only 0 groups of 2" in caplog.text


def test_truncated_episodes_can_be_left_out_of_the_loss(settings):
    (line,) = lines_of(settings, filter={"truncated": True}, steps=1)
    assert line["dropped/truncated"] == 8 * line["replies/truncated"] > 0


def test_the_baseline_is_greedy_whatever_the_rollout_asks_and_is_not_trained_on(settings):
    async def rollout(task, ctx):
        await ctx.chat(task.messages, temperature=1.5)

    with cg.Run(settings, algorithm="remax") as run:
        (group,) = run.collect(rollout, run.tasks[:1])
        assert [turn.temperature for turn in group.baseline.turns] == [0]
        assert [e.turns[0].temperature for e in run.advantages([group])] == [1.5] * 4


def test_per_token_rewards_are_summed_and_checked(settings):
    def dense(task, episode):
        return cg.Reward(0.0, per_token=[0.25] * episode.tokens)

    reward = {"use": "sum", "of": [dense, lambda task, episode: 1.0], "weights": [2, 1]}
    with cg.Run(settings, reward=reward) as run:
        episode = run.collect(None, run.tasks[:1])[0].episodes[0]
    assert cg.advantages.token_rewards(episode) == [0.5] * (episode.tokens - 1) + [1.5]
    with pytest.raises(cg.InputError, match="gave 99 per_token rewards"):
        cg.train(
            settings, out=run.result.out / "2", reward=lambda t, e: cg.Reward(0, None, {}, [0] * 99)
        )


@pytest.mark.parametrize("advantage", ["gae", "step_gae"])
def test_the_critic_learns_in_its_warm_up_while_the_policy_stands(settings, advantage):
    def by_prompt(task, episode):
        return float(task.id == "0")

    rows = [{"prompt": text} for text in ("hello there", "the weather")]
    lines, critic = [], {"warmup": 11, "lr": 0.01}
    more = {"data": rows, "reward": by_prompt, "steps": 12, "on_step": lines.append}
    cg.train(settings, algorithm="ppo", advantage=advantage, critic=critic, **more)
    assert ["loss" in line for line in lines] == [False] * 11 + [True]
    assert lines[0]["critic/explained_variance"] == 0
    assert lines[-1]["critic/explained_variance"] > 0.6
    assert lines[-1]["critic/lr"] == 0.01


def test_a_critic_must_have_targets_and_the_policys_vocabulary(settings, tmp_path):
    with pytest.raises(cg.InputError, match="needs `targets`"):
        cg.train(settings, algorithm="ppo", advantage=lambda groups: cg.advantages.grpo(groups))
    tokenizer = support.tokenizer()
    other = tokenizer.train_new_from_iterator(["zebra quiz jumps"], 300)
    other.save_pretrained(tmp_path / "other")
    transformers.AutoConfig.from_pretrained(settings["model"]).save_pretrained(tmp_path / "other")
    with pytest.raises(cg.InputError, match="another vocabulary"):
        cg.train(
            settings, algorithm="ppo", critic={"model": tmp_path / "other"}, out=tmp_path / "2"
        )


@pytest.mark.parametrize("lora", [0, 2])
def test_ppo_with_a_reward_model_trains_in_bf16(settings, given, lora):
    support.check_ppo_in_bf16(settings, given, lora={"rank": lora})
