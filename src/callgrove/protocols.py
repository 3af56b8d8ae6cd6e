"""The narrow interfaces between the user's functions, the loop and the hardware."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from callgrove.records import (
    MAIN,
    Constraint,
    Example,
    FinishReason,
    GivenReply,
    Group,
    Media,
    Message,
    Reply,
    Reward,
    Task,
    Tool,
    Turn,
)

if TYPE_CHECKING:
    from torch import Tensor


class Context(Protocol):
    """What a rollout is given: the way to call the model. Each call is recorded as a turn."""

    @property
    def training(self) -> bool:
        """False during evaluation."""

    @property
    def guiding(self) -> bool:
        """True in a guide, where a rollout that knows the right replies gives them to `chat`."""

    @property
    def seed(self) -> int:
        """For the environment's own randomness. The episodes of a group have the same one."""

    @property
    def turns(self) -> tuple[Turn, ...]:
        """The calls that have been answered so far."""

    @property
    def ended(self) -> str | None:
        """What `end` noted, or `context` or `turns` after a call that was refused at that limit."""

    @property
    def policies(self) -> tuple[str, ...]:
        """`policy`, which is the run's model, and then the names in the `policies` setting."""

    @property
    def base_url(self) -> str:
        """For a client of OpenAI, Anthropic or Gemini. Each call through it becomes a turn."""

    @property
    def api_key(self) -> str:
        """This episode's key for `base_url`."""

    async def chat(
        self,
        messages: Sequence[Message | Reply],
        tools: Sequence[Tool] = (),
        *,
        policy: str = MAIN,
        role: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: Sequence[str] = (),
        reply: GivenReply | None = None,
        tool_choice: str | Sequence[str] | None = None,
        response_format: Mapping[str, Any] | None = None,
        prefill: str = "",
        thinking_budget: int | None = None,
    ) -> Reply:
        """Sample one reply. Training overrides `top_p`, `top_k` and a temperature of 0.

        In training, `reply` is played in place of a sample. In evaluation the model answers.
        """

    def reward(self, reply: Reply, value: float, state: str | None = None) -> None:
        """Reward one step. It is kept on the turn, and added to the episode's reward."""

    def end(self, reason: str) -> None:
        """Note in a word why the episode stops early. It is still scored."""

    async def score(self, reply: Reply) -> Reward:
        """What the configured reward would give if the episode ended with this reply."""

    async def resource(self, make: Callable[..., Any], *arguments: Hashable) -> Any:
        """`make(*arguments)`, once in each process. A context manager is left when the run ends."""


Rollout: TypeAlias = Callable[[Task, Context], Awaitable[Any]]
"""Gives the episode's reward, or None to leave that to the reward function."""
RewardFunction: TypeAlias = Callable[[Task, Any], Any]
"""Gives a number, a bool, a `Reward`, or None for unscored. It may be async.

If its second parameter is named `episodes`, it takes a whole group and gives a list of those.
"""
Parser: TypeAlias = Callable[[str, Sequence[Tool]], Any]
"""Gives the calls in a reply's text, or a `Reply`. It raises ValueError for a malformed one."""
Advantage: TypeAlias = Callable[[Sequence[Group]], Sequence[Example]]


@dataclass(frozen=True)
class Request:
    """One reply to sample. Every setting is explicit: none comes from the model's defaults."""

    prompt_ids: tuple[int, ...]
    max_tokens: int
    temperature: float
    """0 is greedy."""
    seed: int
    stop_ids: frozenset[int] = frozenset()
    top_p: float = 1.0
    top_k: int = 0
    group: int = 0
    """Requests with the same number share their beginning, and go to the same cache."""
    policy: str = MAIN
    images: tuple[Media, ...] = ()
    """The images that the prompt's negative ids stand for."""
    constraint: Constraint | None = None
    experts_from: int | None = None
    """Asks for the experts that the ids from this place on were given, if the model has any."""
    listener: Callable[[Sequence[int]], bool] | None = field(default=None, compare=False)
    """A sampler in this process shows it the ids so far, and may stop when it gives True."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"listener": None}


@dataclass(frozen=True)
class Completion:
    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    """A server gives none under top-p or top-k."""
    versions: tuple[int, ...]
    finish_reason: FinishReason
    experts: Any = field(default=None, compare=False)
    """As `Turn.experts`. The last id was never read, so it has none."""


class Generator(Protocol):
    """The part of a sampler that episodes use."""

    async def generate(self, request: Request) -> Completion: ...


class Sampler(Generator, Protocol):
    def publish(self, version: int) -> None:
        """Take the learner's weights, and forget all that was computed with older ones."""

    def release(self) -> None:
        """Forget what is cached."""

    def sleep(self) -> None:
        """Give back memory that the learner is about to need. Any later call wakes it."""

    def fresh_samples(self) -> list[Turn]:
        """A few short replies from the newest weights, for the guard to check a stale batch by."""


