"""Penalties for long replies, to be summed with another reward.

Neither pays for being shorter than it asks, which would make saying nothing the best reply.
"""

from callgrove.config import Count, CountOrZero
from callgrove.errors import InputError
from callgrove.records import Episode, Task


def length(task: Task, episode: Episode, *, free: CountOrZero, limit: Count) -> float:
    """0 up to `free` sampled tokens, falling to -1 at `limit` (DAPO, arXiv:2503.14476, eq. 13).

    It is a budget for the whole episode, where `shaping.overlong` guards the limit of one reply.
    """
    if limit <= free:
        raise InputError(f"The reward `length` needs limit > free, but has {limit=} and {free=}.")
    if not episode.tokens:
        raise InputError("The reward `length` counts sampled tokens, and this reply has none.")
    return max(-1.0, min(0.0, (free - episode.tokens) / (limit - free)))


def truncated(task: Task, episode: Episode) -> float:
    """-1 if `sampling.max_tokens` cut a reply off, and otherwise 0."""
    return -1.0 if any(turn.finish_reason == "length" for turn in episode.turns) else 0.0
