"""Each setting changes what a run is seen to do, or is refused by name."""

import asyncio
import json
import re
import shutil
import sqlite3
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import support
import torch
import transformers
from safetensors.torch import load_file
from web import chat, post

import callgrove as cg
from callgrove.client import Client, ServiceError
from callgrove.cluster import machines, ray_nodes
from callgrove.cluster.deployment import Deployment
from callgrove.config import keys
from callgrove.models import loading
from callgrove.models.memory import recompute
from callgrove.runs import loggers
from callgrove.serving.endpoint import listening
from callgrove.util.signals import StopRequest

HERE = f"{__name__}:"
TALKING = {"rollout": HERE + "talks_twice"}
ON_THE_WEB = {"rollout": HERE + "asks_twice_at_once"}
PPO, LORA, KL = {"algorithm": "ppo"}, {"lora.rank": 2}, {"shaping.kl": 0.5, "steps": 2}
WORKERS, SERVER = {"sampler.replicas": 1}, {"sampler.engine": "vllm"}
EVERY_STEP = {"steps": 3, "checkpoint.every": 1, "data.held_out": 0}

# For each key: a value, and what else it needs in order to have an effect.
CHANGES = {
    "model": "other",
    "algorithm": "rloo",
    "rollout": HERE + "talks_twice",
    "reward": "truncated",
    "advantage": "rloo",
    "loss": HERE + "doubled",
    "parser": HERE + "cannot_read",
    "load_model": HERE + "load_shrunk",
    "parallelize": HERE + "leaves_it_whole",
    "optimizer": "torch.optim:SGD",
    "steps": 2,
    "tasks_per_step": 3,
    "group_size": 3,
    "guidance": True,
    "warm_start": 2,
    "optim.weak_model_factor": 3,
    "teacher.model": "other",
    "teacher.hint": True,
    "filter.solved": 0.01,
    "data.built_in": (1, {"data.train": None}),
    "epochs": 2,
    "minibatches": 3,
    "staleness": 1,
    "partial_rollouts": True,
    "seed": 1,
    "date": "2001-02-03",
    "out": "elsewhere",
    "device": "cuda",
    "precision": "bf16",
    "tree": False,
    "replay_routing": False,
    "recompute": False,
    "kept_tokens": 0,
    "offload_activations": True,
    "micro_batch_tokens": 8,
    "data.train": "more.jsonl",
    "data.weights": [1, 9],
    "data.eval": "more.jsonl",
    "data.held_out": 3,
    "data.tools": "tools.json",
    "data.passes": 0.5,
    "data.columns": {"prompt": "topic"},
    "data.system": "Be brief.",
    "data.abstentions": True,
    "data.clarifications": True,
    "data.without_tool": 1,
    "data.renamed_tools": 1,
    "data.without_argument": 1,
    "data.borrowed_tools": 1,
    "data.unrelated": "more.jsonl",
    "data.grounded": True,
    "data.exclude": "first.jsonl",
    "data.encoding": "cp1252",
    "data.skip_broken": True,
    "data.max_tokens": 4,
    "data.truncate": True,
    "chat.template": "Listen. " + support.CHATML,
    "chat.options": {"polite": True},
    "chat.native_calls": False,
    "vision.tiles": False,
    "vision.max_pixels": 4096,
    "retriever.model": "keywords",
    "retriever.k": 2,
    "retriever.negatives": 1,
    "sampling.max_tokens": 2,
    "sampling.fit_context": True,
    "sampling.max_prompt_tokens": 2,
    "sampling.temperature": 0.5,
    "sampling.cache_tokens": 24,
    "sampling.baseline": True,
    "filter.no_signal": True,
    "filter.rounds": (1, {"filter.no_signal": True, "reward": "truncated"}),
    "filter.keep": 0.5,
    "filter.truncated": True,
    "shaping.normalise": (True, {"algorithm": "rloo"}),
    "shaping.overlong": 0.5,
    "shaping.overlong_penalty": (2, {"shaping.overlong": 0.5}),
    "shaping.kl": 0.5,
    "shaping.kl_estimator": ("k2", KL),
    "shaping.kl_target": (9, KL),
    "shaping.kl_horizon": (10, KL | {"shaping.kl_target": 9}),
    "critic.model": ("other", PPO),
    "critic.lr": (0.1, PPO),
    "critic.warmup": (1, PPO | {"steps": 2}),
    "critic.clip": (1e-6, PPO | {"critic.lr": 0.1}),
    "critic.gpus": (1, PPO),
    "policies": {"user": {"trainable": False, "model": "other"}},
    "optim.lr": 0.001,
    "optim.schedule": "linear",
    "optim.warmup": 0.5,
    "optim.floor": (0.5, {"optim.schedule": "linear", "steps": 2}),
    "optim.max_grad_norm": 1e-9,
    "optim.betas": [0.1, 0.1],
    "optim.weight_decay": 5,
    "optim.bits": 8,
    "lora.rank": 2,
    "lora.alpha": (8, LORA),
    "lora.targets": (["q_proj"], LORA),
    "lora.bits": (4, LORA),
    "checkpoint.every": 2,
    "checkpoint.keep": 1,
    "checkpoint.keep_episodes": True,
    "checkpoint.keep_weights": 1,
    "eval.every": 0,
    "eval.samples": 2,
    "eval.temperature": 2,
    "eval.patience": (1, {"eval.every": 1, "steps": 3, "optim.lr": 1e-30}),
    # Which step a real figure would choose depends on luck here. It has a test of its own.
    "eval.metric": ("no/such/figure", {"eval.every": 1}),
    "eval.goal": (
        "min",
        {"eval.every": 1, "steps": 3, "eval.patience": 1, "eval.metric": "reward"},
    ),
    "eval.sets": {"other": "more.jsonl"},
    "log.to": "wandb",
    "log.project": ("mine", {"log.to": "wandb"}),
    "limits.rollout_seconds": 1e-9,
    "limits.reward_seconds": 1e-3,
    "limits.turns": 1,
    "limits.concurrent_episodes": 1,
    "limits.unscored": 0,
    "limits.unwinnable": 1,
    "limits.logprob_gap": 1e-30,
    "limits.worker_seconds": (5, WORKERS),
    "limits.requests": 1,
    "limits.request_bytes": 5,
    **{f"mesh.{axis}": 2 for axis in "replicate shard tensor pipeline context expert".split()},
    "mesh.offload": True,
    "sampler.engine": "vllm",
    "sampler.replicas": 2,
    "sampler.tensor": (2, SERVER),
    "sampler.gpus": 2,
    "sampler.memory_fraction": (0.3, SERVER),
    "sampler.python": ("other-python", SERVER),
    "sampler.url": (["http://127.0.0.1:1", "http://127.0.0.1:2"], SERVER),
    "sampler.args": ("--enforce-eager", SERVER),
    "sampler.transfer": ("disk", WORKERS),
    "reference.gpus": (1, {"shaping.kl": 0.5}),
    "cluster.address": "auto",
    "cluster.nodes": 2,
    "cluster.gpus_per_node": 1,
    "cluster.rollout_workers": 1,
    "cluster.rollout_gpus": True,
    "cluster.restarts": 1,
    "cluster.wait_seconds": 5,
}
LISTS_NO_TOOLS = support.CHATML_WITH_TOOLS.replace("{% if tools %}", "{% if false %}")
WEATHER = {"data.train": "weather.jsonl", "limits.unwinnable": 1}
# Some effects show only in a certain situation, such as a file with a broken row.
SITUATIONS = {
    "guidance": {"data.train": "recordings.jsonl", "reward": "calls", "sampling.max_tokens": 8},
    "warm_start": {"data.train": "calls.jsonl", "reward": "calls", "sampling.max_tokens": 24},
    "filter.solved": {"reward": HERE + "passes_some", "steps": 3, "tasks_per_step": 10},
    "epochs": {"steps": None, "tasks_per_step": 10},
    "parser": {"data.train": "calls.jsonl", "limits.unwinnable": 1},
    "date": {"chat.template": "{{ strftime_now('%Y') }}" + support.CHATML},
    "recompute": {"kept_tokens": 0},
    "data.weights": {"data.train": ["rows.jsonl", "more.jsonl"]},
    "data.eval": {"data.held_out": None},
    "data.passes": {"steps": None},
    "data.abstentions": {"data.train": "recordings.jsonl"},
    "data.clarifications": WEATHER,
    "data.without_tool": WEATHER,
    "data.renamed_tools": WEATHER,
    "data.without_argument": WEATHER,
    "data.borrowed_tools": WEATHER,
    "data.unrelated": WEATHER,
    "data.grounded": WEATHER,
    "data.encoding": {"data.train": "accented.jsonl"},
    "data.skip_broken": {"data.train": "broken.jsonl"},
    "data.truncate": {"data.max_tokens": 17},
    "chat.options": {"chat.template": "{{ 'Please.' if polite }}" + support.CHATML},
    "chat.native_calls": WEATHER | {"chat.template": LISTS_NO_TOOLS},
    "sampling.fit_context": {"sampling.max_tokens": 2040},
    "sampling.temperature": {"eval.samples": 2},
    "filter.no_signal": {"reward": "truncated"},
    "optim.schedule": {"steps": 2},
    "optim.betas": {"steps": 2},
    "optim.bits": {"steps": 2},
    "checkpoint.every": EVERY_STEP | {"checkpoint.keep": 9},
    "checkpoint.keep": EVERY_STEP,
    "checkpoint.keep_episodes": EVERY_STEP,
    "checkpoint.keep_weights": EVERY_STEP,
    "limits.rollout_seconds": {"rollout": HERE + "dawdles"},
    "limits.reward_seconds": {"reward": HERE + "slow"},
    "limits.unwinnable": {"data.train": "videos.jsonl"},
    "policies": TALKING,
    "limits.turns": TALKING,
    "limits.requests": ON_THE_WEB,
    "limits.request_bytes": ON_THE_WEB,
    "limits.unscored": {"reward": HERE + "fails_for_a_few", "eval.samples": 8},
}


