"""One advantage for a whole episode, from comparing it with its group."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from callgrove.advantages.parts import centred, per_episode, standardised, whitened, with_guides
from callgrove.records import Example, Group


def grpo(groups: Sequence[Group]) -> list[Example]:
    """Each reward's distance from its group's mean, in standard deviations (arXiv:2402.03300)."""
    return per_episode(groups, lambda group: standardised(group.rewards))


def none(groups: Sequence[Group]) -> list[Example]:
    """No advantage, for a loss that learns from a teacher alone."""
    return per_episode(groups, lambda group: [0.0] * len(group.episodes))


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


def reinforce_pp_baseline(groups: Sequence[Group]) -> list[Example]:
    """Each reward minus its group's mean, whitened over the step."""
    unguided = [replace(group, guide=None) for group in groups]
    return with_guides(groups, whitened(dr_grpo(unguided)))
