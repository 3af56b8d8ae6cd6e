"""The settings of a run: their types, defaults and meaning."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)

from callgrove.errors import InputError, suggest

Text = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]
Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]

MODEL_FUNCTION_KEYS = ("load_model", "parallelize", "optimizer")
FUNCTION_KEYS = ("rollout", "reward", "advantage", "loss", "parser", *MODEL_FUNCTION_KEYS)
SCALE_KEYS = ("mesh", "sampler", "reference", "cluster", "staleness", "critic.gpus")
"""They say where a run's work is done, and not what it is."""
OFFLINE = ("sft", "dpo", "reward_model")
"""The algorithms that learn from what the data gives, and not from rollouts."""
Algorithm = Literal[
    "grpo",
    "dr_grpo",
    "rloo",
    "remax",
    "opo",
    "reinforce++",
    "reinforce++_baseline",
    "dapo",
    "gspo",
    "cispo",
    "ppo",
    "sft",
    "dpo",
    "reward_model",
]
PYTHON_ROWS = "<python>"
"""What a stored config says of tasks that were passed as objects."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows from Python, wrapped so that nothing consumes or copies them before they are read."""

    rows: Iterable[Any]


Source = str | list[str] | Rows


def _as_source(value: Any) -> Source | None:
    if value is None or isinstance(value, str | Path | Rows):
        return str(value) if isinstance(value, Path) else value
    if isinstance(value, list | tuple) and value and all(isinstance(v, str | Path) for v in value):
        return list(map(str, value))
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise ValueError("give a path, a list of paths, or rows. Of a DatasetDict, give one split")
    frame: Any = value  # Iterating over one of pandas gives its columns' names.
    return Rows(frame.to_dict("records") if hasattr(frame, "iterrows") else value)


def _known_encoding(name: str) -> str:
    try:
        b" ".decode(name, "ignore")
    except LookupError as error:
        raise ValueError(error) from None
    return name


def _without_nulls(table: Any) -> Any:
    return (
        {k: v for k, v in table.items() if v is not None} if isinstance(table, Mapping) else table
    )


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _words(value: Any) -> Any:
    """A command line's, from one text or from a list in which numbers may stand bare."""
    if isinstance(value, str):
        return shlex.split(value)
    return [str(word) for word in value] if isinstance(value, list | tuple) else value


