"""All of a run's settings together, and how two sets of them merge."""

import datetime
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, ValidationError

from callgrove.config.foreign_names import ours_for
from callgrove.config.hardware import Cluster, Mesh, Reference, Sampler
from callgrove.config.presets import PRESETS
from callgrove.config.retrieval import Retriever
from callgrove.config.sections import (
    Chat,
    Checkpoint,
    Critic,
    Data,
    Eval,
    Filter,
    Limits,
    Log,
    Lora,
    Optim,
    Sampling,
    Shaping,
    Teacher,
    Teammate,
    Vision,
)
from callgrove.config.values import Count, CountOrZero, Function, Section, Text
from callgrove.errors import InputError, suggest
from callgrove.records import MAIN

MODEL_FUNCTION_KEYS = ("load_model", "parallelize", "optimizer")
FUNCTION_KEYS = ("rollout", "reward", "advantage", "loss", "parser", *MODEL_FUNCTION_KEYS)
COMBINED = {"reward": "sum", "rollout": "mix"}
"""The built-in function that combines a list of rewards, or of rollouts."""
_HARDWARE_SECTIONS = ("mesh", "sampler", "reference", "cluster")
SCALE_KEYS = (*_HARDWARE_SECTIONS, "staleness", "partial_rollouts", "critic.gpus")
"""The settings that say where a run's work is done, as opposed to what it learns."""
OFFLINE = ("sft", "dpo", "reward_model", "retriever")
"""The algorithms that learn from offline data, and not from rollouts."""
DERIVED = "derived"
"""The table in which a stored config repeats the values that its run worked out for itself."""
_MISSHAPEN = ("extra_forbidden", "model_type", "dict_type")
if TYPE_CHECKING:  # A type checker cannot read a Literal that is built from a table.
    Algorithm = str
else:
    Algorithm = Literal[*PRESETS]


def _policy_name(name: str) -> str:
    if name == MAIN or not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
        raise ValueError(f"a policy's name is a word in lower case, other than `{MAIN}`")
    return name


_PolicyName = Annotated[str, AfterValidator(_policy_name)]


