"""Several policies in one run."""

import random
import time
from contextlib import contextmanager
from functools import partial
from statistics import fmean

import pytest
import scripted
import support
import torch
from scripted import Actor, in_turn
from transformers import AutoModelForCausalLM

import callgrove as cg
from callgrove.advantages.roles import by_role, has_signal
from callgrove.engine.sampling.sampler import BuiltinSampler

SGD = {"optimizer": "torch.optim:SGD", "optim": {"lr": 0.3}, "eval.every": 0}


async def opposed(task, ctx):
    """One is paid for even ids and the other for odd ones, after the very same prompt."""
    for policy in ("policy", "critic"):
        await ctx.chat(task.messages, policy=policy)
    even, other = (fmean(token % 2 == 0 for token in turn.sampled_ids) for turn in ctx.turns)
    return cg.Reward(0, by_role={"policy": even, "critic": 1 - other})


def tensors(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "model").state_dict()


def change(tiny, folder):
    initial = AutoModelForCausalLM.from_pretrained(tiny).state_dict()
    return {name: value - initial[name] for name, value in tensors(folder).items()}


@pytest.mark.parametrize("lora", [0, 4], ids=["separate", "adapters"])
def test_both_learn_their_own_opposite_rewards(settings, lora):
    settings |= {"steps": 22, "tasks_per_step": 4, "group_size": 8, "sampling.max_tokens": 3}
    settings |= {"policies": {"critic": {}}, "lora.rank": lora, "optim.lr": 0.02, "eval.every": 0}
    lines = support.training_lines(cg.train(settings, rollout=opposed).out)
    for role in ("policy", "critic"):
        rewards = [line[f"roles/{role}/reward"] for line in lines]
        assert fmean(rewards[:2]) < 0.7 < 0.8 < fmean(rewards[-3:])
    assert max(line["policies/critic/logprob_gap/mean"] for line in lines) < 1e-4


def test_a_policy_learns_only_from_its_own_turns_whatever_the_advantage(settings, tiny, tmp_path):
    def trained(name, critics):
        with cg.Run(settings | SGD, policies={"critic": {}}, out=tmp_path / name) as run:
            ours, theirs = run.collect(opposed, run.tasks[:1])
            (mine,), (other,) = ours.episodes[0].turns, theirs.episodes[0].turns
            signs = (critics,) * len(other.sampled_ids) + (1.0,) * len(mine.sampled_ids)
            run.update([cg.Example((other, mine), signs)])
        return change(tiny, run.result.out), change(tiny, run.result.out / "policies" / "critic")

    (policy, critic), (same_policy, idle_critic) = trained("both", -5.0), trained("one", 0.0)
    assert all(torch.equal(policy[name], same_policy[name]) for name in policy)
    moved = [any(value.any() for value in one.values()) for one in (policy, critic, idle_critic)]
    assert moved == [True, True, False]


@pytest.mark.slow
def test_a_team_on_a_mesh_equals_one_process_and_resumes(settings, tiny, wide, tmp_path):
    @contextmanager
    def noted(file):
        yield
        file.write_text("closed")

    async def rollout(task, ctx):
        await ctx.resource(noted, tmp_path / "resource")
        return await cg.envs.debate(task, ctx)

    team = {"critic": {"model": wide, "lr": 0.1}, "judge": {"trainable": False}}
    settings |= SGD | {"policies": team, "rollout": rollout, "steps": 2, "loss.kl": 0.1}
    one = cg.train(settings, out=tmp_path / "one").out
    (tmp_path / "resource").unlink()
    cg.train(settings, steps=1, mesh={"shard": 2}, cluster={"rollout_workers": 1})
    assert (tmp_path / "resource").read_text() == "closed"
    mesh = cg.train(
        settings, resume=True, cluster={"rollout_workers": 0}, sampler={"transfer": "disk"}
    ).out
    for initial, folder in ((tiny, "."), (wide, "policies/critic")):
        expected = change(initial, one / folder)
        assert any(value.any() for value in expected.values())
        support.assert_same(change(initial, mesh / folder), expected)
    assert not (mesh / "policies" / "judge").exists()


@pytest.mark.parametrize("lora", [0, 2], ids=["separate", "adapters"])
def test_a_team_resumes_exactly_and_is_evaluated_as_trained(settings, tmp_path, lora):
    settings |= {
        "policies": {"critic": {}},
        "rollout": "chain",
        "rollout.credit": "own",
        "lora.rank": lora,
    }
    settings |= {
        "checkpoint": {"every": 1, "keep": 1, "keep_weights": 2},
        "eval.every": 1,
        "optim.lr": 0.1,
    }
    whole = cg.train(settings, out=tmp_path / "whole").out
    cg.train(settings, steps=1)
    resumed = cg.train(settings, resume=True).out
    for folder in (".", "policies/critic"):
        assert support.weights(resumed / folder) == support.weights(whole / folder)
    logged = [line["eval/reward"] for line in support.evaluation_lines(whole)]
    assert logged[0] not in (logged[1], logged[3])
    assert [
        support.document("eval", name, "--trust")["reward"] for name in (f"{whole}@1", whole)
    ] == [
        logged[1],
        logged[3],
    ]


