"""Who gets credit. An advantage function turns a step's groups into examples."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated

import numpy as np
from pydantic import Field

from callgrove.errors import InputError
from callgrove.records import Episode, Example, Group

__all__ = [
    "centred",
    "dr_grpo",
    "gae",
    "grpo",
    "opo",
    "per_episode",
    "reinforce_pp",
    "reinforce_pp_baseline",
    "remax",
    "returns",
    "rloo",
    "token_rewards",
    "whitened",
]

Discount = Annotated[float, Field(ge=0, le=1)]


def grpo(groups: Sequence[Group]) -> list[Example]:
    """Each reward's distance from its group's mean, in standard deviations (arXiv:2402.03300)."""

    def standardised(group: Group) -> list[float]:
        spread = statistics.stdev(group.rewards) if len(group.rewards) > 1 else 0.0
        return [value / (spread + 1e-6) for value in centred(group.rewards)]

    return per_episode(groups, standardised)


def dr_grpo(groups: Sequence[Group]) -> list[Example]:
    """Each reward minus its group's mean (arXiv:2503.20783)."""
    return per_episode(groups, lambda group: centred(group.rewards))


def rloo(groups: Sequence[Group]) -> list[Example]:
    """Each reward minus the mean of the others in its group (arXiv:2402.14740)."""

    def against_others(group: Group) -> list[float]:
        count = len(group.rewards)
        return [value * count / max(1, count - 1) for value in centred(group.rewards)]

    return per_episode(groups, against_others)


def opo(groups: Sequence[Group]) -> list[Example]:
    """Each reward minus its group's mean weighted by length (arXiv:2505.23585)."""

    def against_weighted_mean(group: Group) -> list[float]:
        rewards = centred(group.rewards)
        mean = statistics.fmean(rewards, [episode.tokens for episode in group.episodes])
        return [reward - mean for reward in rewards]

    return per_episode(groups, against_weighted_mean)


def remax(groups: Sequence[Group]) -> list[Example]:
    """The rewards still to come, minus the greedy episode's reward (arXiv:2310.10505)."""
    examples = []
    for group in groups:
        if group.baseline and group.baseline.reward:  # Unscored is not a baseline of 0.
            greedy = group.baseline.reward.value
            for episode in group.episodes:
                gains = (0.0 if _equal(g, greedy) else g - greedy for g in returns(episode))
                examples.append(Example(episode.turns, tuple(gains)))
    return examples


def reinforce_pp(groups: Sequence[Group], *, gamma: Discount = 1.0) -> list[Example]:
    """The rewards still to come, whitened over the step (REINFORCE++, arXiv:2501.03262)."""
    episodes = [episode for group in groups for episode in group.episodes]
    return whitened([Example(e.turns, tuple(returns(e, gamma))) for e in episodes])


def reinforce_pp_baseline(groups: Sequence[Group]) -> list[Example]:
    """Each reward minus its group's mean, whitened over the step."""
    return whitened(dr_grpo(groups))


def gae(
    groups: Sequence[Group], *, gamma: Discount = 1.0, lam: Discount = 1.0, whiten: bool = True
) -> list[Example]:
    """Generalised advantage estimation (arXiv:1506.02438), with the critic's targets.

    It walks over sampled ids alone, so a tool's output is neither discounted nor valued.
    """
    examples = []
    for episode in (episode for group in groups for episode in group.episodes):
        values = [value for turn in episode.turns for value in turn.values or ()]
        if len(values) != episode.tokens:
            raise InputError("GAE needs a critic's values. Use algorithm=ppo, or set critic.model.")
        steps = zip(token_rewards(episode), values, [*values[1:], 0.0], strict=True)
        errors = [reward + gamma * following - value for reward, value, following in steps]
        advantages = _sums_to_end(errors, gamma * lam)
        targets = (advantage + value for advantage, value in zip(advantages, values, strict=True))
        examples.append(Example(episode.turns, tuple(advantages), tuple(targets)))
    return whitened(examples) if whiten else examples


def per_episode(
    groups: Sequence[Group], advantages: Callable[[Group], Sequence[float]]
) -> list[Example]:
    """Make examples from a function that gives one number for each of a group's episodes."""
    examples: list[Example] = []
    for group in groups:
        values = list(advantages(group)) if group.episodes else []
        if len(values) != len(group.episodes):
            raise InputError(
                f"The advantage function gave {len(values)} values for the {len(group.episodes)} "
                f"episodes of task {group.task.id!r}. Give one for each of group.rewards."
            )
        examples += map(Example.of, group.episodes, values)
    return examples


def centred(rewards: Sequence[float]) -> list[float]:
    """Rewards minus their mean. Rewards that differ only by rounding give exactly zero."""
    if _equal(min(rewards), max(rewards)):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def whitened(examples: Sequence[Example]) -> list[Example]:
    """With advantages of mean 0 and variance 1, over all of their tokens."""
    values = np.array([value for example in examples for value in example.advantages])
    if len(values) < 2 or _equal(values.min(), values.max()):
        return [replace(e, advantages=(0.0,) * len(e.advantages)) for e in examples]
    mean, spread = values.mean(), math.sqrt(values.var(ddof=1) + 1e-8)
    return [
        replace(e, advantages=tuple(((np.array(e.advantages) - mean) / spread).tolist()))
        for e in examples
    ]


def token_rewards(episode: Episode) -> list[float]:
    """The reward by sampled id: a step's on its turn's last, and the outcome on the very last."""
    assert episode.reward is not None
    rewards = list(episode.reward.per_token) or [0.0] * episode.tokens
    ends = accumulate(len(turn.sampled_ids) for turn in episode.turns)
    for turn, end in zip(episode.turns, ends, strict=True):
        rewards[end - 1] += turn.reward or 0.0
    rewards[-1] += episode.reward.value - sum(rewards)
    return rewards


def returns(episode: Episode, gamma: float = 1.0) -> list[float]:
    """For each sampled id, its own reward and the discounted ones after it."""
    return _sums_to_end(token_rewards(episode), gamma)


def _sums_to_end(values: Sequence[float], discount: float) -> list[float]:
    return list(accumulate(reversed(values), lambda later, value: value + discount * later))[::-1]


def _equal(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12)