async def talks_twice(task, ctx):
    said = await ctx.chat(task.messages, policy=ctx.policies[-1])
    await ctx.chat([*task.messages, said, *support.ask("More.")])


async def asks_twice_at_once(task, ctx):
    for answer in await asyncio.gather(post(ctx, chat("One")), post(ctx, chat("Two"))):
        assert answer.is_success, answer.text


async def dawdles(task, ctx):
    await asyncio.sleep(0.02)
    await ctx.chat(task.messages)


async def slow(task, episode):
    await asyncio.sleep(0.02)
    return support.even_ids(task, episode)


def fails_for_a_few(task, episode):
    return None if episode.id.endswith("/1") else support.even_ids(task, episode)


def passes_some(task, episode):
    return cg.Reward(support.even_ids(task, episode).value, int(task.id) % 2 == 0)


def doubled(inputs):
    return -2 * (inputs.values if isinstance(inputs, cg.ValueInputs) else inputs.logprobs)


def cannot_read(text, tools):
    raise KeyError("This parser was used.")


def load_shrunk(name, **options):
    kind = "SequenceClassification" if "num_labels" in options else "CausalLM"
    load = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
    return load(name, rms_norm_eps=0.5, **options)


def leaves_it_whole(model, mesh):
    return model


def write_inputs(tiny):
    def pairs(word):
        sides = {"chosen": "the city weather", "rejected": "room days"}
        return [{"prompt": f"{word} {n}", "topic": f"room {n}", **sides} for n in range(12)]

    def recording(n):
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}
        reply = call if n % 2 else {"role": "assistant", "content": "No."}
        return {"messages": [*support.ask(f"hello {n}"), reply], "tools": [support.tool("f")]}

    def weather(n):
        tools = [support.tool("f", "Weather.", city="string"), support.tool("g", "Rooms.")]
        call = {"name": "f", "arguments": {"city": f"c{n}" if n else "Oslo"}}
        reply = {"content": "Which city?"} if n % 2 else {"tool_calls": [call]}
        messages = [*support.ask(f"hello in c{n}"), {"role": "assistant", **reply}]
        return {"messages": messages, "tools": tools}

    support.write_lines(Path("weather.jsonl"), map(weather, range(12)))
    support.write_lines(Path("rows.jsonl"), pairs("hello"))
    support.write_lines(Path("first.jsonl"), pairs("hello")[:4])
    support.write_lines(Path("more.jsonl"), pairs("there"))
    support.write_lines(Path("recordings.jsonl"), map(recording, range(12)))
    calling = {"chosen": recording(1)["messages"][1:], "tools": [support.tool("f")]}
    support.write_lines(Path("calls.jsonl"), [row | calling for row in pairs("hello")])
    support.write_lines(Path("videos.jsonl"), [row | {"video": "a.mp4"} for row in pairs("hello")])
    text = Path("rows.jsonl").read_text()
    Path("broken.jsonl").write_text(text + "{\n")
    Path("accented.jsonl").write_text(text.replace("hello", "héllo"), encoding="utf-8")
    Path("tools.json").write_text(json.dumps([support.tool("f")]))
    shutil.copytree(tiny, "tiny")
    support.network("qwen2", vocab_size=len(support.tokenizer())).save_pretrained("other")
    support.tokenizer().save_pretrained("other")