@dataclass(frozen=True)
class Counts:
    """The size of the whole optimiser step, of which a loss sees one part at a time."""

    examples: int
    tokens: int
    favoured_tokens: int
    """The tokens with an advantage above 0, such as the chosen sides of pairs."""


@dataclass(frozen=True, kw_only=True)
class _Inputs:
    advantages: Tensor
    mask: Tensor
    """True on real tokens."""
    turn: Tensor
    """Which of the example's turns each token is in."""
    margin: Tensor
    """Of shape [B]."""
    counts: Counts


@dataclass(frozen=True, kw_only=True)
class LossInputs(_Inputs):
    """Whole examples as tensors of shape [B, T]: B examples, T sampled tokens, padded with 0."""

    logprobs: Tensor
    """Under the current weights, with a gradient."""
    old_logprobs: Tensor
    """Under the weights before this batch's first update."""
    sampler_logprobs: Tensor
    entropy: Tensor
    given: Tensor | None = None
    """True on the tokens of given replies, such as a guide's."""
    token_ids: Tensor | None = None
    _reference_logprobs: Tensor | None = None
    _optional: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def teacher_logprobs(self) -> Tensor:
        return self._needing("teacher_logprobs", "a teacher. Set teacher.model or teacher.hint")

    @property
    def top_ids(self) -> Tensor:
        """Of shape [B, T, K]: the likeliest ids at each position, as `Needs` asks for them."""
        return self._needing("top_ids", "Needs(top_k=K)")

    @property
    def top_logprobs(self) -> Tensor:
        """The policy's log-probabilities of `top_ids`, with a gradient."""
        return self._needing("top_logprobs", "Needs(top_k=K)")

    @property
    def teacher_top_logprobs(self) -> Tensor:
        return self._needing("teacher_top_logprobs", "Needs(top_k=K), and a teacher")

    def _needing(self, name: str, what: str) -> Tensor:
        if name not in self._optional:
            raise AttributeError(f"inputs.{name} needs {what}.")
        return self._optional[name]

    @property
    def reference_logprobs(self) -> Tensor:
        """Under the run's initial weights."""
        if self._reference_logprobs is None:
            raise AttributeError("This loss declares Needs(reference=False) but reads it.")
        return self._reference_logprobs


@dataclass(frozen=True, kw_only=True)
class ValueInputs(_Inputs):
    """What the loss of a critic or a reward model is given. The latter has one value a side."""

    values: Tensor
    """Under the current weights, with a gradient."""
    old_values: Tensor
    targets: Tensor


Loss: TypeAlias = Callable[[Any], "Tensor | tuple[Tensor, Mapping[str, Tensor]]"]
"""Gives a value per token [B, T] or per example [B], and optionally metrics of those shapes."""


@dataclass(frozen=True)
class Needs:
    """What a loss uses. The defaults skip nothing."""

    reference: bool = True
    entropy_gradient: bool = True
    zero_advantages: bool = True
    """False promises that an example whose advantages are all zero has no loss."""
    top_k: int = 0
    """How many of the likeliest ids it reads at each position."""
    top_of: Literal["teacher", "policy"] = "teacher"
    """Whose likeliest they are. A run with no teacher gives the policy's."""


CRITIC = "<critic>"
"""Among a run's models, the name that no policy can have."""


class Learner(Protocol):
    version: int
    """How many optimiser steps the weights have had."""

    def compute_logprobs(
        self, turns: Sequence[Turn], *, reference: bool = False
    ) -> list[tuple[float, ...]]:
        """The log-probability of each sampled id, under the current or the reference weights."""

    def compute_top(self, turns: Sequence[Turn], *, reference: bool = False) -> list[Any]:
        """An array for each turn: those log-probabilities, and then what its `top` asks for."""

    def compute_values(self, turns: Sequence[Turn]) -> list[tuple[float, ...]]:
        """A critic's or a reward model's output for each sampled id."""

    def measure(self, examples: Sequence[Example], loss: Loss) -> dict[str, float]:
        """The loss and its metrics, with no gradient."""

    def accumulate(self, examples: Sequence[Example], loss: Loss, needs: Needs) -> dict[str, float]:
        """Compute the gradient of the loss, normalised over all of `examples`; give metrics."""

    def step(self, lr: float) -> dict[str, float]:
        """Clip and apply that gradient, unless it is not finite; give metrics."""

    def save_weights(self, folder: Path) -> None:
        """Write a folder that transformers loads; with LoRA, one for peft."""

    def save_optimizer(self, folder: Path) -> None: ...

    def load_optimizer(self, folder: Path) -> None: ...
