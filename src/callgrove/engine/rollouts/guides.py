"""Guided groups: where no sample is right, the right reply is played through the same rollout.

The guide is learned in the same update as the samples, as in LUFFY (arXiv:2504.14945), but only for
the tasks that the model fails, and by plain imitation, as in ReLIFT (arXiv:2506.07527).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.messages import as_call
from callgrove.chat.tools import tool_name
from callgrove.data.examples import expected_replies, is_bare_answer
from callgrove.engine.rollouts.pitfalls import kind_of
from callgrove.records import Episode, Group, Message, Task, Tool

GUIDE = -1
"""A guide's number among the episodes of its group."""


class Guide:
    """What one group's guide says. The group's samples are played first, and tell it how."""

    def __init__(self, task: Task) -> None:
        self.has_solver = False
        """The rollout has read `ctx.guiding`, and so may give the replies itself."""
        self.thinks = False
        self._task = task
        self._replies: list[Message] = []

    def is_needed(self, samples: Sequence[Episode]) -> bool:
        """Whether to play it after these samples. If so, its replies are made ready."""
        if any(episode.reward and episode.reward.correct for episode in samples):
            return False
        replies = [turn.reply for episode in samples for turn in episode.trained_turns]
        self.thinks = any(reply.reasoning for reply in replies)
        # A bare "42" would teach a model that works its answers out to guess them.
        works_it_out = any("\n" in reply.content for reply in replies)
        if not (works_it_out and is_bare_answer(self._task)):
            self._replies = expected_replies(self._task)
        return self.has_solver or bool(self._replies) or not samples

    def note_given(self) -> None:
        """A solver that gives one reply takes the place of all the task's."""
        if self.has_solver:
            self._replies = []

    def next_reply(self, tools: Sequence[Tool], options: OutputOptions) -> Message | None:
        """The task's next reply, which waits for a turn that allows its calls."""
        if not self._replies or (self._task.tools and not tools):
            return None
        reply = self._replies[0]
        if options.requires_call and not reply.get("tool_calls"):
            return None
        return self._replies.pop(0) if can_make(reply, options.callable_among(tools)) else None


def can_make(reply: Message, tools: Iterable[Tool]) -> bool:
    """Whether these tools are enough for the reply's calls."""
    needed = {as_call(call).name for call in reply.get("tool_calls", ())}
    return needed <= set(map(tool_name, tools))


def why_unused(guide: Episode, samples: Sequence[Episode]) -> str | None:
    """A reward with no verdict shows that a guide is right by paying it more than any sample."""
    if guide.reward is None:
        return guide.error
    if not guide.is_guide:
        return "The task has no expected reply, or the rollout never showed the tools for it."
    if guide.reward.correct is False:
        return f"The reward finds the expected reply wrong, which is: {guide.reply.text!r:.200}"
    if any(sample.reward and sample.reward.value >= guide.reward.value for sample in samples):
        return "A sample earned as much."
    return None


def with_guide(
    group: Group, guide: Episode, warn: Callable[[str, str], None], *, is_required: bool
) -> Group:
    """Where it `is_required`, as in SFT, a guide that is not used counts as an unscored episode."""
    if not (reason := why_unused(guide, group.episodes)):
        return replace(group, guide=guide)
    if is_required:
        return replace(group, unscored=(replace(guide, reward=None, error=reason),))
    # A guide that sampled some turns may well be wrong. One that was given all should not be.
    is_rejected = guide.reward and guide.reward.correct is False
    if guide.error or (is_rejected and all(turn.given for turn in guide.trained_turns)):
        warn(f"The guide of task {group.task.id!r} is not used. {reason}", kind_of(reason))
    return group
