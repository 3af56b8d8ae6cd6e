"""Take a team's episodes apart, so that each role is compared with its like."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, islice

from callgrove.advantages.parts import centred
from callgrove.records import MAIN, Episode, Example, Group


def by_role(group: Group) -> list[Group]:
    """A group for each role of each policy, with that one's turns and its reward.

    One model that is rewarded as a whole stays one group, whatever its roles.
    """
    parts = dict.fromkeys((t.policy, t.speaker) for e in group.episodes for t in e.turns)
    apart = any(episode.reward and episode.reward.by_role for episode in group.episodes)
    if not apart and all(policy == MAIN for policy, _ in parts):
        return [group]
    return [
        replace(
            group,
            episodes=tuple(filter(None, (_part(episode, *part) for episode in group.episodes))),
            # A greedy episode in which the role had no turn still says what the team gets.
            baseline=group.baseline and (_part(group.baseline, *part) or group.baseline),
        )
        for part in parts
    ]


def has_signal(group: Group) -> bool:
    return spread(group) > 0 or group.guide is not None


def spread(group: Group) -> float:
    """The standard deviation of its rewards; in a team, that of the role where it is largest."""
    rewards = (part.rewards for part in by_role(group) if part.episodes)
    return max((statistics.stdev(r) for r in rewards if any(centred(r))), default=0.0)


def by_turn(holder: Episode | Example, values: Sequence[float]) -> list[tuple[float, ...]]:
    """Values for each sampled id, cut into those of each turn."""
    remaining = iter(values)
    return [tuple(islice(remaining, len(turn.sampled_ids))) for turn in holder.turns]


def own_turns(example: Example, policy: str) -> Example:
    """What one policy may learn from. It may have no turn."""
    if all(kept := [turn.policy == policy for turn in example.turns]):
        return example
    advantages = sum(compress(by_turn(example, example.advantages), kept), ())
    return Example(tuple(compress(example.turns, kept)), advantages)


def _part(episode: Episode, policy: str, speaker: str) -> Episode | None:
    kept = [(turn.policy, turn.speaker) == (policy, speaker) for turn in episode.turns]
    if not any(kept) or not (whole := episode.reward):
        return None
    dense = sum(compress(by_turn(episode, whole.per_token), kept), ())
    value = whole.by_role.get(speaker, whole.value)
    reward = replace(whole, value=value, per_token=dense, by_role={})
    return replace(episode, turns=tuple(compress(episode.turns, kept)), reward=reward)