class Reached(Exception):
    """Other processes and machines are not started. What the run asks of them is its effect."""


@contextmanager
def watching(events):
    """What leaves no trace in the run's folder: its passes, W&B's calls, and its workers."""

    def on_pass(module, inputs):
        if type(module).__name__.endswith("MLP"):
            events.append(inputs[0].shape)

    def on_workers(deployment, workers):
        config = deployment.config
        asked = [deployment._describe(), deployment._seconds, deployment._slots]
        if config.sampler.engine != "builtin":
            asked.append(config.sampler)  # The servers' own tests show what they make of these.
        raise Reached(asked)

    def on_ray(address, stack):
        raise Reached(address)

    wandb = mock.Mock()
    wandb.init.side_effect = lambda project, **_: events.insert(0, project) or mock.Mock()
    offload = mock.Mock(wraps=recompute.save_on_cpu)
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(on_pass),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setitem(sys.modules, "wandb", wandb)
        patch.setattr(loggers, "find_spec", lambda name: name)
        patch.setattr(recompute, "save_on_cpu", offload)
        patch.setattr(loading, "put_routers_on_tree", lambda _: events.append("routers"))
        patch.setattr(machines, "Process", lambda env: mock.Mock())
        patch.setattr(Deployment, "_check_storage", on_workers)
        patch.setattr(ray_nodes, "_connect", on_ray)
        yield patch
    events.append(offload.call_count)