def test_adapters_and_a_frozen_policy_share_one_base(settings):
    team = {"critic": {}, "judge": {"trainable": False}}
    with cg.Run(settings, policies=team, lora={"rank": 2}, eval={"every": 0}) as run:
        networks = [sampler._model.network for sampler in run.engine.samplers.values()]
        frozen = [{p.data_ptr() for p in n.parameters() if not p.requires_grad} for n in networks]
        trained = [{p.data_ptr() for p in n.parameters() if p.requires_grad} for n in networks]
    assert frozen[0] == frozen[1] == frozen[2]
    assert trained[0].isdisjoint(trained[1])
    assert not trained[2]


def test_a_frozen_policy_is_context_for_a_critic(settings):
    settings |= {"policies.user.trainable": False, "algorithm": "step_ppo", "rollout": "chain"}
    with cg.Run(settings, **{"rollout.agents": ["user", "policy"], "shaping.kl": 0.1}) as run:
        for groups in run.rollouts():
            assert {turn.policy for g in groups for e in g.episodes for turn in e.turns} == {
                "policy"
            }
            assert run.update(run.advantages(groups))["grad_norm"] > 0


def play(rollout, *replies, batch="1", **settings):
    config = cg.Config(group_size=1, limits={"unscored": 1.0}, **settings)
    task = cg.Task("1", support.ask("Q"))
    reward = lambda task, episode: cg.Reward(int(episode.reply.text), episode.reply.text == "9")  # noqa: E731
    return scripted.collected(
        rollout, Actor(in_turn(*replies)), [task], config, reward=reward, batch=batch
    )[0]


def said(turn):
    return " ".join(message["content"] for message in turn.messages)


def test_debate_chain_and_mixture():
    (episode,) = play(cg.envs.debate, "1", "2", "9", "5").episodes
    assert episode.reward == cg.Reward(7, False, by_role={"policy_1": 9, "policy_2": 5})
    assert said(episode.turns[2]).startswith("Q 1 Other agents answered:\n\n2\n\n")

    three = {"policies": {"a": {}, "b": {}}}
    (episode,) = play(cg.envs.chain, "1", "2", "9", **three).episodes
    assert episode.reward == cg.Reward(9, True)
    assert ("1" in said(episode.turns[2]), "2" in said(episode.turns[2])) == (False, True)

    (episode,) = play(partial(cg.envs.mixture, credit="own"), "1", "2", "3", **three).episodes
    assert episode.reward.by_role == {"policy": 1, "a": 2, "b": 3}
    assert "1\n\n2" in said(episode.turns[2])
    assert "ValueError" in play(cg.envs.chain, "1", "x").unscored[0].error


def test_a_tree_compares_siblings_by_their_leaves():
    group = play(cg.envs.tree_search, "0", "0", "9", "7", "1", "1")
    assert group.rewards == [4.5]
    (example,) = cg.advantages.siblings([group])
    assert [turn.reward for turn in example.turns] == [3.5, -3.5, 1, -1, 0, 0]
    assert example.advantages[::2] == pytest.approx([0.7071, -0.7071] * 2 + [0, 0], abs=1e-4)
    assert play(cg.envs.tree_search, "0", "3", batch=None).rewards == [3]


def test_roles_are_compared_with_their_like():
    async def rollout(task, ctx, names=("a", "b")):
        first, second = (
            await ctx.chat(task.messages, role="a"),
            await ctx.chat(task.messages, role="b"),
        )
        ctx.reward(second, 100)
        return cg.Reward(
            0, by_role=dict(zip(names, (int(first.text), int(second.text)), strict=True))
        )

    (group,) = scripted.groups(rollout, in_turn("1", "2", "3", "4"), group_size=2)
    assert group.rewards == [100, 100]
    assert [sorted(part.rewards) for part in by_role(group)] == [[1, 3], [102, 104]]
    assert has_signal(group)
    slip = scripted.episode(partial(rollout, names=("a", "B")), lambda _: "1")
    assert "by_role has 'B', which had no turn, and lacks 'b'" in slip.error


def test_two_policies_sample_the_same_batches_however_long_a_step_takes(settings, monkeypatch):
    def batches(seed):
        seen, delays, step = [], random.Random(seed), BuiltinSampler._step

        def noted(sampler, jobs):
            seen.append([(job.request.policy, job.request.seed) for job in jobs])
            time.sleep(delays.choice([0, 0.004]))
            step(sampler, jobs)

        async def rollout(task, ctx):
            for turn, policy in enumerate(ctx.policies * 2):
                length = 1 + (ctx.seed + turn) % 5
                await ctx.chat(task.messages, policy=policy, max_tokens=length)
                time.sleep(delays.choice([0, 0.004]))

        own = {"policies": {"critic": {}}, "out": settings["out"] / str(seed), "eval.every": 0}
        with monkeypatch.context() as patch:
            patch.setattr(BuiltinSampler, "_step", noted)
            cg.train(settings | own, rollout=rollout, steps=2)
        return seen

    assert batches(0) == batches(1) == batches(2)
