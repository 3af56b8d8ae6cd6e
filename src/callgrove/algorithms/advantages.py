"""Who gets credit. An advantage function turns a step's groups into examples."""

import math
import statistics
from collections.abc import Callable, Sequence

from callgrove.errors import InputError
from callgrove.records import Example, Group

__all__ = ["centred", "grpo", "per_episode"]


def grpo(groups: Sequence[Group]) -> list[Example]:
    """Each reward's distance from its group's mean, in standard deviations (arXiv:2402.03300)."""

    def standardised(group: Group) -> list[float]:
        spread = statistics.stdev(group.rewards) if len(group.rewards) > 1 else 0.0
        return [value / (spread + 1e-6) for value in centred(group.rewards)]

    return per_episode(groups, standardised)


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
    if math.isclose(min(rewards), max(rewards), rel_tol=1e-6, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]
