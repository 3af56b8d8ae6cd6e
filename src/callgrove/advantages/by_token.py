"""An advantage for each sampled id, from the rewards that follow it."""

from collections.abc import Sequence

from callgrove.advantages.parts import (
    Discount,
    critic_values,
    equal,
    returns,
    temporal_advantages,
    token_rewards,
    whitened,
)
from callgrove.errors import InputError
from callgrove.records import Example, Group


def remax(groups: Sequence[Group]) -> list[Example]:
    """The rewards still to come, minus the greedy episode's reward (arXiv:2310.10505)."""
    examples = []
    for group in groups:
        if not group.baseline and not group.unscored:
            raise InputError("ReMax needs greedy episodes. Set sampling.baseline=true.")
        if group.baseline and group.baseline.reward:  # Unscored is not a baseline of 0.
            greedy = group.baseline.reward.value
            for episode in group.episodes:
                gains = (0.0 if equal(g, greedy) else g - greedy for g in returns(episode))
                examples.append(Example(episode.turns, tuple(gains)))
    return examples


def reinforce_pp(groups: Sequence[Group], *, gamma: Discount = 1.0) -> list[Example]:
    """The rewards still to come, whitened over the step (REINFORCE++, arXiv:2501.03262)."""
    episodes = [episode for group in groups for episode in group.episodes]
    return whitened([Example(e.turns, tuple(returns(e, gamma))) for e in episodes])


def gae(
    groups: Sequence[Group], *, gamma: Discount = 1.0, lam: Discount = 1.0, whiten: bool = True
) -> list[Example]:
    """Generalised advantage estimation (arXiv:1506.02438), with the critic's targets.

    It walks over sampled ids alone, so a tool's output is neither discounted nor valued.
    """
    examples = []
    for episode in (episode for group in groups for episode in group.episodes):
        values = [value for turn in episode.turns for value in critic_values(turn)]
        advantages, targets = temporal_advantages(token_rewards(episode), values, gamma, lam)
        examples.append(Example(episode.turns, advantages, targets))
    return whitened(examples) if whiten else examples
