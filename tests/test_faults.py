"""The list in checks/faults.toml stays true, and the tests that only it called for."""

import ast
import json
import math
import re
import runpy
import subprocess
import sys
import threading
import time
import tomllib
from concurrent.futures import Future
from importlib.metadata import packages_distributions
from types import SimpleNamespace

import pyarrow as pa
import pytest
import support
import torch
from pyarrow import parquet

import callgrove as cg
from callgrove.chat.messages import as_call
from callgrove.chat.tools import as_tool
from callgrove.cluster.machines import gpus_per_node
from callgrove.cluster.replica import BuiltinReplica
from callgrove.cluster.role import Role
from callgrove.cluster.workers import Worker, results
from callgrove.data.splits import read_splits
from callgrove.engine.learning import passes
from callgrove.engine.learning.learner import TorchLearner, compute_outputs
from callgrove.models.loading import ModelSpec, completed
from callgrove.protocols import Needs

SOURCE = support.ROOT / "src" / "callgrove"
PLAIN = Needs(reference=False)


def test_each_planted_fault_still_has_its_place_and_its_test():
    kinds = tomllib.loads((support.ROOT / "checks/faults.toml").read_text())
    for fault in (fault for faults in kinds.values() for fault in faults):
        text = (SOURCE / fault["file"]).read_text()
        assert text.count(fault["old"]) == 1, f"Update checks/faults.toml: {fault['fault']}"
        assert fault["new"] != fault["old"]
        ast.parse(text.replace(fault["old"], fault["new"]))
        file, name = re.match(r"(.+)::(\w+)", fault["test"]).groups()
        assert f"def {name}(" in (support.ROOT / "tests" / file).read_text(), fault["test"]


def first_groups(settings, **more):
    with cg.Run(**settings | {"eval": {"every": 0}} | more) as run:
        return run.collect(None, run.tasks[:1])


def test_a_replica_samples_with_the_adapter_that_it_is_sent(tiny, tmp_path):
    config = cg.Config(model=tiny, device="cpu", lora={"rank": 4}, micro_batch_tokens=99)
    spec, turns = ModelSpec(completed(config, fast_bf16=False)), [support.turn([5], [6, 7])]
    learner = TorchLearner.load(spec, trainable=True)
    replica = BuiltinReplica(None, spec, Role(tmp_path, True, False, None), 0)
    before = learner.compute_logprobs(turns)[0]
    for weight in learner.model.trained.values():
        torch.nn.init.normal_(weight, std=0.3)
    learner.save_weights(tmp_path / "adapter")
    replica.load(tmp_path / "adapter", 1)
    assert compute_outputs(replica._model, turns, 99)[0][:, 0] == pytest.approx(
        learner.compute_logprobs(turns)[0]
    )
    assert learner.compute_logprobs(turns)[0] != pytest.approx(before)


@pytest.mark.parametrize("budget", [1, 1000])
def test_the_loss_falls_on_every_sampled_id_and_on_no_other(budget):
    """0 is both the stop id and the padding. The mean is over all four ids, however packed."""
    turns = [support.turn([1, 2], [5, 6, 0]), support.turn([3, 0, 4], [0])]
    examples = [cg.Example((turn,), (1.0,) * len(turn.sampled_ids)) for turn in turns]
    learner = support.learner(support.model(), budget)
    expected = -sum(map(sum, learner.compute_logprobs(turns))) / 4
    metrics = learner.accumulate(examples, lambda inputs: -inputs.logprobs, PLAIN)
    assert metrics["loss"] == pytest.approx(expected, rel=1e-5)


def test_nan_on_padding_does_not_reach_the_loss():
    examples = [cg.Example((support.turn([1], ids),), (1.0,) * len(ids)) for ids in ([4], [5, 6])]
    learner = support.learner(support.model())
    metrics = learner.accumulate(examples, lambda inputs: inputs.logprobs / inputs.mask, PLAIN)
    assert math.isfinite(metrics["loss"])


@pytest.mark.parametrize(
    "failure", [lambda: 1 / 0, lambda: None, lambda: math.nan], ids=["raises", "none", "nan"]
)
def test_a_reward_with_no_value_leaves_its_episode_out(settings, failure):
    def reward(task, episode):
        return failure() if episode.id.endswith("/0") else 1.0

    (group,) = first_groups(settings, reward=reward)
    assert (group.rewards, len(group.unscored)) == ([1.0] * 3, 1)


def test_a_checker_is_not_waited_for_past_its_deadline():
    with pytest.raises(cg.InputError, match="killed after"):
        cg.rewards.killable(time.sleep, seconds=0.05)(3)


def test_an_answer_in_a_tools_output_earns_nothing():
    task = cg.Task("t", (), answer="42")
    shown = {"added_messages": ({"role": "tool", "content": "42"},)}
    assert cg.rewards.exact(task, support.episode("42", **shown))
    assert not cg.rewards.exact(task, support.episode("", **shown))


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "rloo", "opo"])
def test_a_group_of_one_teaches_nothing(name):
    (example,) = getattr(cg.advantages, name)([support.group(0.7)])
    assert example.advantages == (0.0,)


def test_a_mesh_larger_than_the_machine_is_refused():
    """The caller compares what this asks for with the GPUs that there are."""
    for shard, wanted in ((2, 0), (8, 8)):
        config = cg.Config(mesh={"shard": shard})
        assert gpus_per_node(config, present=0, cores=2, training=True) == wanted


