"""What advantage functions are made of."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import Annotated

import numpy as np
from pydantic import Field

from callgrove.errors import InputError
from callgrove.records import Episode, Example, Group, Turn

Discount = Annotated[float, Field(ge=0, le=1)]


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
    if equal(min(rewards), max(rewards)):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardised(rewards: Sequence[float], epsilon: float = 1e-6) -> list[float]:
    """Centred, and divided by their unbiased standard deviation."""
    spread = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [value / (spread + epsilon) for value in centred(rewards)]


def whitened(examples: Sequence[Example]) -> list[Example]:
    """With advantages of mean 0 and variance 1, over all of their tokens."""
    values = np.array([value for example in examples for value in example.advantages])
    if len(values) < 2 or equal(values.min(), values.max()):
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
    return sums_to_end(token_rewards(episode), gamma)


def turn_rewards(episode: Episode) -> list[float]:
    rewards = iter(token_rewards(episode))
    return [sum(islice(rewards, len(turn.sampled_ids))) for turn in episode.turns]


def critic_values(turn: Turn) -> tuple[float, ...]:
    if turn.values is None:
        raise InputError("GAE needs a critic's values. Use algorithm=ppo, or set critic.model.")
    return turn.values


def temporal_advantages(
    rewards: Sequence[float], values: Sequence[float], gamma: float, lam: float
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """GAE's advantages and value targets. Nothing follows the end, even one that was cut off."""
    steps = zip(rewards, values, [*values[1:], 0.0], strict=True)
    errors = [reward + gamma * following - value for reward, value, following in steps]
    advantages = sums_to_end(errors, gamma * lam)
    return tuple(advantages), tuple(a + value for a, value in zip(advantages, values, strict=True))


def sums_to_end(values: Sequence[float], discount: float) -> list[float]:
    return list(accumulate(reversed(values), lambda later, value: value + discount * later))[::-1]


def equal(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12)