def _web_address(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("write it as http://HOST:PORT")
    return url.rstrip("/").removesuffix("/v1")


_Url = Annotated[str, AfterValidator(_web_address)]
_Source = Annotated[
    Source | None,
    PlainValidator(_as_source),
    PlainSerializer(lambda source: PYTHON_ROWS if isinstance(source, Rows) else source),
]
_Role = Literal[
    "prompt", "answer", "tools", "system", "id", "category", "split_key", "chosen", "rejected"
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Function(BaseModel):
    """A function, or its name, with its parameters as the other keys."""

    model_config = ConfigDict(extra="allow", frozen=True)

    use: Text | Callable[..., Any] | None = None
    """A built-in name, `file.py:name` or `module:name`. None is the default for its role."""

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        is_short = value is None or isinstance(value, str | Path) or callable(value)
        return {"use": value} if is_short else value


class Data(_Section):
    train: _Source = None
    """Files, folders, patterns, `hf:` datasets, or rows. None is the built-in task."""
    weights: list[Positive] | None = None
    """How often each entry of `train` is drawn from. None is by size."""
    eval: _Source = None
    held_out: CountOrZero | None = None
    """Tasks kept out of `train` when there is no `eval`. None is a tenth, at most 300."""
    tools: Text | None = None
    """A catalogue of tools that rows refer to by name."""
    columns: Annotated[dict[_Role, str], BeforeValidator(_without_nulls)] = {}
    """For a layout that is not recognised: the column, or dotted path, that holds each part."""
    system: str | None = None
    """A system message for the tasks that have none."""
    abstentions: bool = False
    """Whether a recorded reply that uses none of its tools is a task too."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    skip_broken: bool = False
    max_tokens: Count | None = None
    """Without RL: the longest conversation. None is the model's context."""
    truncate: bool = False
    """Cut a longer one's last replies short, in place of counting it as broken."""


class Chat(_Section):
    template: Text | None = None
    """A Jinja file, or its text, to use in place of the model's own."""
    options: Annotated[dict[str, JsonValue], BeforeValidator(_without_nulls)] = {}
    """The template's variables, such as `enable_thinking`."""


class Sampling(_Section):
    max_tokens: Count = 256
    max_prompt_tokens: Count | None = None
    """None is whatever leaves room for the reply in the model's context."""
    temperature: Positive = 1.0
    cache_tokens: Count = 16384
    baseline: bool = False
    """Add a greedy episode to each group."""


class Filter(_Section):
    no_signal: bool = False
    """Drop the groups whose rewards are equal, and sample others in their place."""
    rounds: Count = 10
    """The most batches that one step samples."""
    keep: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of groups to train on: those whose rewards differ most."""
    truncated: bool = False
    """Leave out of the loss the episodes with a reply that was cut off."""


class Shaping(_Section):
    """Changes to the rewards, before advantages are taken."""

    normalise: bool = False
    overlong: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The last share of `sampling.max_tokens`, over which a penalty grows to its full size."""
    overlong_penalty: Positive = 1.0
    kl: NotNegative = 0.0
    kl_estimator: Literal["k1", "k2", "k3"] = "k1"
    kl_target: Positive | None = None
    """With one, `kl` is only where the coefficient starts."""
    kl_horizon: Count = 10000


class Critic(_Section):
    model: Text | None = None
    """A run has a critic when this is set."""
    lr: Positive | None = None
    warmup: CountOrZero = 0
    """Steps in which only the critic learns."""
    clip: Positive = 0.5
    gpus: CountOrZero = 0
    """0 shares the learner's."""


class Optim(_Section):
    lr: Positive | None = None
    """None is chosen from the model's size, and stored with the run."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: CountOrZero = 0
    max_grad_norm: NotNegative = 1.0
    """0 turns clipping off."""
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    weight_decay: NotNegative = 0.0


class Lora(_Section):
    rank: CountOrZero = 0
    """0 trains all the weights."""
    alpha: Count = 32
    targets: list[str] | None = None
    """Module names. None is every linear layer but the head."""


class Checkpoint(_Section):
    every: CountOrZero = 20
    """0 saves only at the end and when interrupted."""
    keep: Count = 2
    keep_weights: CountOrZero = 0
    """How many older checkpoints stay as weights alone."""


class Eval(_Section):
    every: CountOrZero | None = None
    """None evaluates before and after training; 0 never does."""
    samples: Count = 1
    """Episodes of each task, for pass@k."""
    temperature: NotNegative | None = None
    """None is greedy for one sample, and `sampling.temperature` for more."""

    @model_validator(mode="after")
    def _samples_differ(self) -> "Eval":
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("greedy samples are all the same, so raise eval.temperature")
        return self


class Limits(_Section):
    rollout_seconds: Positive = 600.0
    """For an episode's own code. Time spent waiting for the model does not count."""
    reward_seconds: Positive = 60.0
    turns: Count = 100
    unscored: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of recent episodes that may be unscored before the run stops."""
    logprob_gap: Positive | None = None
    """The largest mean gap between sampler and learner. None is 0.01 in fp32, 0.1 in bf16."""
    worker_seconds: Positive = 1800.0
    """For one call to a worker, loading the model included."""


class Mesh(_Section):
    """The learner's ranks. Their number is the product of the axes."""

    replicate: Count = 1
    shard: Count = 1
    tensor: Count = 1
    pipeline: Count = 1
    context: Count = 1
    expert: Count = 1
    offload: bool = False
    """Keep parameters, gradients and the optimiser in host memory."""

    @property
    def data_size(self) -> int:
        """How many shares a batch is cut into."""
        return self.replicate * self.shard * self.expert

    @property
    def size(self) -> int:
        return self.data_size * self.tensor * self.pipeline * self.context

    @property
    def in_use(self) -> bool:
        return self.size > 1 or self.offload


class Sampler(_Section):
    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    replicas: Count | None = None
    """None is as many as its GPUs hold, or one on CPUs."""
    tensor: Count = 1
    gpus: CountOrZero = 0
    """0 shares the learner's."""
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    python: Text | None = None
    url: Annotated[list[_Url], BeforeValidator(_listed), Field(min_length=1)] | None = None
    args: Annotated[list[str], BeforeValidator(_words)] = []
    transfer: Literal["auto", "direct", "disk"] = "auto"


class Reference(_Section):
    gpus: CountOrZero = 0
    """0 shares the learner's."""


class Cluster(_Section):
    address: str | None = None
    """Of a Ray cluster's head, or `auto`."""
    nodes: Count = 1
    gpus_per_node: Count | None = None
    rollout_workers: CountOrZero = 0
    """0 runs rollouts and rewards in the controller."""
    rollout_gpus: bool = False
    """Give each of those workers a GPU, for a reward model."""
    restarts: CountOrZero = 0
    wait_seconds: NotNegative = 0.0
    """For nodes that are busy or still starting."""

    @property
    def on_ray(self) -> bool:
        return self.address is not None or self.nodes > 1


class Config(_Section):
    """All the settings of a run. Sections can be given as dicts, and `data` as a path."""

    model: Text = "HuggingFaceTB/SmolLM2-135M-Instruct"
    algorithm: Algorithm = "grpo"
    rollout: Function = Function()
    reward: Function = Function()
    advantage: Function = Function()
    loss: Function = Function()
    parser: Function = Function()
    load_model: Function = Function()
    parallelize: Function = Function()
    optimizer: Function = Function()
    steps: Count = 100
    tasks_per_step: Count = 8
    group_size: Count = 8
    epochs: Count = 1
    """Passes over each step's batch; without RL, over the data."""
    minibatches: Count = 1
    staleness: CountOrZero = 0
    """How many steps ahead of the learner sampling may run."""
    seed: CountOrZero = 0
    out: Text | None = None
    """The run folder. None is a new one under `runs/`."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    tree: bool = True
    recompute: bool = True
    """Activation checkpointing."""
    micro_batch_tokens: Count | None = None
    """None is 4,096, or 1,024 without `recompute`, and is stored with the run."""
    data: Data = Data()
    chat: Chat = Chat()
    sampling: Sampling = Sampling()
    filter: Filter = Filter()
    shaping: Shaping = Shaping()
    critic: Critic = Critic()
    optim: Optim = Optim()
    lora: Lora = Lora()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    limits: Limits = Limits()
    mesh: Mesh = Mesh()
    sampler: Sampler = Sampler()
    reference: Reference = Reference()
    cluster: Cluster = Cluster()

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**long_form(settings))
        except ValidationError as error:
            problems = dict.fromkeys(_explain(problem) for problem in error.errors())
            raise InputError("\n".join(problems)) from None

    @property
    def offline(self) -> bool:
        return self.algorithm in OFFLINE

    @property
    def on_pairs(self) -> bool:
        return self.offline and self.algorithm != "sft"

    @property
    def samples(self) -> bool:
        """Whether the run needs a sampler. SFT does, to evaluate."""
        return not self.offline or (self.algorithm == "sft" and self.eval.every != 0)

    def given(self) -> dict[str, Any]:
        """The settings that were given, as opposed to left at their defaults."""
        return _as_dict(self)

    def updated(self, settings: Mapping[str, Any]) -> "Config":
        return Config(**merge(self.given(), settings))


def long_form(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Spell out `data="file"`, `reward=function` and dotted keys as the tables they stand for."""
    result = {key: value for key, value in settings.items() if "." not in str(key)}
    if isinstance(result.get("data"), Path | Iterable) and not isinstance(
        result["data"], Mapping | Data
    ):
        result["data"] = {"train": result["data"]}
    if isinstance(result.get("reward"), list | tuple):
        result["reward"] = {"use": "sum", "of": list(result["reward"])}
    for key in FUNCTION_KEYS:
        if isinstance(value := result.get(key), str | Path) or callable(value):
            result[key] = {"use": str(value) if isinstance(value, Path) else value}
    for key in [key for key in settings if "." in str(key)]:
        section, *rest = str(key).split(".")
        value = settings[key]
        for name in reversed(rest):
            value = {name: value}
        result = merge(result, {section: value})
    return result


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = long_form(base)
    for key, value in long_form(changes).items():
        old = merged.get(key)
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            # One function's parameters mean nothing to another.
            replaced = "use" in old and value.get("use", old["use"]) != old["use"]
            tables = {
                k: {**old[k], **value[k]}
                for k in ("options", "columns")
                if all(isinstance(side.get(k), Mapping) for side in (old, value))
            }
            value = dict(value) if replaced else {**old, **value, **tables}
        merged[key] = value
    return merged


def keys() -> list[str]:
    """Every setting's dotted name."""
    names = []
    for name, field in Config.model_fields.items():
        section = isinstance(field.default, _Section)
        inner = type(field.default).model_fields if section else ()
        names += [f"{name}.{key}" for key in inner] or [name]
    return names


def _as_dict(section: BaseModel) -> dict[str, Any]:
    given = {key: value for key, value in section if key in section.model_fields_set}
    return {k: _as_dict(v) if isinstance(v, BaseModel) else v for k, v in given.items()}


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"][:2])
    value = problem["input"]
    if problem["type"] == "extra_forbidden":
        if isinstance(value, Mapping) and value:
            key = f"{key}.{next(iter(value))}"
        elsewhere = [known for known in keys() if known.split(".")[-1] == key.split(".")[-1]]
        hint = f"Did you mean {elsewhere[0]!r}?" if len(elsewhere) == 1 else suggest(key, keys())
        return f"Unknown setting {key!r}. {hint}"
    if problem["type"] == "model_type" and key not in FUNCTION_KEYS:
        inner = [known for known in keys() if known.startswith(f"{key}.")]
        return f"{key} is a section, not a value. Set one of: {', '.join(inner)}."
    if key == "algorithm":
        return (
            f"There is no algorithm {value!r}. {suggest(str(value).lower(), get_args(Algorithm))}"
        )
    return f"{key}={value!r} is not valid. {problem['msg'].removeprefix('Value error, ')}."
