"""Tiny models of real architectures, and records made by hand."""

import asyncio
import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from typer.testing import CliRunner

import callgrove as cg
from callgrove.chat.parsing import auto
from callgrove.config import Optim
from callgrove.data.splits import read_tasks
from callgrove.engine.learning.learner import TorchLearner
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.models.model import Model
from callgrove.models.probe import switch_to_tree
from callgrove.tools.cli import app

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("CALLGROVE_DATA", ROOT.parent / "shared" / "data"))
needs_data = pytest.mark.skipif(
    not (DATA / "bfcl").is_dir(), reason="set CALLGROVE_DATA to a folder of the public data sets"
)

STAND_INS = str(ROOT / "tests" / "stand_ins")

VOCABULARY = 32
GPUS = torch.cuda.device_count()
DEVICE = os.environ.get("CALLGROVE_TEST_DEVICE", "cpu")
"""Where the tests of the engine and of training put their models."""
on_cpu = pytest.mark.skipif(
    DEVICE != "cpu", reason="it counts, rounds or places workers as on a CPU"
)
ARCHITECTURES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-window": ("mistral", {"sliding_window": 5}),
    "qwen3-mixed": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATML_WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
) + CHATML.replace(
    "<|im_end|>",
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>",
)


def network(kind, **options):
    kind, preset = ARCHITECTURES.get(kind, (kind, {}))
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 2048,
        "initializer_range": 0.2,  # Large enough that attending to a wrong token shows.
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(kind, **settings | preset | options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def model(kind="llama", *, tree=True, **options):
    result = Model(network(kind, **options).to(DEVICE))
    if tree:
        switch_to_tree(result)
        assert result.flat_reason is None
    return result


def learner(model, budget=10_000, **optim):
    return TorchLearner(model, Optim(**optim), budget, lambda: model)


def gradients(model):
    return {name: p.grad.clone() for name, p in model.network.named_parameters()}


def assert_same(actual, expected):
    """Each tensor is within 1e-4 of its twin, in relative L2 error."""
    assert actual.keys() == expected.keys()
    actual, expected = ({k: v.cpu() for k, v in one.items()} for one in (actual, expected))
    rounding = 1e-5 * max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        if tensor.norm() <= rounding:  # Zero in exact arithmetic, as with one key to attend to.
            assert actual[name].norm() <= 2 * rounding, name
        else:
            assert (actual[name] - tensor).norm() < 1e-4 * tensor.norm(), name


def generate(model, requests, cache_tokens=4096):
    async def everything():
        sampler = BuiltinSampler(model, cache_tokens)
        return await asyncio.gather(*map(sampler.generate, requests))

    return asyncio.run(everything())


def python_with(package):
    """Of another environment. Such servers are run only where they can reach no other host."""
    variable = f"CALLGROVE_{package.upper()}_PYTHON"
    if variable not in os.environ:
        pytest.skip(f"set {variable} to a Python that has {package}")
    need_no_route_out()
    return os.environ[variable]


def sandboxes():
    """Containers are tried if CALLGROVE_SANDBOXES lists images, as in `podman:python:3.12`."""
    missing = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
    return [
        pytest.param("bubblewrap", marks=missing),
        *os.environ.get("CALLGROVE_SANDBOXES", "").split(),
    ]


def need_no_route_out():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if any(route.split()[1] == "00000000" for route in routes):
        pytest.skip("run this in a network namespace with no route out")


def real_server(engine):
    """Settings for a real vLLM or SGLang."""
    sampler = {"python": python_with(engine), "args": os.environ.get("CALLGROVE_SERVER_ARGS", "")}
    return {"sampler": sampler, **({"device": "cuda", "precision": "bf16"} if GPUS else {})}


def tokenizer(template=CHATML):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|im_end|>", "<|im_start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "system user assistant hello there weather function call str int the city days room"
    core.train_from_iterator([text], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )


def turn(prompt, sampled, **fields):
    recorded = {"logprobs": (-1.0,) * len(sampled), "versions": (0,) * len(sampled)}
    return cg.Turn(added_ids=tuple(prompt), sampled_ids=tuple(sampled), **recorded | fields)


def group(*rewards):
    episodes = (cg.Episode(str(n), (turn([1], [2]),), cg.Reward(r)) for n, r in enumerate(rewards))
    return cg.Group(cg.Task("task", ()), tuple(episodes))


def tool(name, description="", **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def ask(text):
    return [{"role": "user", "content": text}]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def training_lines(out):
    """A run's metrics, without those of the machine."""
    lines = [line for line in read_lines(Path(out) / "metrics.jsonl") if "loss" in line]
    machine = ("time/", "memory/")
    return [{k: v for k, v in line.items() if not k.startswith(machine)} for line in lines]


def last_step(out):
    """The step that a run has last logged, and so the one that it may be evaluating."""
    return max((line["step"] for line in read_lines(Path(out) / "metrics.jsonl")), default=0)


def evaluation_lines(out):
    return [line for line in read_lines(Path(out) / "metrics.jsonl") if "eval/tasks" in line]


def tasks_in(source, **data):
    config = cg.Config(data={"train": source, **data})
    return list(read_tasks(config.data.train, config.data)[0])


def episode(text, tools=(), **fields):
    """Of one turn, in which a model said this."""
    return cg.Episode("e", (turn([], [1], reply=auto(text, tools), tools=tuple(tools), **fields),))


def callgrove(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def document(*arguments):
    result = callgrove(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def weights(out):
    (file,) = Path(out).glob("model/*.safetensors")
    # A digest, since pytest takes minutes to explain how two such files differ.
    return hashlib.sha256(file.read_bytes()).hexdigest()


def even_ids(task, episode):
    """A reward that a random model can earn."""
    ids = episode.turns[-1].sampled_ids
    share = sum(token % 2 == 0 for token in ids) / len(ids)
    return cg.Reward(share, share > 0.7)


def check_ppo_in_bf16(settings, given, **more):
    more |= {"precision": "bf16", "optim": {"lr": 1e-3}}
    out = settings["out"]
    judge = cg.train(given, algorithm="reward_model", out=out / "judge", **more).out
    stage = {"algorithm": "ppo", "reward": judge, "critic": {"model": judge}, "out": out / "ppo"}
    for line in training_lines(cg.train(settings, **stage, **more).out):
        assert min(line["grad_norm"], line["critic/grad_norm"]) > 0


def need_sandbox(needed=True):
    try:
        if needed:
            cg.envs.Sandbox()
    except cg.InputError:
        pytest.skip("It needs bubblewrap, or a container engine.")
