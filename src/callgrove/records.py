"""The records that pass between layers: typed, immutable and free of torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

Message = Mapping[str, Any]
"""A chat message in OpenAI's shape."""
Tool = Mapping[str, Any]
"""A tool in OpenAI's shape: `{"type": "function", "function": {"name": ...}}`."""
FinishReason = Literal["stop", "length"]
MAIN = "policy"
"""The name of the run's `model`, beside any other `policies`."""
IMAGE_MARK = "\ufffc"
"""In a message's content, the place of each of its `images`."""
_PICKLED_DEPTH = 16


@dataclass(frozen=True)
class Media:
    """A file that has been read and checked. Two are equal when their bytes are."""

    kind: ClassVar[str]

    digest: str
    size: tuple[int, int]
    format: str
    path: str | None = field(default=None, compare=False, repr=False)
    data: bytes = field(default=b"", compare=False, repr=False)
    """The file's bytes, if it has no path."""


class Image(Media):
    """Its `size` is its width and height."""

    kind = "image"


class Audio(Media):
    """Its `size` is its samples and their rate. It is among a message's `images`."""

    kind = "audio"


def images_in(messages: Iterable[Message]) -> tuple[Media, ...]:
    return tuple(image for message in messages for image in message.get("images", ()))


@dataclass(frozen=True)
class ToolCall:
    """A call to a function. Two calls are equal when their names and arguments are."""

    name: str
    arguments: Mapping[str, Any]
    id: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Task:
    """One problem. For function calling, `answer` is the list of expected calls."""

    id: str
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    answer: Any = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns."""
    row: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The whole row, as its file has it."""
    environment: str | None = field(default=None, repr=False)
    """In a mix of rollouts, the name of the one that plays this task."""
    recorded: Sequence[Message] = field(default=(), compare=False, repr=False)
    """From a recording: what the assistant went on to say. A guide says these in turn."""


@dataclass(frozen=True)
class Reply:
    """What the model said. It can be appended to the messages of the next call."""

    text: str
    """Everything it wrote, calls included, without the stop token."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    content: str = ""
    """The text outside the calls and the thinking."""
    parse_error: str | None = None
    """Set when the text makes a malformed call, or ends while thinking."""
    reasoning: str = ""
    """Its thinking, without the marks around it."""


GivenReply = str | Reply | Message | ToolCall | Sequence[Any]
"""A reply to play in place of a sampled one: text, a message, or one or more calls."""


@dataclass(frozen=True)
class Constraint:
    """What a reply was held to. The sampler and the learner make the same masks from it."""

    grammar: str
    """In llguidance's dialect of Lark."""
    prefilled: int = 0
    """How many of the prompt's last ids are the reply's start."""
    forced_from: int | None = None
    """Where the ending begins that was put on a reply that ran out of tokens."""


@dataclass(frozen=True)
class Hint:
    """A teacher reads these ids in the place of so many of the prompt's first ones."""

    ids: tuple[int, ...]
    replaces: int


