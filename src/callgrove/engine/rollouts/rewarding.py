"""Call a reward function, or each of a weighted sum, and check what it gives."""

import asyncio
import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from callgrove.engine.rollouts import reward_components
from callgrove.engine.rollouts.reward_components import Outcome
from callgrove.errors import InputError
from callgrove.protocols import RewardFunction
from callgrove.records import Episode, Reward, Task
from callgrove.rewards.peers import PeerReward
from callgrove.util.deadlines import within
from callgrove.util.threads import in_thread
from callgrove.util.tracebacks import describe


@dataclass(frozen=True)
class Sum:
    """A weighted sum of reward functions, each by its name."""

    components: Mapping[str, tuple[RewardFunction, float]]


def functions_in(reward: RewardFunction | Sum) -> list[RewardFunction]:
    return [one for one, _ in reward.components.values()] if isinstance(reward, Sum) else [reward]


@runtime_checkable
class LoadsModel(Protocol):
    def load_model(self) -> object: ...


class Scorer:
    def __init__(self, reward: RewardFunction | Sum, seconds: float) -> None:
        self._reward, self._seconds = reward, seconds
        self._one_at_a_time = asyncio.Lock()
        # Reward models load here, so that loading does not count against a deadline.
        functions: list[object] = [*functions_in(reward)]
        self.compares = any(map(_is_for_groups, functions_in(reward)))
        """Whether the reward is given a group's episodes together."""
        self._models = [f.load_model() for f in functions if isinstance(f, LoadsModel)]

    async def score(
        self, task: Task, episodes: Sequence[Episode], returned: Sequence[object] = ()
    ) -> list[Episode]:
        """Each of a task's episodes with its reward, or with the reason that it has none.

        A rollout that `returned` a reward of its own bypasses the reward function.
        """
        pairs = list(zip(episodes, returned or [None] * len(episodes), strict=True))
        waiting = [episode for episode, value in pairs if value is None and not episode.error]
        outcomes = iter(await self._outcomes(self._reward, task, waiting) if waiting else ())
        return [
            episode
            if episode.error
            else _scored(episode, next(outcomes) if value is None else _checked(value))
            for episode, value in pairs
        ]

    async def _outcomes(
        self, reward: RewardFunction | Sum, task: Task, episodes: list[Episode]
    ) -> list[Outcome]:
        if isinstance(reward, Sum):
            jobs = (self._outcomes(function, task, episodes) for function in functions_in(reward))
            by_episode = zip(*await asyncio.gather(*jobs), strict=True)
            return [reward_components.weighted_sum(reward.components, one) for one in by_episode]
        if not _is_for_groups(reward):
            calls = (self._call(reward, task, episode, self._seconds) for episode in episodes)
            return list(map(_checked, await asyncio.gather(*calls)))
        results = await self._call(reward, task, list(episodes), self._seconds * len(episodes))
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(episodes):
            wrong = InputError(f"It gave {results!r} for {len(episodes)} episodes. Give one each.")
            return [results if isinstance(results, BaseException) else wrong] * len(episodes)
        return list(map(_checked, results))

    async def _call(self, reward: RewardFunction, task: Task, subject: Any, seconds: float) -> Any:
        """Gives what the function returns, or the exception that it raises."""
        try:
            if inspect.iscoroutinefunction(reward):
                result = reward(own_copy(task), subject)
            else:
                # Off the loop so that it can time out; in turn so that it need not be thread-safe.
                async with self._one_at_a_time:
                    work = in_thread(lambda: reward(own_copy(task), subject))
                    result = await self._in_time(work, seconds)
            return await self._in_time(result, seconds) if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            return error

    async def _in_time(self, result: Any, seconds: float) -> Any:
        too_late = InputError(
            f"It took over limits.reward_seconds={self._seconds:g}. Raise the limit, or wrap "
            "a checker that can hang in callgrove.rewards.killable."
        )
        return await within(seconds, result, too_late)


def own_copy(task: Task) -> Task:
    """Copy a task, so that what a rollout or a reward changes does not reach other episodes."""
    # A catalogue is too large to copy for each episode, so only the list of tools is new.
    messages, answer, extra = copy.deepcopy((list(task.messages), task.answer, task.extra))
    return replace(task, messages=messages, tools=list(task.tools), answer=answer, extra=extra)


def _is_for_groups(reward: RewardFunction) -> bool:
    if isinstance(reward, PeerReward):
        return reward.for_groups
    return list(inspect.signature(reward).parameters)[1:2] == ["episodes"]


def _scored(episode: Episode, outcome: Outcome) -> Episode:
    if outcome is None:
        return replace(episode, error="The reward gave None.")
    if isinstance(outcome, BaseException):
        return replace(episode, error=f"The reward failed: {describe(outcome)}")
    try:
        if outcome.per_token and len(outcome.per_token) != episode.tokens:
            raise reward_components.wrong_length(len(outcome.per_token), episode.tokens)
        by_role = reward_components.role_totals(episode, outcome) if outcome.by_role else {}
    except InputError as error:
        return _scored(episode, error)
    further = sum(turn.reward or 0.0 for turn in episode.turns) + sum(outcome.per_token)
    return replace(episode, reward=replace(outcome, value=outcome.value + further, by_role=by_role))


def _checked(result: object) -> Outcome:
    if result is None or isinstance(result, BaseException):
        return result
    try:
        if not isinstance(result, Reward):
            value = _plain(result)
            result = Reward(value, value if isinstance(value, bool) else None)
        correct = _plain(result.correct)
        if correct not in (None, True, False):
            raise InputError(f"It gave correct={correct!r}. Give True, False or None.")
        parts = {str(name): _finite(part) for name, part in result.parts.items()}
        correct = None if correct is None else bool(correct)
        by_role = {str(role): _finite(value) for role, value in result.by_role.items()}
        dense = tuple(map(_finite, result.per_token))
        return Reward(_finite(result.value), correct, parts, dense, by_role)
    except Exception as error:
        return error


def _plain(value: Any) -> Any:
    """A numpy or torch scalar as a Python one."""
    is_scalar = isinstance(value, np.generic) or getattr(value, "ndim", 1) == 0
    return value.item() if is_scalar else value


def _finite(value: Any) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise InputError(f"It gave {value!r}. Give a finite number, a bool, a Reward or None.")
    return float(value)