def test_a_rank_with_less_work_makes_as_many_passes_as_the_others(monkeypatch):
    made = []
    ranks = SimpleNamespace(gather=lambda own: [own, 3], shape=SimpleNamespace(pipeline=1))
    scores = SimpleNamespace(outputs_E=torch.zeros(1))
    monkeypatch.setattr(passes, "forward", lambda *_, **__: made.append(1) or scores)
    own = [passes.Pass([], lambda scores: None)]
    passes.run_passes(SimpleNamespace(ranks=ranks), own, training=False)
    assert len(made) == 3


def test_a_wait_for_a_worker_ends_at_its_deadline():
    late = Future()
    (timer := threading.Timer(3, late.set_result, [None])).start()
    with pytest.raises(cg.WorkerFailed, match="Rank 1 did not finish `step`"):
        results({Worker("Rank 1", "here", None): late}, 0.05, "step")
    timer.cancel()


def test_a_resumed_run_goes_on_with_its_tasks_schedule_seeds_and_optimiser(settings, tmp_path):
    def stop(line):
        if line["step"] == 2:
            raise KeyboardInterrupt

    settings |= {"optim": {"lr": 0.01, "schedule": "linear"}, "eval": {"every": 0}}
    settings |= {"checkpoint": {"every": 1}}
    whole = cg.train(**settings | {"out": tmp_path / "whole"}).out
    with pytest.raises(KeyboardInterrupt):
        cg.train(**settings, on_step=stop)
    resumed = cg.train(**settings, resume=True).out
    assert support.training_lines(resumed) == support.training_lines(whole)
    assert support.weights(resumed) == support.weights(whole)


def test_the_final_model_is_the_last_steps(settings):
    out = cg.train(**settings, checkpoint={"every": 1}).out
    before, last = (support.weights(out / f"checkpoints/step-00000{n}") for n in (2, 3))
    assert support.weights(out) == last != before


def test_a_parquet_row_has_only_its_own_keys(tmp_path):
    rows = [{"prompt": key, "facts": {key: 1}} for key in "ab"]
    parquet.write_table(pa.Table.from_pylist(rows), file := tmp_path / "rows.parquet")
    assert [task.extra["facts"] for task in support.tasks_in(file)] == [{"a": 1}, {"b": 1}]


def test_a_tool_drops_the_parameters_that_a_table_padded_it_with():
    padded = support.tool("timer", minutes="integer")
    padded["function"]["parameters"]["properties"]["city"] = None
    assert list(as_tool(padded)["function"]["parameters"]["properties"]) == ["minutes"]


def test_arguments_that_were_encoded_twice_are_read():
    call = as_call({"name": "f", "arguments": json.dumps(json.dumps({"a": 1}))})
    assert call.arguments == {"a": 1}


def test_a_long_prompt_is_refused_and_never_cut(settings):
    with pytest.raises(cg.InputError, match=r"over sampling\.max_prompt_tokens=3"):
        first_groups(settings, sampling={"max_tokens": 2, "max_prompt_tokens": 3})


def test_a_run_counts_the_rows_that_it_skips(tmp_path):
    file = support.write_lines(tmp_path / "rows.jsonl", [{"prompt": "a"}, 7, {"prompt": "b"}])
    data = cg.Config(data={"train": file, "skip_broken": True, "held_out": 0}).data
    assert read_splits(data, evaluates=False).skipped_rows == 1


def distributions(modules):
    owners = packages_distributions()
    return {re.sub("[_.]", "-", name.lower()) for m in modules for name in owners.get(m, ())}


def declared():
    """The names of what callgrove needs, and of what only its extras bring."""
    project = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = [one for name in extras.keys() - {"dev", "bench"} for one in extras[name]]
    needed, optional = (
        {re.match(r"[\w-]+", one)[0] for one in listed}
        for listed in (project["dependencies"], optional)
    )
    return needed, optional - {"callgrove"}


@pytest.fixture(scope="module")
def at_the_start():
    """The modules that are loaded with the command, and those that ours import by name."""
    code = """
import builtins, json, sys
named, plain = set(), builtins.__import__
def noting(name, globals=None, *more, **options):
    if (globals or {}).get("__name__", "").startswith("callgrove"):
        named.add(name.partition(".")[0])
    return plain(name, globals, *more, **options)
builtins.__import__ = noting
import callgrove.tools.cli
print(json.dumps([list(sys.modules), list(named)]))
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def test_no_extra_is_imported_at_the_start(at_the_start):
    top = {name for name in at_the_start[0] if "." not in name}
    assert not distributions(top) & declared()[1]


def test_what_is_imported_at_the_start_is_declared(at_the_start):
    assert distributions(at_the_start[1]) - {"callgrove", "pydantic-core"} <= declared()[0]


def test_the_drills_watch_methods_that_exist():
    phases = runpy.run_path(str(support.ROOT / "checks/trials.py"))["PHASES"]
    assert [phase for phase, (owner, name) in phases.items() if not hasattr(owner, name)] == []


def test_the_install_checks_know_every_extra():
    checks = runpy.run_path(str(support.ROOT / "checks/install.py"))
    assert checks["IMPORTS"].keys() == checks["PROJECT"]["optional-dependencies"].keys()