@dataclass(frozen=True, eq=False)
class TopK:
    """The `k` likeliest ids at each sampled position, of the first `vocabulary`."""

    k: int
    vocabulary: int
    ids: Any = None
    """An array with a row for each sampled id. Without it, a model finds its own."""
    teacher_logprobs: Any = None


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One model call, stored as what it adds to the earlier turn that it continues."""

    added_ids: tuple[int, ...]
    """The prompt's ids after the parent's prompt and sampled ids. An image's are negative."""
    sampled_ids: tuple[int, ...]
    """The only ids that ever carry a loss. They include the stop token."""
    logprobs: tuple[float, ...] = ()
    """The sampler's, from all that `constraint` allows, at `temperature` (at 1 when greedy)."""
    versions: tuple[int, ...] = ()
    """For each sampled id, how many updates the weights that sampled it had had."""
    temperature: float = 1.0
    constraint: Constraint | None = None
    prefill: str | None = None
    """The reply's start, which was not sampled. It is the end of `added_ids`."""
    finish_reason: FinishReason = "stop"
    reply: Reply = Reply("")
    added_messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    images: tuple[Media, ...] = ()
    """Every image or sound that the prompt shows."""
    parent: Turn | None = field(default=None, repr=False, compare=False)
    index: int = 0
    """Its place among the episode's calls."""
    policy: str = MAIN
    frozen: bool = False
    """Its policy is not trained, as a simulated user's is not."""
    given: bool = False
    """Its reply was given and not sampled, so it has no `logprobs` or `versions`."""
    role: str | None = None
    reward: float | None = None
    state: str | None = None
    old_logprobs: tuple[float, ...] | None = None
    """The learner's before its update. `Run.score` fills in this and the next two."""
    reference_logprobs: tuple[float, ...] | None = None
    values: tuple[float, ...] | None = None
    """The critic's, at the position that predicts each sampled id."""
    teacher_logprobs: tuple[float, ...] | None = None
    hint: Hint | None = field(default=None, repr=False)
    top: TopK | None = field(default=None, repr=False)
    experts: Any = field(default=None, repr=False, compare=False)
    """With `replay_routing`, an array of the sampler's choices by id, layer and rank. It begins at
    the parent's last id. It is not stored."""

    @property
    def speaker(self) -> str:
        """The name under which `Reward.by_role` finds this turn."""
        return self.role or self.policy

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        ids: list[int] = []
        for turn in self._ancestors():
            ids += turn.added_ids + turn.sampled_ids
        return (*ids, *self.added_ids)

    @property
    def messages(self) -> tuple[Message, ...]:
        """The messages that the model was shown."""
        lineage = [*self._ancestors(), self]
        return tuple(message for turn in lineage for message in turn.added_messages)

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep pickle from overflowing the stack, as it would by recursing through many parents.

        Every 16th ancestor is pickled first, oldest first, so no recursion goes further than that.
        A turn whose parent is in its own stretch of 16 can leave this to the parent.
        """
        stretch = range(self.index - self.index % _PICKLED_DEPTH, self.index)
        is_covered = self.parent is None or self.parent.index in stretch
        earlier = [] if is_covered else self._ancestors()[::_PICKLED_DEPTH]
        return _blank_turn, (type(self), earlier), vars(self)

    def _ancestors(self) -> list[Turn]:
        ancestors, turn = [], self.parent
        while turn is not None:
            ancestors.append(turn)
            turn = turn.parent
        return ancestors[::-1]


def _blank_turn(kind: type[Turn], earlier: Sequence[Turn]) -> Turn:
    """One for pickle to fill in. `earlier` is here only to be pickled before it."""
    return object.__new__(kind)


def logprob_gaps(
    turns: Sequence[Turn], logprobs: Sequence[Sequence[float]], version: int
) -> list[float]:
    """How far the sampler was from these logprobs, on the ids that weights of `version` sampled."""
    return [
        abs(ours - theirs)
        for turn, values in zip(turns, logprobs, strict=True)
        if turn.versions  # A demonstration was never sampled.
        for ours, theirs, sampled_by in zip(values, turn.logprobs, turn.versions, strict=True)
        if sampled_by == version
    ]


@dataclass(frozen=True)
class Reward:
    """A number to learn from and, apart from it, whether the episode counts as right."""

    value: float
    correct: bool | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    """Logged as `reward/NAME`; they do not change `value`."""
    per_token: Sequence[float] = ()
    """Further rewards, one for each id that the episode sampled. Scoring adds them to `value`."""
    by_role: Mapping[str, float] = field(default_factory=dict)
    """What these roles learn from, in place of `value`. A turn with no role goes by its policy."""


@dataclass(frozen=True)
class Episode:
    """One run of a rollout. A reward of None means unscored, which is never the same as 0."""

    id: str
    turns: tuple[Turn, ...]
    reward: Reward | None = None
    error: str | None = None
    ended: str | None = None
    """Why it stopped early, such as `context` or `turns`."""
    prompt_text: str = field(default="", repr=False)
    """The prompt of `last_turn` as the model read it, with control tokens. It is not stored."""
    transcript: str = field(default="", repr=False)
    """That prompt, and the reply with its stop token. It is not stored."""

    @property
    def trained_turns(self) -> tuple[Turn, ...]:
        """The turns that a reward judges: those of frozen policies count only if all are."""
        return tuple(turn for turn in self.turns if not turn.frozen) or self.turns

    @property
    def is_guide(self) -> bool:
        """Whether a trained policy was given a reply. Such an episode counts in no result."""
        return any(turn.given for turn in self.trained_turns)

    @property
    def last_turn(self) -> Turn:
        """The last of `trained_turns`."""
        return self.trained_turns[-1]

    @property
    def reply(self) -> Reply:
        """The last reply of a trained policy."""
        return self.last_turn.reply

    @property
    def tokens(self) -> int:
        """How many ids it sampled, a frozen policy's included."""
        return sum(len(turn.sampled_ids) for turn in self.turns)


@dataclass(frozen=True)
class Group:
    """The episodes of one task, which are compared with each other."""

    task: Task
    episodes: tuple[Episode, ...]
    """The episodes that have a reward."""
    unscored: tuple[Episode, ...] = ()
    baseline: Episode | None = None
    """With `sampling.baseline`: one more, greedy episode, which is never trained on."""
    guide: Episode | None = None
    """With `guidance`, if no episode is right: one more, in which the right replies were given."""

    @property
    def rewards(self) -> list[float]:
        """The reward of each of `episodes`."""
        return [episode.reward.value for episode in self.episodes if episode.reward is not None]


@dataclass(frozen=True)
class Example:
    """What a loss must see whole: turns, with an advantage for each of their sampled ids."""

    turns: tuple[Turn, ...]
    advantages: tuple[float, ...]
    """In a preference pair, 1 on the chosen side and -1 on the rejected one."""
    targets: tuple[float, ...] | None = None
    """What the critic should have given for each sampled id, or for each turn's first."""
    margin: float = 0.0
    """Of a pair: by how much the chosen side should score higher."""

    @property
    def tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @classmethod
    def of(cls, episode: Episode, advantage: float) -> Example:
        """Give every id that the episode sampled the same advantage."""
        return cls(episode.turns, (float(advantage),) * episode.tokens)


@dataclass(frozen=True)
class Evaluation:
    """The result on held-out tasks. Accuracy is None when the reward gives no `correct`."""

    accuracy: float | None
    reward: float | None
    """None when nothing was sampled."""
    tasks: int
    """How many tasks were scored."""
    interval: tuple[float, float] | None
    """Wilson's 95% interval for the accuracy, with a task as one trial."""
    unscored: int
    pass_at: Mapping[str, float] = field(default_factory=dict)
    """By k: the chance that one of k samples of a task is correct."""
    measured: Mapping[str, float] = field(default_factory=dict)
    """Without RL: the loss on the held-out examples, and its metrics."""
    categories: Mapping[str, Evaluation] = field(default_factory=dict)
    """The same, for each value of the tasks' `category` column."""
