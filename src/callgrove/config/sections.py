"""The sections that say what a run learns from, and how."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    model_validator,
)

from callgrove.config.values import (
    Count,
    CountOrZero,
    Decay,
    GivenSource,
    NotNegative,
    Positive,
    Section,
    Text,
    listed,
)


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


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


_Role = Literal[
    "prompt",
    "answer",
    "tools",
    "images",
    "system",
    "id",
    "category",
    "split_key",
    "chosen",
    "rejected",
]


class Data(Section):
    train: GivenSource = None
    """Files, folders, patterns, `hf:` datasets, or rows. None is the built-in task."""
    weights: list[Positive] | None = None
    """How often each entry of `train` is drawn from. None is by size."""
    eval: GivenSource = None
    held_out: CountOrZero | None = None
    """Tasks kept out of `train` when there is no `eval`. None is a tenth, at most 300."""
    tools: Text | None = None
    """A catalogue of tools that rows refer to by name."""
    passes: Positive | None = None
    """With RL: how often to go through the training tasks, in place of `steps`."""
    columns: Annotated[dict[_Role, str], BeforeValidator(_without_nulls)] = Field(
        default_factory=dict
    )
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


class Chat(Section):
    template: Text | None = None
    """A Jinja file, or its text, to use in place of the model's own."""
    options: Annotated[dict[str, JsonValue], BeforeValidator(_without_nulls)] = Field(
        default_factory=dict
    )
    """The template's variables, such as `enable_thinking`."""


class Vision(Section):
    """None is as the model's own files have it."""

    tiles: bool | None = None
    """SmolVLM's: whether an image is cut into tiles, or shrunk to one."""
    max_pixels: Annotated[int, Field(ge=64 * 64)] | None = None
    """Qwen-VL's: larger images are shrunk to this area."""


class Sampling(Section):
    max_tokens: Count = 256
    max_prompt_tokens: Count | None = None
    """None is whatever leaves room for the reply in the model's context."""
    temperature: Positive = 1.0
    cache_tokens: Count | None = None
    """None is chosen from the memory that is free, and stored with the run."""
    baseline: bool = False
    """Add a greedy episode to each group."""


class Filter(Section):
    no_signal: bool = False
    """Drop the groups whose rewards are equal, and sample others in their place."""
    rounds: Count = 10
    """The most batches that one step samples."""
    keep: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of groups to train on: those whose rewards differ most."""
    truncated: bool = False
    """Leave out of the loss the episodes with a reply that was cut off."""


class Shaping(Section):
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


class Critic(Section):
    model: Text | None = None
    """A run has a critic when this is set."""
    lr: Positive | None = None
    warmup: CountOrZero = 0
    """Steps in which only the critic learns."""
    clip: Positive = 0.5
    gpus: CountOrZero = 0
    """0 shares the learner's."""


class Teammate(Section):
    """One of the `policies`. What it leaves out is as the run's own model has it."""

    model: Text | None = None
    trainable: bool = True
    lr: Positive | None = None
    chat: Chat | None = None
    """None is the run's `chat` for the run's model, and no change to any other."""
    vision: Vision | None = None
    """The same."""


class Optim(Section):
    lr: Positive | None = None
    """None is chosen from the model's size, and stored with the run."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup: CountOrZero | Annotated[float, Field(gt=0, lt=1)] = 0
    """Steps, or below 1 a share of them."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of `lr` that the schedule falls toward."""
    max_grad_norm: NotNegative = 1.0
    """0 turns clipping off."""
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    weight_decay: NotNegative = 0.0
    bits: Annotated[Literal[8, 32], BeforeValidator(_number)] = 32
    """Of AdamW's two moments."""


class Lora(Section):
    rank: CountOrZero = 0
    """0 trains all the weights."""
    alpha: Count = 32
    targets: list[str] | None = None
    """Module names. None is every linear layer but the head."""
    bits: Annotated[Literal[0, 4, 8], BeforeValidator(_number)] = 0
    """Of the frozen base's matrices. 0 leaves them as they are."""


class Checkpoint(Section):
    every: CountOrZero = 20
    """0 saves only at the end and when interrupted."""
    keep: Count = 2
    keep_weights: CountOrZero = 0
    """How many older checkpoints stay as weights alone."""


class Eval(Section):
    every: CountOrZero | None = None
    """None evaluates before and after training; 0 never does."""
    samples: Count = 1
    """Episodes of each task, for pass@k."""
    temperature: NotNegative | None = None
    """None is greedy for one sample, and `sampling.temperature` for more."""
    patience: Count | None = None
    """Stop after so many evaluations in a row without a new best."""

    @model_validator(mode="after")
    def _samples_differ(self) -> "Eval":
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("greedy samples are all the same, so raise eval.temperature")
        return self


class Log(Section):
    to: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(listed)] = Field(
        default_factory=list
    )
    project: str = "callgrove"
    """W&B's."""


class Limits(Section):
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
    requests: Count = 1024
    """That the endpoint of one process works on at a time."""
    request_bytes: Count = 8 * 2**20
