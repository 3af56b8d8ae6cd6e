"""The sections that say what a run learns from, and how."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from callgrove.config.values import (
    Count,
    CountOrZero,
    Decay,
    Fraction,
    NotNegative,
    Positive,
    Section,
    SourceSetting,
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
    if not isinstance(table, Mapping):
        return table
    return {key: value for key, value in table.items() if value is not None}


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
    "choices",
]
_Columns = Annotated[dict[_Role, str], BeforeValidator(_without_nulls)]
_Options = Annotated[dict[str, JsonValue], BeforeValidator(_without_nulls)]
_Loggers = Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(listed)]


class Data(Section):
    """These settings say where tasks come from and how they are read. See docs/data.md."""

    train: SourceSetting = None
    """The training data: files, folders, glob patterns, `hf:` datasets or Python rows. The default
    is the rollout's own tasks if it has any, and otherwise the built-in task."""
    weights: list[Positive] | None = None
    """The sampling weight of each entry of `data.train`. The default is the entry's size."""
    eval: SourceSetting = None
    """The held-out tasks for evaluation, given in the same ways as `data.train`."""
    built_in: Annotated[Literal[1, 2], BeforeValidator(_number)] = 2
    """The version of the built-in task. Version 1 is easier: every request needs one call, and each
    tool's description shows an example of it."""
    held_out: CountOrZero | None = None
    """How many training tasks to hold out when `data.eval` is not set. The default is a tenth of
    them, and at most 300."""
    tools: Text | None = None
    """A file with a catalogue of tools, which rows can then refer to by name."""
    passes: Positive | None = None
    """In RL, the number of epochs over the training tasks, from which `steps` is derived."""
    columns: _Columns = Field(default_factory=dict)
    """For a data layout that is not recognised, names the column or dotted path that holds each
    part of a task, as in `data.columns.prompt=text`."""
    system: str | None = None
    """A system message for every task. It is put before the task's own."""
    abstentions: bool = False
    """Also make a task of each recorded reply that calls none of its tools."""
    clarifications: bool = False
    """Where a recorded reply asks the user for a tool's arguments, make a task that expects a
    question about those."""
    grounded: bool = False
    """Leave out a row of `data.train` if an expected call has a value that its prompt does not
    give."""
    exclude: SourceSetting = None
    """Leave out a row of `data.train` if its request is among these tasks, or shares 13 words in a
    row with one. `bfcl` stands for all of the installed BFCL."""
    without_tool: Fraction = 0.0
    """The share of tasks that also give one with the needed tools removed, which expects no
    call."""
    renamed_tools: Fraction = 0.0
    """The share of tasks that also give one whose tools have meaningless names."""
    without_argument: Fraction = 0.0
    """The share of tasks that also give one with a required value cut from the request, which
    expects a question about it."""
    borrowed_tools: Fraction = 0.0
    """The share of tasks that also give one with other tasks' tools, which only sound as if they
    would serve. It expects no call."""
    unrelated: SourceSetting = None
    """Requests that need no tool, such as a chat dataset. Each is added to `data.train` with the
    tools that share most of its words, and expects no call."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The files' text encoding, such as `cp1252`. By default, UTF-8 and UTF-16 are read."""
    skip_broken: bool = False
    """Skip and count broken rows, instead of stopping with an error."""
    max_tokens: Count | None = None
    """In offline training, the most tokens in a conversation. A longer one counts as a broken row.
    The default is the model's context length."""
    truncate: bool = False
    """Truncate a longer conversation's last replies, instead of counting it as broken."""


class Chat(Section):
    """These settings say how messages are rendered into a prompt. See docs/models.md."""

    template: Text | None = None
    """A Jinja file, or its text, to replace the model's chat template. The run stores the text."""
    options: _Options = Field(default_factory=dict)
    """Variables for the chat template, as in `chat.options.enable_thinking=false`. A value of
    `null` removes one."""
    native_calls: bool = True
    """Use the model's own call syntax even if its template does not take `tools` as usual, as with
    DeepSeek V3. False asks such a model for Python calls."""


class Vision(Section):
    """These override how the model's own files process images. See docs/models.md#images."""

    tiles: bool | None = None
    """For SmolVLM, whether an image is cut into tiles, or shrunk to a single tile."""
    max_pixels: Annotated[int, Field(ge=64 * 64)] | None = None
    """For Qwen-VL, the largest image area in pixels. Larger images are shrunk to it."""


class Sampling(Section):
    """These settings say how replies are generated."""

    max_tokens: Count = 256
    """The most tokens in one reply, like TRL's `max_completion_length`."""
    fit_context: bool = False
    """Where the context has no room for `max_tokens`, allow a shorter reply, and do not refuse."""
    max_prompt_tokens: Count | None = None
    """The most tokens in a prompt. A longer prompt ends its episode, and is never truncated. The
    default is what leaves room for the reply in the model's context."""
    temperature: Positive = 1.0
    """The sampling temperature during training."""
    cache_tokens: Count | None = None
    """The size of the KV cache in tokens. Requests wait while it is full. The default depends on
    free memory."""
    baseline: bool = False
    """Add a greedy episode to each group, as `group.baseline`. ReMax uses it."""


