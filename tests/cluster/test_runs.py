"""The same script gives the same run, wherever its work is done."""

import subprocess
import sys

import pytest
import support
from processes import wait_until
from transformers import AutoModelForCausalLM

import callgrove as cg
from callgrove.cluster.servers.server import _free_port
from callgrove.cluster.transfer.weight_sync import DirectSync

SGD = {"optimizer": "torch.optim:SGD", "optim": {"lr": 0.3}}


def change(settings, out):
    trained, initial = map(AutoModelForCausalLM.from_pretrained, (out / "model", settings["model"]))
    return {
        name: value - initial.state_dict()[name] for name, value in trained.state_dict().items()
    }


def assert_same_run(settings, actual, expected):
    for ours, theirs in zip(*map(support.training_lines, (actual, expected)), strict=True):
        for key in ("reward/mean", "loss", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-5), key
    support.assert_same(change(settings, actual), change(settings, expected))


def own_loop(settings, **more):
    """Closures throughout: two turns, a reward that the loop changes, and a loss with KL."""
    knobs = {"parity": 0, "kl": 0.0}

    async def rollout(task, ctx):
        reply = await ctx.chat(task.messages)
        await ctx.chat([*task.messages, reply, {"role": "user", "content": "there"}])

    def reward(task, episode):
        return sum(token % 2 == knobs["parity"] for token in episode.turns[-1].sampled_ids)

    def loss(inputs):
        gap = inputs.logprobs - inputs.reference_logprobs
        return knobs["kl"] * gap.square() - inputs.advantages * inputs.logprobs

    with cg.Run(settings | SGD | {"reward": reward} | more) as run:
        for groups in run.rollouts(rollout):
            run.update(cg.advantages.grpo(groups), loss, minibatches=2)
            knobs.update(parity=run.step % 2, kl=0.1 * run.step)
    return run.result.out


def test_an_own_loop_on_a_mesh_with_rollout_workers_equals_one_process(settings, tmp_path):
    expected = own_loop(settings, out=tmp_path / "one")
    scale = {"mesh.shard": 2, "reference.gpus": 1, "cluster.rollout_workers": 1}
    assert_same_run(settings, own_loop(settings, **scale), expected)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sft", "dpo", "reward_model"])
