"""Building blocks of advantage functions: centring, standardising and whitening."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from callgrove.errors import InputError
from callgrove.records import Example, Group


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
    """Add an example for each guide, in the place of any that it has.

    A guide weighs as much as if every sample of its group had said the same, with an advantage of
    1. As one more episode in the group's comparison, it was learned much more slowly.
    """
    guides = {id(g.guide): (g.guide, max(1, len(g.episodes))) for g in groups if g.guide}
    added = [
        Example.of(replace(guide, turns=tuple(t for t in guide.trained_turns if t.given)), weight)
        for guide, weight in guides.values()
    ]
    known = {id(example.turns[0]) for example in added}
    return [e for e in examples if not e.turns or id(e.turns[0]) not in known] + added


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