class Config(Section):
    """All the settings of a run. Sections can be given as dicts, and `data` as a path."""

    model: Text = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The model to train: a Hugging Face name, `OWNER/NAME@REVISION`, a folder, or an earlier run
    as `RUN`, `RUN@STEP` or `RUN@best`."""
    algorithm: Algorithm = "guided_grpo"
    """The algorithm, which is a preset of other settings. See docs/algorithms.md for RL, and
    docs/rlhf.md for offline training."""
    rollout: Function = Function()
    """The function that generates one episode, such as an agent loop. See docs/agents.md,
    docs/environments.md and docs/existing-agents.md."""
    reward: Function = Function()
    """The function, or reward model, that gives each episode its reward. See docs/rewards.md."""
    advantage: Function = Function()
    """The advantage estimator, which turns groups of episodes into training examples. See
    docs/algorithms.md#which-one."""
    loss: Function = Function()
    """The loss. See docs/algorithms.md#losses for RL, and docs/rlhf.md for offline training."""
    parser: Function = Function()
    """The function that parses tool calls out of a reply. The default reads the model's own syntax.
    See docs/models.md#replies."""
    load_model: Function = Function()
    """Your own model loader. See docs/scaling.md#your-own-loading-layout-and-optimiser."""
    parallelize: Function = Function()
    """Your own function for laying the model out on the device mesh."""
    optimizer: Function = Function()
    """Your own optimiser in place of AdamW, such as `torch.optim:SGD`."""
    steps: Count = 100
    """The number of training steps. In offline training, `epochs` determines the default."""
    tasks_per_step: Count = 8
    """The batch size in prompts, or in rows for offline training."""
    group_size: Count = 8
    """The episodes sampled for each prompt: TRL's `num_generations`, or verl's `rollout.n`."""
    guidance: bool = False
    """Where no sample of a group is right, play the task's expected reply through the rollout, and
    learn that too. `guided_grpo` sets this. See docs/algorithms.md#guided-groups."""
    warm_start: NonNegativeInt = 0
    """If three quarters of the first step's groups need a guide, it goes on to learn up to so many
    batches of guides, with no sampling. See docs/algorithms.md#a-warm-start for the default."""
    epochs: Count = 1
    """The passes over each step's batch (PPO epochs), or over the data in offline training."""
    minibatches: Count = 1
    """The number of optimiser steps in each pass over a batch."""
    staleness: CountOrZero = 0
    """How many steps sampling may run ahead of training. See
    docs/scaling.md#asynchronous-training."""
    partial_rollouts: bool = False
    """With `staleness`, train each step on the first groups to finish, and carry slower groups into
    later steps. See docs/scaling.md#asynchronous-training."""
    seed: CountOrZero = 0
    """Seeds task order, sampling and LoRA's initial weights, but not the held-out split."""
    date: datetime.date | None = None
    """The date for a chat template that asks for today's. The default is the run's first day."""
    out: Text | None = None
    """The run's output folder. The default is a new one, `runs/DATE-TIME`."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where to train. `auto` takes the first of `cuda`, `mps` and `cpu` that is available."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The precision of computation. `auto` is `bf16` on a GPU, or on a Linux CPU with bf16
    instructions. Trained weights are always kept in fp32."""
    tree: bool = True
    """Compute shared prefixes once, in a token tree. False takes the flat path, the slow reference
    implementation, which computes each sequence separately."""
    replay_routing: bool = True
    """In a mixture of experts, the learner gives each token the experts that the sampler did. See
    docs/scaling.md#routing-replay."""
    recompute: bool = True
    """Use activation (gradient) checkpointing. It makes room for larger micro-batches, in which
    more prefixes are shared."""
    kept_tokens: CountOrZero | None = None
    """How many tokens' activations a forward pass keeps despite `recompute`, which saves a quarter
    of their computation. The default depends on free memory. See docs/memory.md#budgets."""
    offload_activations: bool = False
    """Move the activations that `recompute` saves to host memory."""
    micro_batch_tokens: Count | None = None
    """The tokens in one micro-batch of a learner rank, counting a shared prefix once. The default
    depends on free memory. It does not change the gradient, and a longer episode is never cut."""
    data: Data = Data()
    chat: Chat = Chat()
    vision: Vision = Vision()
    retriever: Retriever = Retriever()
    sampling: Sampling = Sampling()
    filter: Filter = Filter()
    shaping: Shaping = Shaping()
    critic: Critic = Critic()
    teacher: Teacher = Teacher()
    policies: dict[_PolicyName, Teammate] = Field(default_factory=dict)
    """Further models that a rollout can call by name (multi-agent RL). See docs/agents.md."""
    optim: Optim = Optim()
    lora: Lora = Lora()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()
    limits: Limits = Limits()
    mesh: Mesh = Mesh()
    sampler: Sampler = Sampler()
    reference: Reference = Reference()
    cluster: Cluster = Cluster()

    def __init__(self, /, **settings: Any) -> None:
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
        return self.algorithm in ("dpo", "reward_model")

    @property
    def trains_retriever(self) -> bool:
        """Whether `model` is an embedding model, which has no chat template and writes nothing."""
        return self.algorithm == "retriever"

    @property
    def samples(self) -> bool:
        """Whether the run needs a sampler. Offline, it needs one only to evaluate."""
        asks = self.algorithm == "sft" or (self.algorithm == "dpo" and bool(self.eval.sets))
        return self.plays or (asks and self.eval.every != 0)

    @property
    def plays(self) -> bool:
        """Whether training runs the rollout. SFT does if it names one, and plays guides alone."""
        return not self.offline or self.guidance

    @property
    def trained(self) -> tuple[str, ...]:
        """The names of the policies that are trained."""
        return (MAIN, *(name for name, policy in self.policies.items() if policy.trainable))

    def of_policy(self, name: str) -> "Config":
        """The settings of a run in which that policy is the only model."""
        if name == MAIN:
            return self
        own = self.policies[name]
        same = own.model in (None, self.model)
        chat = own.chat or (self.chat if same else Chat())
        optim = self.optim.model_copy(update={"lr": own.lr})
        changes = {"model": own.model or self.model, "chat": chat, "optim": optim}
        changes["vision"] = own.vision or (self.vision if same else Vision())
        return self.model_copy(update=changes | {"policies": {}, "critic": Critic()})

    def given(self) -> dict[str, Any]:
        """The settings that were given, as opposed to left at their defaults."""
        return _as_dict(self)

    def updated(self, settings: Mapping[str, Any]) -> "Config":
        return Config(**merge(self.given(), settings))


