"""Whatever dies, the run does what the manual says and leaves no process behind."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import support
from processes import Training

import callgrove as cg
from callgrove.cluster.routing import Router

FOREVER = {"steps": 100_000, "eval": {"every": 0}, "checkpoint": {"every": 2}}


@support.on_cpu
def test_samplers_are_replaced_and_a_dead_rank_ends_the_run(settings):
    with Training(settings | FOREVER, "mesh.shard=2") as run:
        run.wait_for_step(2)
        listening = [
            c for p in run.processes() for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

        run.worker("Sampler 0").kill()
        run.wait_for_step(run.steps() + 3)
        assert "Sampler 0 died. It was killed by SIGKILL" in run.output

        run.worker("Learner rank 1").send_signal(signal.SIGSEGV)
        assert run.controller.wait(timeout=60) == 1
        assert "Error: Learner rank 1 died. It was killed by signal 11" in run.output
        run.assert_nothing_is_left()
    assert json.loads((run.out / "run.json").read_text())["status"] == "failed"
    assert not list(run.out.glob(".work-*"))

    # No request was lost, and none met the wrong weights.
    lines = support.training_lines(run.out)
    alone = cg.train(**settings | FOREVER | {"steps": len(lines), "out": run.out.with_name("one")})
    rewards = [line["reward/mean"] for line in support.training_lines(alone.out)]
    assert [line["reward/mean"] for line in lines][:8] == rewards[:8]
    assert max(line["logprob_gap/max"] for line in lines) < 1e-3


@pytest.mark.slow
def test_a_sampler_killed_in_a_step_is_replaced_for_the_rollout_workers(
    settings, tmp_path, monkeypatch, caplog
):
    mark = tmp_path / "killed"

    async def rollout(task, ctx):
        reply = await ctx.chat(task.messages)
        if os.environ.get("CALLGROVE_WORKER") and mark.exists():
            os.kill(int(mark.read_text()), signal.SIGKILL)
            mark.unlink()
        await ctx.chat([*task.messages, reply, {"role": "user", "content": "there"}])

    def doom_the_sampler(line):
        if line["step"] == 1:
            children = psutil.Process().children()
            (pid,) = [p.pid for p in children if p.environ().get("CALLGROVE_WORKER") == "Sampler 0"]
            mark.write_text(str(pid))

    settings |= {"rollout": rollout, "eval": {"every": 0}}
    alone = cg.train(settings, out=tmp_path / "one").out
    monkeypatch.setattr(Router, "generate_on", None)  # The controller's own. It is never needed.
    out = cg.train(settings, cluster={"rollout_workers": 1}, on_step=doom_the_sampler).out
    assert "Sampler 0 died. It was killed by SIGKILL" in caplog.text
    for ours, theirs in zip(*map(support.training_lines, (out, alone)), strict=True):
        assert ours["reward/mean"] == theirs["reward/mean"]
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)


@pytest.mark.slow
def test_a_server_and_a_learner_restart_and_all_end_with_the_controller(settings):
    with Training(settings | FOREVER, "sampler.engine=sglang", "cluster.restarts=1") as run:
        run.wait_for_step(3)
        (server,) = [p for p in run.processes() if "sglang.launch_server" in p.cmdline()]
        server.kill()
        run.wait_for_step(run.steps() + 3)
        assert "It is being restarted" in run.output

        run.worker("Learner rank 0").kill()
        run.wait_for_step(run.steps() + 4)
        assert "Restart 1, from the last checkpoint" in run.output

        run.worker("Learner rank 0").suspend()  # It cannot notice anything by itself.
        run.controller.kill()
        run.controller.wait()
        run.assert_nothing_is_left()
    steps = [line["step"] for line in support.training_lines(run.out)]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.slow
@support.on_cpu
def test_sigterm_saves_while_sampling_runs_ahead(settings):
    with Training(settings | FOREVER | {"checkpoint": {"every": 0}}, "staleness=2") as run:
        run.wait_for_step(3)
        run.controller.terminate()
        assert run.controller.wait(timeout=60) == 1
        run.assert_nothing_is_left()
    steps = run.steps()
    assert f"Stopped after step {steps}, and saved" in run.output
    cg.train(out=run.out, resume=True, trust=True, steps=steps + 2, staleness=0)
    alone = cg.train(**settings | FOREVER | {"steps": steps + 2, "out": run.out.with_name("one")})
    for step in range(1, steps + 3):  # What had been sampled ahead is neither skipped nor repeated.
        files = (out / f"episodes/step-{step:06d}.jsonl" for out in (run.out, alone.out))
        resumed, whole = ([line["task"] for line in support.read_lines(file)] for file in files)
        assert resumed == whole


@pytest.mark.skipif(support.GPUS > 0 or psutil.cpu_count() >= 8, reason="this machine may suffice")
@pytest.mark.parametrize("asking", ["mesh.shard=8", "cluster.gpus_per_node=8"])
def test_eight_gpus_are_refused_before_anything_is_loaded(asking, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "callgrove", "train", asking]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 2
    assert "The run needs 8 GPUs, but this machine has none" in result.stderr
    assert "transformers" not in result.stderr
    assert not list(tmp_path.iterdir())
