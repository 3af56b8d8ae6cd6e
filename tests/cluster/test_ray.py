"""A real Ray cluster of two nodes, in network namespaces with no route out."""

import json
import subprocess
import sys
import textwrap

import pytest
import support
from processes import Training, wait_until, with_environment
from two_nodes import HOSTS, two_nodes

import callgrove as cg

SCRIPT = """
    import json, sys
    import callgrove as cg
    from helpers.scaling import scaled

    def main(settings):
        factor = 2.0

        async def rollout(task, ctx):
            import late_sibling

            await ctx.chat(task.messages, role=late_sibling.where())

        cg.train(settings, rollout=rollout, loss=lambda inputs: scaled(inputs, factor))

    main(json.loads(sys.argv[1]))
"""
FILES = {
    "train.py": SCRIPT,
    "helpers/scaling.py": "def scaled(i, factor): return -factor * i.advantages * i.logprobs",
    "late_sibling.py": "import os\ndef where(): return str(os.path.exists(__file__))",
    "mine.py": "def score(task, episode): return sum(episode.turns[0].sampled_ids) % 5",
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder


@pytest.fixture(scope="module")
def cluster(project):
    try:
        subprocess.run(["unshare", "--net", "ip", "link", "add", "type", "veth"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("network namespaces need Linux, iproute2 and root")
    with two_nodes(hidden=project) as running:
        yield running


def test_a_scripts_functions_reach_a_node_that_lacks_its_files(cluster, project, settings):
    settings |= {"reward": "mine.py:score", "optimizer": "torch.optim:SGD", "eval": {"every": 0}}
    scale = {"mesh": {"shard": 2}, "cluster": {"nodes": 2, "rollout_workers": 2}}
    outs = [settings["out"], settings["out"].with_name("one")]
    for out, more in zip(outs, (scale, {}), strict=True):
        given = json.dumps(settings | more | {"out": str(out)})
        subprocess.run(cluster.on(0, [sys.executable, "train.py", given]), cwd=project, check=True)
    for ours, theirs in zip(*map(support.training_lines, outs), strict=True):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
    episodes = support.read_lines(outs[0] / "episodes" / "step-000001.jsonl")
    assert {episode["turns"][0]["role"] for episode in episodes} == {"True", "False"}


def test_more_than_the_cluster_has_is_refused(cluster):
    command = [sys.executable, "-m", "callgrove", "train", "cluster.nodes=2", "mesh.shard=16"]
    result = subprocess.run(cluster.on(0, command), capture_output=True, text=True)
    assert result.returncode == 2
    assert "needs 2 nodes with 8 GPUs each, but the Ray cluster has 0 such" in result.stderr


@pytest.mark.slow
def test_a_sampler_is_replaced_and_workers_end_with_the_controller(cluster, settings):
    settings |= {"steps": 100_000, "eval": {"every": 0}, "staleness": 1, "cluster": {"nodes": 2}}
    with Training(settings, wrap=lambda command: cluster.on(0, command)) as run:
        run.wait_for_step(2)
        workers = with_environment(CALLGROVE_WORKER="Sampler 0", **cluster.env)
        assert {process.pid for process in workers} <= set(cluster.pids(1))
        workers[0].kill()
        run.wait_for_step(run.steps() + 4)
        assert f"Sampler 0 on {HOSTS[1]} died" in run.output
    names = ("Sampler 0", "Learner rank 0")
    wait_until(
        lambda: not any(with_environment(CALLGROVE_WORKER=n, **cluster.env) for n in names), 60
    )


def test_without_ray_the_extra_is_named(settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(cg.InputError, match=r"`ray` extra"):
        cg.train(**settings, cluster={"nodes": 2})
