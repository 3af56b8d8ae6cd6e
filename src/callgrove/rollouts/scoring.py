"""Call a reward function, and check what it gives."""

import asyncio
import inspect
import math
from dataclasses import replace
from typing import Any

import numpy as np

from callgrove.errors import InputError, describe
from callgrove.protocols import RewardFunction
from callgrove.records import Episode, Reward, Task
from callgrove.rollouts.background import in_thread


class Scorer:
    def __init__(self, reward: RewardFunction, seconds: float) -> None:
        self._reward, self._seconds = reward, seconds
        self._one_at_a_time = asyncio.Lock()

    async def score(self, task: Task, episode: Episode, given: object = None) -> Episode:
        """The episode with its reward, or with the reason that it has none."""
        try:
            reward = as_reward(await self._call(task, episode) if given is None else given)
        except (Exception, SystemExit) as error:
            return replace(episode, error=f"The reward failed: {describe(error)}")
        if reward is None:
            return replace(episode, error="The reward gave None.")
        steps = sum(turn.reward or 0.0 for turn in episode.turns)
        return replace(episode, reward=replace(reward, value=reward.value + steps))

    async def _call(self, task: Task, episode: Episode) -> object:
        if inspect.iscoroutinefunction(self._reward):
            result = self._reward(task, episode)
        else:
            # Off the loop so that it can time out; in turn so that it need not be thread-safe.
            async with self._one_at_a_time:
                result = await self._in_time(in_thread(lambda: self._reward(task, episode)))
        return await self._in_time(result) if inspect.isawaitable(result) else result

    async def _in_time(self, result: Any) -> Any:
        try:
            async with asyncio.timeout(self._seconds) as deadline:
                return await result
        except TimeoutError:
            if not deadline.expired():
                raise
            raise InputError(
                f"It took over limits.reward_seconds={self._seconds:g}. Raise the limit, or wrap "
                "a checker that can hang in callgrove.rewards.killable."
            ) from None


def as_reward(result: object) -> Reward | None:
    if result is None:
        return None
    if not isinstance(result, Reward):
        value = _plain(result)
        result = Reward(value, value if isinstance(value, bool) else None)
    correct = _plain(result.correct)
    if correct not in (None, True, False):
        raise InputError(f"It gave correct={correct!r}. Give True, False or None.")
    parts = {str(name): _finite(part) for name, part in result.parts.items()}
    return Reward(_finite(result.value), None if correct is None else bool(correct), parts)


def _plain(value: Any) -> Any:
    """A numpy or torch scalar as a Python one."""
    return (
        value.item() if isinstance(value, np.generic) or getattr(value, "ndim", 1) == 0 else value
    )


def _finite(value: Any) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise InputError(f"It gave {value!r}. Give a finite number, a bool, a Reward or None.")
    return float(value)