def long_form(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Spell out `data="file"`, `reward=function` and dotted keys as the tables they stand for.

    Of a stored config, leave out what its run derived, so that the next run derives its own.
    """
    if isinstance(derived := settings.get(DERIVED), Mapping):
        settings = _without({k: v for k, v in settings.items() if k != DERIVED}, derived)
    result = {key: value for key, value in settings.items() if "." not in str(key)}
    if isinstance(result.get("data"), Path | Iterable) and not isinstance(
        result["data"], Mapping | Data
    ):
        result["data"] = {"train": result["data"]}
    for key, use in COMBINED.items():
        if isinstance(result.get(key), list | tuple):
            result[key] = {"use": use, "of": list(result[key])}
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
        if key == "policies":
            value = _deeply_merged(old, value)
        elif isinstance(old, Mapping) and isinstance(value, Mapping):
            # One function's parameters mean nothing to another.
            replaced = "use" in old and value.get("use", old["use"]) != old["use"]
            if "use" in value and value.get("of", old.get("of")) != old.get("of"):
                replaced = True
            tables = {
                k: {**old[k], **value[k]}
                for k in ("options", "columns", "sets")
                if all(isinstance(side.get(k), Mapping) for side in (old, value))
            }
            value = dict(value) if replaced else {**old, **value, **tables}
        merged[key] = value
    return merged


def _without(settings: Mapping[str, Any], derived: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the derived values. One that differs has been edited by the user, and so is kept."""
    kept = dict(settings)
    for key, value in derived.items():
        if isinstance(value, Mapping) and isinstance(kept.get(key), Mapping):
            kept[key] = _without(kept[key], value)
        elif key in kept and kept[key] == value:
            del kept[key]
    return kept


def _deeply_merged(old: Any, new: Any) -> Any:
    if not isinstance(old, Mapping) or not isinstance(new, Mapping):
        return new
    return {**old, **{key: _deeply_merged(old.get(key), value) for key, value in new.items()}}


def keys() -> list[str]:
    """Every setting's dotted name."""
    names = []
    for name, field in Config.model_fields.items():
        section = isinstance(field.default, Section)
        inner = type(field.default).model_fields if section else ()
        names += [f"{name}.{key}" for key in inner] or [name]
    return names


def _as_dict(section: BaseModel) -> dict[str, Any]:
    given = {key: value for key, value in section if key in section.model_fields_set}
    if "policies" in given:
        given["policies"] = {name: _as_dict(one) for name, one in given["policies"].items()}
    return {k: _as_dict(v) if isinstance(v, BaseModel) else v for k, v in given.items()}


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"][:2])
    value = problem["input"]
    if key.startswith("policies") and problem["type"] in _MISSHAPEN:
        return (
            f"{'.'.join(map(str, problem['loc']))} is no setting. Write policies.NAME.KEY=VALUE, "
            f"where KEY is one of: {', '.join(Teammate.model_fields)}."
        )
    if key.startswith("policies"):
        key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    if problem["type"] == "extra_forbidden":
        while isinstance(value, Mapping) and value:
            key, value = f"{key}.{next(iter(value))}", next(iter(value.values()))
        if ours := ours_for(key):
            return f"Unknown setting {key!r}. Did you mean {ours!r}?"
        elsewhere = [known for known in keys() if known.split(".")[-1] == key.split(".")[-1]]
        # The critic's keys repeat the policy's, which are the likelier ones.
        elsewhere = [known for known in elsewhere if not known.startswith("critic.")] or elsewhere
        hint = f"Did you mean {elsewhere[0]!r}?" if len(elsewhere) == 1 else suggest(key, keys())
        return f"Unknown setting {key!r}. {hint}"
    if problem["type"] == "model_type" and key not in FUNCTION_KEYS:
        inner = [known for known in keys() if known.startswith(f"{key}.")]
        return f"{key} is a section, not a value. Set one of: {', '.join(inner)}."
    if key == "algorithm" and value == "ipo":
        return "IPO is a loss for pairs. Write algorithm=dpo loss=ipo."
    if key == "algorithm" and isinstance(value, Mapping) and value:  # verl's is a section.
        return _explain({**problem, "type": "extra_forbidden"})
    if key == "algorithm":
        return f"There is no algorithm {value!r}. Choose from: {', '.join(PRESETS)}."
    if key == "sampler.url":  # It may hold a password.
        return f"{key} is not valid: {problem['msg'].removeprefix('Value error, ')}."
    if key == "optim.warmup":
        return f"{key}={value!r} is not valid. Give a number of steps, or a share below 1."
    return f"{key}={value!r} is not valid. {problem['msg'].removeprefix('Value error, ')}."
