"""Warnings about a rollout that runs, but probably does not do what its author meant."""

from collections.abc import Callable

from callgrove import rewards
from callgrove.records import Episode, images_in

_DEFAULT_REWARDS = (rewards.calls, rewards.calls_if_expected, rewards.gsm8k, rewards.math)
"""A run picks one when none is named, and stores it in its config, so these show no one's wish."""


def warn_if_image_unshown(episode: Episode, warn: Callable[[str], None]) -> None:
    if episode.turns and not any(images_in(turn.added_messages) for turn in episode.turns):
        warn(
            "A task has an image or a sound that its rollout never showed to the model. Pass "
            "task.messages to ctx.chat whole, or send it to the endpoint as base64."
        )


def warn_if_reward_unused(episode: Episode, reward: object, warn: Callable[[str], None]) -> None:
    # `rollout.failure` is meant to take the reward's place.
    if episode.ended != "failed" and all(reward is not usual for usual in _DEFAULT_REWARDS):
        warn(
            "A rollout returned its own reward, so the `reward` setting is not used for its "
            "episodes. Remove the setting, or have the rollout return None or await ctx.score."
        )


def kind_of(error: str) -> str:
    """Errors that differ only in their numbers or their later words are shown once."""
    return "".join(filter(str.isalpha, error))[:40]
