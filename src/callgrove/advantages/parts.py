"""Building blocks of advantage functions: centring, standardising and whitening."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from callgrove.errors import InputError
from callgrove.records import MAIN, Episode, Example, Group


def per_episode(
    groups: Sequence[Group], advantages: Callable[[Group], Sequence[float]]
) -> list[Example]:
    """Make examples from a function that gives one number for each of a group's episodes.

    Any guides are added.
    """
    examples: list[Example] = []
    for group in groups:
        values = list(advantages(group)) if group.episodes else []
        if len(values) != len(group.episodes):
            raise InputError(
                f"The advantage function gave {len(values)} values for the {len(group.episodes)} "
                f"episodes of task {group.task.id!r}. Give one for each of group.rewards."
            )
        examples += map(Example.of, group.episodes, values)
    return with_guides(groups, examples)


def with_guides(groups: Sequence[Group], examples: Sequence[Example]) -> list[Example]:
    """Have each guided group learn its guide alone. Doing so twice changes nothing.

    The guide weighs as if every sample had said the same with an advantage of 1. The samples get
    none: learning from their differences too gave a worse model, and took longer.
    """
    guided = [(group, group.guide) for group in groups if group.guide]
    guides = {
        id(guide): Example.of(_given_part(guide), max(1, len(group.episodes)))
        for group, guide in guided
    }
    known = {id(turn) for example in guides.values() for turn in example.turns}
    # Scoring makes new turns, which keep the very tuple of sampled ids.
    turns = (turn for group, _ in guided for e in group.episodes for turn in e.turns)
    wrong = {id(turn.sampled_ids) for turn in turns if turn.policy == MAIN}
    return [
        replace(example, advantages=(0.0,) * example.tokens)
        if any(id(turn.sampled_ids) in wrong for turn in example.turns)
        else example
        for example in examples
        if known.isdisjoint(map(id, example.turns))
    ] + list(guides.values())


def _given_part(guide: Episode) -> Episode:
    return replace(guide, turns=tuple(turn for turn in guide.trained_turns if turn.given))


def centred(rewards: Sequence[float]) -> list[float]:
    """Rewards minus their mean. Rewards that differ only by rounding give exactly zero."""
    if equal(min(rewards), max(rewards)):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardised(rewards: Sequence[float], epsilon: float = 1e-6) -> list[float]:
    """Rewards minus their mean, divided by their unbiased standard deviation."""
    spread = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [value / (spread + epsilon) for value in centred(rewards)]


def whitened(examples: Sequence[Example]) -> list[Example]:
    """The examples with advantages of mean 0 and variance 1, over all of their tokens."""
    values = np.array([value for example in examples for value in example.advantages])
    if len(values) < 2 or equal(values.min(), values.max()):
        return [replace(e, advantages=(0.0,) * len(e.advantages)) for e in examples]
    mean, spread = values.mean(), math.sqrt(values.var(ddof=1) + 1e-8)
    return [
        replace(e, advantages=tuple(((np.array(e.advantages) - mean) / spread).tolist()))
        for e in examples
    ]


def equal(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12)