def be_the_client(patch, steps, events):
    """Once the server listens, submit rows, ask for the updates, and then stop it."""
    listener, played = listening.listen(), support.read_lines("rows.jsonl")[:2]
    client = Client(listening.address_of(listener), patience=0)

    def play(stop):
        try:
            for step in range(steps):
                client.submit({f"{step}/{n}": row for n, row in enumerate(played)})
                while client.status()["open"]:
                    time.sleep(0.01)
                client.update()
        except ServiceError as error:
            events.append(error.status)
        finally:
            stop.made = True

    patch.setattr(listening, "listen", lambda *_: listener)
    patch.setattr(StopRequest, "listen", lambda stop: threading.Timer(0, play, [stop]).start())
    return closing(listener)


def seen_in(out):
    """Rounded, so that only a real difference counts. The stored settings are no evidence."""
    lines = support.training_lines(out) + support.evaluation_lines(out)
    turns = [
        (turn["added_ids"], turn["sampled_ids"], turn["reply"]["content"])
        for file in sorted(out.glob("episodes/*"))
        for row in support.read_lines(file)
        for turn in row["turns"]
    ]
    weights = [
        float(tensor.float().abs().sum())
        for file in sorted(out.glob("model/*.safetensors"))
        for tensor in load_file(file).values()
    ]
    numbers = json.loads(json.dumps([lines, weights]), parse_float=lambda x: f"{float(x):.5g}")
    files = {str(f.relative_to(out)): f.stat().st_size for f in out.rglob("*.safetensors")}
    for file in out.glob("service.sqlite"):
        with closing(sqlite3.connect(file)) as store:
            asked = "SELECT sum(json_array_length(document, '$.turns')) FROM episodes"
            files[file.name] = store.execute(asked).fetchone()
    return numbers, turns, files