class Filter(Section):
    """These settings leave samples out of a batch. See docs/algorithms.md#filters-and-shaping."""

    no_signal: bool = False
    """Drop groups whose rewards are all equal and sample others (DAPO's dynamic sampling)."""
    rounds: Count = 10
    """The most batches that one step samples while it replaces dropped groups."""
    keep: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of groups to train on. Those whose rewards vary most are kept."""
    solved: Annotated[float, Field(gt=0, le=1)] = 1.0
    """How often to draw a task whose samples were all right the last time, relative to the others.
    `guided_grpo` sets 0.25."""
    truncated: bool = False
    """Leave an episode out of the loss if one of its replies was cut off."""


class Shaping(Section):
    """These settings change the rewards before advantages are computed. See
    docs/algorithms.md#filters-and-shaping."""

    normalise: bool = False
    """Standardise the rewards over each batch."""
    overlong: Fraction = 0.0
    """DAPO's overlong penalty, which grows to its full size over this last fraction of
    `sampling.max_tokens`."""
    overlong_penalty: Positive = 1.0
    """The full size of the overlong penalty."""
    kl: NotNegative = 0.0
    """The coefficient of a KL penalty in the reward. For one in the loss, set `loss.kl`."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k1"
    """The estimator of that KL divergence."""
    kl_target: Positive | None = None
    """Adapt the coefficient toward this KL per token. `shaping.kl` is then its initial value."""
    kl_horizon: Count = 10000
    """Roughly the number of episodes over which the coefficient adapts."""


class Critic(Section):
    """These settings are for the critic, which is the value model that PPO uses."""

    model: Text | None = None
    """The critic's initial model. Setting it gives a run a critic. With `ppo` and `step_ppo`, the
    default is `model`."""
    lr: Positive | None = None
    """The critic's learning rate. The default is that of `optim.lr` for a reward model."""
    warmup: CountOrZero = 0
    """The number of first steps in which only the critic is trained. They count toward `steps`."""
    clip: Positive = 0.5
    """The clip range of the value loss."""
    gpus: CountOrZero = 0
    """The critic's own GPUs, over which it is sharded. With 0, it shares the learner's mesh."""


class Teacher(Section):
    """These settings give a run a teacher to distil. See docs/distillation.md."""

    model: Text | None = None
    """The teacher, given in the same ways as `model`. It must have the policy's vocabulary."""
    hint: bool = False
    """Show the teacher the task's answer, or else the tools' errors. With no `teacher.model`, the
    teacher is the policy as it began. `self_distill` sets this."""

    @property
    def in_use(self) -> bool:
        return bool(self.model or self.hint)


class Teammate(Section):
    """These settings describe one of the `policies`. Unset ones follow the run's own model."""

    model: Text | None = None
    """The policy's model, given in the same ways as `model`."""
    trainable: bool = True
    """Whether the policy is trained. False freezes its weights."""
    lr: Positive | None = None
    """The policy's learning rate."""
    chat: Chat | None = None
    """The policy's `chat` section. The default is the run's if the policy has the run's model, and
    otherwise that model's own template, unchanged."""
    vision: Vision | None = None
    """The policy's `vision` section, whose default follows the same rule as `chat`."""


class Optim(Section):
    """The built-in optimiser is AdamW. A gradient that is zero or not finite changes no weight."""

    lr: Positive | None = None
    """The learning rate. The default starts from 4,000 / parameters, and at least 1e-6. That is
    multiplied by 10 for `sft` and `reward_model`, by 3.3 for distillation or by a third for `dpo`,
    capped at 1e-4, and then multiplied by 10 with LoRA. It is a starting point, tried only on
    models of up to 360M parameters."""
    weak_model_factor: Positive = 1.0
    """Multiplies the policies' rate if step 1 shows that the model gets almost nothing right. With
    `guidance` and no `optim.lr`, tasks that expect calls make it 10/3."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning-rate schedule after any warm-up. With `guidance` and no `optim.lr`, tasks that
    expect calls make it `linear`."""
    warmup: CountOrZero | Annotated[float, Field(gt=0, lt=1)] = 0
    """The length of a linear warm-up: a number of steps, or if below 1, a fraction of `steps`."""
    floor: Fraction = 0.0
    """The fraction of `optim.lr` that the schedule decays toward."""
    max_grad_norm: NotNegative = 1.0
    """The norm that gradients are clipped to. 0 turns clipping off."""
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    """AdamW's two betas."""
    weight_decay: NotNegative = 0.0
    """AdamW's weight decay."""
    bits: Annotated[Literal[8, 32], BeforeValidator(_number)] = 32
    """The bits in which AdamW's two moments are stored. See docs/memory.md."""


