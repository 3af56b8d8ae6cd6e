"""The command line that starts a server: our flags, less those that the user gives."""

from collections.abc import Sequence

from callgrove.cluster.role import Role
from callgrove.cluster.servers.installed import python_of
from callgrove.config import Config
from callgrove.errors import InputError
from callgrove.models.loading import ModelSpec
from callgrove.models.revisions import split_revision

HOST = "127.0.0.1"
"""The weight routes have no authentication, so a server is reached only from its own machine."""
VLLM_LOGPROBS = "processed_logprobs"
"""This mode gives logprobs after temperature. vLLM's default gives them before it."""
VLLM_EXTENSION = "callgrove_shared_memory"
"""The name under which vLLM's Python finds a copy of `transfer/shared_memory.py`."""

Flags = dict[str, list[str]]
"""Each flag, and the words that follow it."""

_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_GRAMMAR_FLAGS = ("--structured-outputs-config", "--grammar-backend")
_AGAINST_ROUTING = (
    *("--enable-prefix-caching", "--speculative-config", "--pipeline-parallel-size", "-pp"),
    *("--decode-context-parallel-size", "-dcp", "--prefill-context-parallel-size", "-pcp"),
)
"""With some values of these, vLLM refuses to start if it is to return its routed experts."""
TEXT_ONLY = "--language-model-only"
_OWN_GPU_SHARE = 0.85
_DTYPES = {"auto": "auto", "fp32": "float32", "bf16": "bfloat16"}
_ALIASES = dict.fromkeys(("-tp", "--tp", "--tp-size"), "--tensor-parallel-size")
_FIXED = {
    "--port": "each replica needs a port of its own",
    "--tensor-parallel-size": "sampler.tensor sets that, and gives the server its GPUs",
    "--logprobs-mode": "the learner computes log-probabilities after temperature",
    "--weight-transfer-config": "sampler.transfer sets that",
}
"""The flags of ours to which the user cannot give another value, and why."""


def command_line(spec: ModelSpec, role: Role, port: int) -> list[str]:
    """The command that starts vLLM or SGLang. This looks at no file, process or GPU."""
    config = spec.config
    repository, revision = split_revision(spec.initial)
    flags: Flags = {"--revision": [revision]} if revision else {}
    flags |= {"--host": [HOST], "--port": [str(port)], "--dtype": [_DTYPES[config.precision]]}
    flags["--tensor-parallel-size"] = [str(config.sampler.tensor)]
    # Only a grammar, an image or a sound needs the server to have a tokenizer.
    if given_flags(config.sampler.args).keys().isdisjoint((*_GRAMMAR_FLAGS, TEXT_ONLY)):
        flags["--skip-tokenizer-init"] = []
    if config.sampler.engine == "vllm":
        program = ["vllm.entrypoints.cli.main", "serve", repository]
        flags |= _vllm_flags(config, role)
    else:
        program = ["sglang.launch_server", "--model-path", repository]
        flags |= _sglang_flags(config, role)
    return [python_of(config.sampler), "-P", "-m", *program, *_merged(flags, config.sampler.args)]


def given_flags(words: Sequence[str]) -> Flags:
    """Parse the user's flags, under their usual names: `--max_model_len` as `--max-model-len`."""
    flags: Flags = {}
    values: list[str] = []
    for word in words:
        if not word.lstrip("-")[:1].isalpha() or not word.startswith("-"):
            values.append(word)
            continue
        name, equals, value = word.partition("=")
        # vLLM takes `--flag.key value` for a part of a flag's JSON, and `--no-flag`.
        name = name.partition(".")[0].replace("_", "-").replace("--no-", "--", 1)
        flags[_ALIASES.get(name, name)] = values = [value] if equals else []
    return flags


def _merged(ours: Flags, words: Sequence[str]) -> list[str]:
    given = given_flags(words)
    for name in _FIXED.keys() & ours.keys() & given.keys():
        if _without_spaces(given[name]) != _without_spaces(ours[name]):
            raise InputError(
                f"sampler.args cannot change {name}, since {_FIXED[name]}. Remove it from there."
            )
    kept = ([name, *values] for name, values in ours.items() if name not in given)
    return [*(word for flag in kept for word in flag), *words]


def _without_spaces(words: Sequence[str]) -> str:
    return "".join(words).replace(" ", "")


def _vllm_flags(config: Config, role: Role) -> Flags:
    flags: Flags = {
        # Or a multimodal checkpoint builds its image processor, which needs the tokenizer.
        TEXT_ONLY: [],
        # The model's context, or as much of it as the cache holds. Without this, vLLM does not
        # start unless its cache holds the whole of it.
        "--max-model-len": ["auto"],
        "--generation-config": ["vllm"],
        "--logprobs-mode": [VLLM_LOGPROBS],
        "--disable-uvicorn-access-log": [],
    }
    if config.device == "cuda" or config.sampler.memory_fraction:
        flags["--gpu-memory-utilization"] = [str(memory_fraction(config, role))]
    can_route = config.device == "cuda" and given_flags(config.sampler.args).keys().isdisjoint(
        _AGAINST_ROUTING
    )
    if role.replayed and can_route:
        flags["--enable-return-routed-experts"] = []
    if role.colocated:
        flags["--enable-sleep-mode"] = []
    if role.link == "vllm":
        flags["--weight-transfer-config"] = ['{"backend": "nccl"}']
    if role.link == "memory":
        flags["--worker-extension-cls"] = [f"{VLLM_EXTENSION}.VllmWorker"]
    if role.training and (rank := config.lora.rank):
        rank = next((allowed for allowed in _VLLM_LORA_RANKS if allowed >= rank), rank)
        flags |= {"--enable-lora": [], "--max-lora-rank": [str(rank)]}
        flags["--max-loras"] = [str(config.staleness + 1)]
    return flags


def _sglang_flags(config: Config, role: Role) -> Flags:
    flags: Flags = {
        "--mem-fraction-static": [str(memory_fraction(config, role))],
        "--log-level-http": ["warning"],
    }
    if role.colocated:
        flags |= {"--enable-memory-saver": [], "--enable-weights-cpu-backup": []}
    if role.training and config.lora.rank:
        flags |= {"--enable-lora": [], "--max-lora-rank": [str(config.lora.rank)]}
        flags["--lora-target-modules"] = list(config.lora.targets or ["all"])
    return flags


def with_given_share(config: Config) -> Config:
    """Copy a share of the GPU that `sampler.args` gives into `sampler.memory_fraction`."""
    flags = given_flags(config.sampler.args)
    words = flags.get("--gpu-memory-utilization") or flags.get("--mem-fraction-static")
    if not words:
        return config
    try:
        each = float(words[0])
    except ValueError:
        raise InputError(f"sampler.args gives {words[0]!r} as a share. Give a number.") from None
    return config.updated({"sampler.memory_fraction": min(1, each * (1 + len(config.policies)))})


def memory_fraction(config: Config, role: Role) -> float:
    """One server's share of each of its GPUs. For a colocated one, `colocation` has set it."""
    return (config.sampler.memory_fraction or _OWN_GPU_SHARE) / role.policies