def observe(family, settings):
    """The error with which the command ends, or else all that it did."""
    usual = {"model": "tiny", "out": "run", "device": "cpu", "precision": "fp32", "optim.lr": 0.01}
    usual |= {"data.train": "rows.jsonl", "data.held_out": 2, "steps": 1, "tasks_per_step": 2}
    algorithm = settings.get("algorithm", family)
    if algorithm not in ("dpo", "reward_model"):
        usual |= {"reward": "support:even_ids", "sampling.max_tokens": 4}
    if algorithm not in cg.config.OFFLINE:
        usual |= {"group_size": 4}
    words, events = ["train", f"algorithm={family}"], []
    with watching(events) as patch, ExitStack() as stack:
        if family == "serve":
            words, settings = ["serve", "tiny", "--train"], dict(settings)
            usual = {k: v for k, v in usual.items() if not k.startswith(NOT_SERVED)}
            stack.enter_context(be_the_client(patch, settings.pop("updates", 1), events))
        given = {key: value for key, value in (usual | settings).items() if value is not None}
        words += [f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in given.items()]
        stack.callback(shutil.rmtree, given["out"], ignore_errors=True)
        try:
            result = support.callgrove(*words)
        except Reached as reached:
            return reached.args
        if result.exit_code:
            return result.stderr.rpartition("\nError: ")[2]
        seen = seen_in(Path(given["out"]))
    return given["out"], seen, events


NOT_SERVED = ("model", "data.", "eval.", "steps", "tasks_per_step")


def for_a_service(context):
    """Its client decides how many steps there are."""
    kept = {key: value for key, value in context.items() if not key.startswith(NOT_SERVED)}
    return kept | {"updates": context.get("steps") or 1}


@pytest.mark.parametrize(
    "family",
    [
        "grpo",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("sft", "dpo", "reward_model", "serve")
        ),
    ],
)
def test_every_setting_takes_effect_or_is_refused(family, tiny, tmp_path, monkeypatch):
    assert sorted(CHANGES) == sorted(keys()), (
        "Give each new setting a value here, and an effect or a refusal."
    )
    monkeypatch.chdir(tmp_path)
    write_inputs(tiny)
    without = cache(lambda context: observe(family, json.loads(context)))
    assert without("{}") == observe(family, {}), "Two runs differ by chance."

    def trial(key, value, context):
        context = for_a_service(context) if family == "serve" else context
        before = without(json.dumps(context))
        if isinstance(before, str) and re.search("means nothing to|must be constant", before):
            context, before = {}, without("{}")  # The situation cannot arise in this family.
        after = observe(family, context | {key: value})
        if not isinstance(after, str):
            return "an effect" if after != before else "nothing"
        named = re.search(rf"\b{key}\b|`{key.partition('.')[0]}`", after)
        return "a refusal" if named and after != before else after

    faults = {}
    for key, change in CHANGES.items():
        value, needs = change if isinstance(change, tuple) else (change, None)
        for context in [SITUATIONS.get(key, {}), *filter(None, [needs])]:
            if (outcome := trial(key, value, context)) not in ("an effect", "a refusal"):
                faults[f"{key} with {context}"] = outcome
    assert not faults, json.dumps(faults, indent=2)