def test_offline_on_a_mesh_equal_one_process(given, tmp_path, algorithm):
    given |= {**SGD, "optim": {"lr": 0.05}, "algorithm": algorithm, "steps": 3}
    alone, mesh = cg.train(given, out=tmp_path / "one").out, cg.train(given, mesh={"shard": 2}).out
    for read, key in ((support.training_lines, "loss"), (support.evaluation_lines, "eval/loss")):
        ours, theirs = ([line[key] for line in read(out)] for out in (mesh, alone))
        assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scale",
    [{"mesh.shard": 2, "cluster.rollout_workers": 1}, {"critic.gpus": 2, "lora.rank": 2}],
    ids=["beside the policy", "on its own ranks"],
)
def test_ppo_with_a_reward_model_resumes_on_workers(settings, given, tmp_path, scale):
    lora = {"lora.rank": scale.get("lora.rank", 0)}
    judge = cg.train(given, algorithm="reward_model", out=tmp_path / "judge", **lora).out
    settings |= {**SGD, **lora, "algorithm": "ppo", "critic": {"model": judge, "lr": 0.001}}
    settings |= {"reward": judge, "shaping": {"kl": 0.1}, "steps": 4, "optim": {"lr": 0.05}}
    expected = cg.train(settings, out=tmp_path / "one").out
    cg.train(settings, steps=1)
    cg.train(settings, resume=True, steps=3, **scale)
    back = {key: 1 if key == "mesh.shard" else 0 for key in scale.keys() - lora.keys()}
    actual = cg.train(settings, resume=True, **back).out
    for ours, theirs in zip(*map(support.training_lines, (actual, expected)), strict=True):
        for key in ("reward/mean", "grad_norm", "critic/loss", "critic/grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3), key


def test_a_run_saved_on_one_rank_resumes_on_two_and_then_on_one(settings, tmp_path):
    settings |= {"steps": 6, "eval": {"every": 0}, "optim": {"lr": 1e-3}}
    expected = cg.train(**settings | {"out": tmp_path / "one"}).out
    out = cg.train(**settings | {"steps": 2}).out
    cg.train(out=out, resume=True, trust=True, steps=4, mesh={"shard": 2})
    assert support.document("eval", out, "--trust", f"data.eval={settings['data']}")["tasks"] == 20
    cg.train(out=out, resume=True, trust=True, steps=6, mesh={"shard": 1})
    for ours, theirs in zip(*map(support.training_lines, (out, expected)), strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
    ours, theirs = change(settings, out), change(settings, expected)
    assert all((ours[name] - value).norm() < 1e-2 * value.norm() for name, value in theirs.items())


def test_bound_zero_is_the_synchronous_run_bit_for_bit(settings, tmp_path):
    expected = cg.train(**settings | {"out": tmp_path / "one"}).out
    out = cg.train(**settings, staleness=0, sampler={"replicas": 1}).out
    assert support.training_lines(out) == support.training_lines(expected)
    assert support.weights(out) == support.weights(expected)


@support.on_cpu
def test_sampling_overlaps_learning_within_the_bound_and_stays_guarded(settings, monkeypatch):
    scored, lines = [], []

    def reward(task, episode):
        scored.append(episode.id)
        return support.even_ids(task, episode)

    settings |= {"steps": 10, "staleness": 2, "reward": reward, "eval": {"every": 0}}

    def loop():
        with cg.Run(settings, on_step=lines.append) as run:
            for groups in run.rollouts():
                # The loop is held up, and sampling goes on by itself as far as the bound.
                wait_until(lambda: len(scored) == 8 * (run.step + 3), seconds=30)
                run.update(run.advantages(groups))
                if run.step == 4:  # From now on, the samplers get new labels on the same weights.
                    run.engine.learners["policy"].save_weights(frozen := run.result.out / "frozen")
                    monkeypatch.setattr(
                        DirectSync,
                        "deliver",
                        lambda _, to, version: [to[0].call("load", frozen, version)],
                    )

    with pytest.raises(cg.CallgroveError, match="log-probabilities differ"):
        loop()
    assert [line["staleness/max"] for line in lines] == [0, 1, 2, 2, 2, 2, 2]
    assert all(line["logprob_gap/max"] < 1e-3 for line in lines[:-1])
    assert all(line["clip_share"] == 0 for line in lines)
    assert lines[0]["importance/mean"] == pytest.approx(1, abs=1e-4)
    assert lines[-1]["importance/capped"] > 0


@pytest.mark.slow
def test_a_lora_stage_on_a_pipeline_starts_from_an_earlier_adapter(settings, tmp_path):
    settings |= {"lora": {"rank": 2}, "eval": {"every": 0}, **SGD}
    first = cg.train(**settings | {"out": tmp_path / "first"}).out
    expected = cg.train(**settings | {"model": first, "out": tmp_path / "one"}).out
    out = cg.train(**settings | {"model": first}, mesh={"pipeline": 2}).out
    assert_same_run(settings, out, expected)


@pytest.mark.slow
def test_a_running_server_is_attached_to_checked_and_left_running(settings, wide, tmp_path):
    flags = ["--model-path", wide, "--host", "127.0.0.1", "--port", str(port := _free_port())]
    command = [sys.executable, "-m", "sglang.launch_server", *flags]
    with subprocess.Popen(command, cwd=support.STAND_INS) as server:
        try:
            url = f"sampler.url=http://127.0.0.1:{port}/v1"
            data = [f"data.eval={settings['data']}", "reward=support:even_ids", "precision=fp32"]
            command = ["eval", settings["model"], *data, "sampling.max_tokens=4"]
            assert support.document(*command, "sampler.engine=sglang", url) == support.document(
                *command
            )
            assert server.poll() is None
        finally:
            server.kill()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_real_server_trains_for_ten_steps_within_the_guard(settings, wide, engine):
    config = cg.Config(**settings).updated({"model": wide, "steps": 10, "optim.lr": 1e-3})
    config = config.updated(support.real_server(engine)).updated({"sampler.engine": engine})
    lines = support.training_lines(cg.train(config).out)
    assert [line["grad_norm"] > 0 and "logprob_gap/mean" in line for line in lines] == [True] * 10


@pytest.mark.slow
def test_dynamic_sampling_ahead_takes_each_task_once_and_within_the_bound(settings):
    def only_even_tasks(task, episode):
        return int(episode.id[-1]) * (int(task.id) % 2 == 0)

    more = {"algorithm": "dapo", "minibatches": 1, "staleness": 1, "data.held_out": 0}
    out = cg.train(settings, reward=only_even_tasks, **more).out
    episodes = [e for file in out.glob("episodes/step-*") for e in support.read_lines(file)]
    lines = support.training_lines(out)
    assert (
        len({e["task"] for e in episodes}) == 2 * sum(line["groups/rounds"] for line in lines) > 6
    )
    assert max(line["staleness/max"] for line in lines) <= 1