class Lora(Section):
    """These settings train low-rank adapters (LoRA) on a frozen base model."""

    rank: CountOrZero = 0
    """The rank of the adapters. 0 turns LoRA off, and trains all the weights."""
    alpha: Count = 32
    """LoRA's alpha. An adapter's output is scaled by `lora.alpha` / `lora.rank`."""
    targets: list[str] | None = None
    """The modules to adapt, such as `[q_proj,v_proj]`. The default is every linear layer but the
    output head. Naming the head or the embeddings is an error."""
    bits: Annotated[Literal[0, 4, 8], BeforeValidator(_number)] = 0
    """Quantise the frozen base's matrices to this many bits (QLoRA). 0 leaves them as they are. See
    docs/memory.md#qlora."""


class Checkpoint(Section):
    """These settings say when checkpoints are saved and how many are kept. See docs/runs.md."""

    every: CountOrZero = 20
    """The steps between checkpoints. 0 saves only at the end, and when the run is stopped."""
    keep: Count = 2
    """How many full checkpoints to keep. Without LoRA, each takes 12 bytes per parameter."""
    keep_weights: CountOrZero = 0
    """How many older checkpoints to keep as weights only. The weights of the step that evaluated
    best are always kept."""
    keep_episodes: bool = False
    """Whether a training service keeps the turns of episodes that no restart can need again."""


class Eval(Section):
    """These settings control evaluation on the held-out tasks."""

    every: CountOrZero | None = None
    """Evaluate every so many steps, as well as before and after training. 0 never evaluates."""
    samples: Count = 1
    """The episodes sampled for each task, for pass@k."""
    temperature: NotNegative | None = None
    """The temperature in evaluation. The default is greedy decoding for one sample, and
    `sampling.temperature` for more."""
    patience: Count | None = None
    """Stop early after this many evaluations in a row without a new best result."""
    metric: Text | None = None
    """What ranks the steps, for `RUN@best` and `eval.patience`: a figure of the evaluation, such as
    `reward`, `reward/PART` or `sets/NAME/accuracy`, or a name that your loop gives to `run.log`.
    The default is accuracy, then reward, then loss."""
    goal: Literal["max", "min"] | None = None
    """Whether the best `eval.metric` is its largest or its smallest. The default is `min` for a
    name that ends in `loss`, and otherwise `max`."""
    sets: dict[Annotated[str, Field(pattern=r"^[\w\-]+$")], Text] = Field(default_factory=dict)
    """Files of other tasks by name, as in `eval.sets.math=test.jsonl`. Each is evaluated whenever
    the held-out tasks are, to show forgetting. See docs/experiments.md#forgetting."""

    @field_validator("sets", mode="before")
    @classmethod
    def _sets_have_names(cls, sets: object) -> object:
        if not isinstance(sets, Mapping):
            raise ValueError("give each set a name, as in eval.sets.NAME=FILE")
        return sets

    @model_validator(mode="after")
    def _samples_differ(self) -> "Eval":
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("greedy samples are all the same, so raise eval.temperature")
        return self

    @model_validator(mode="after")
    def _goal_has_a_metric(self) -> "Eval":
        if self.goal and not self.metric:
            raise ValueError("eval.goal is for eval.metric, so name one")
        return self

    @property
    def maximises(self) -> bool:
        return self.goal == "max" if self.goal else not str(self.metric).endswith("loss")


class Log(Section):
    """These settings send metrics to loggers, besides the run's folder. See docs/watching.md."""

    to: _Loggers = Field(default_factory=list)
    """The logger to use, or a list of both."""
    project: str = "callgrove"
    """The name of the W&B project."""


class Limits(Section):
    """An episode, a request or the run is stopped, with a reason, when it exceeds one of these."""

    rollout_seconds: Positive = 600.0
    """The time allowed for an episode's own code, without waits for the model or a sandbox."""
    reward_seconds: Positive = 60.0
    """The time that one call of the reward function may take."""
    turns: Count = 100
    """The most model calls in one episode."""
    concurrent_episodes: Count | None = None
    """The most episodes that run at once in the whole run. The others wait, with no deadline. The
    default is 512 for each sampler replica, and at least 1,024."""
    unscored: Fraction = 0.5
    """The fraction of episodes that may end without a reward, over the last five batches or in one
    evaluation."""
    unwinnable: Fraction = 0.05
    """The fraction of tasks that may be left out because their own reference answer fails the
    reward. At 1, no task is checked. See docs/data.md#every-task-can-be-won."""
    logprob_gap: Positive | None = None
    """The largest mean difference between the sampler's and the learner's log-probabilities. The
    default is 0.01 in fp32, and 0.1 in bf16."""
    worker_seconds: Positive = 1800.0
    """The time that one call to a worker may take, such as loading the model or an update."""
    requests: Count = 1024
    """The most requests that one process's model endpoint works on at a time."""
    request_bytes: Count = 8 * 2**20
    """The largest size of one request to the model endpoint."""
