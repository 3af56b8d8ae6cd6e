"""Run a rollout on many tasks at once, and gather the episodes into groups."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

from callgrove.config import Config
from callgrove.errors import InputError, describe
from callgrove.protocols import RewardFunction, Rollout
from callgrove.records import Episode, Group, Task
from callgrove.rollouts.background import Background
from callgrove.rollouts.context import EpisodeContext, Policy, derive_seed
from callgrove.rollouts.scoring import Scorer, Sum, own_copy

T = TypeVar("T")
_RECENT_BATCHES = 5
_log = logging.getLogger(__name__)


class Collector:
    def __init__(
        self, policy: Policy, reward: RewardFunction | Sum, config: Config, background: Background
    ) -> None:
        self._policy, self._config, self._background = policy, config, background
        self._scorer = Scorer(reward, config.limits.reward_seconds)
        self._warn = cache(lambda message: _log.warning("%s", message))
        self._recent: deque[tuple[int, int]] = deque(maxlen=_RECENT_BATCHES - 1)
        self._reported: set[str] = set()

    def collect(
        self,
        rollout: Rollout,
        tasks: Sequence[Task],
        *,
        batch: str | None,
        poll: Callable[[int], None] = lambda done: None,
    ) -> list[Group]:
        """A group for each task. `batch` names a training batch; None evaluates.

        `poll` is called with the number of tasks done, and may raise to stop.
        """
        size = self._config.group_size if batch else self._config.eval.samples
        # One unlucky batch must not end a long run, so recent ones count too.
        recent = [*(self._recent if batch else ()), (0, len(tasks) * size)]
        failed_before, total = map(sum, zip(*recent, strict=True))
        done: list[Group] = []
        failures: list[tuple[Task, Episode]] = []

        async def one(place: int, task: Task) -> Group:
            jobs = (self._episode(rollout, task, batch, place, sample) for sample in range(size))
            episodes, given = zip(*await _all(jobs), strict=True)
            done.append(group := _group(task, await self._scorer.score(task, episodes, given)))
            failures.extend((task, episode) for episode in group.unscored)
            if (
                group.unscored
                and failed_before + len(failures) > self._config.limits.unscored * total
            ):
                raise InputError(
                    f"Over {self._config.limits.unscored:.0%} of the episodes could not be "
                    f"scored (limits.unscored). The first was of task {failures[0][0].id!r}:\n"
                    f"{failures[0][1].error}"
                )
            return group

        everything = _all(one(place, task) for place, task in enumerate(tasks))
        groups = self._background.wait(everything, lambda: poll(len(done)))
        if batch:
            self._recent.append((len(failures), len(tasks) * size))
        self._report(failures)
        return groups

    async def _episode(
        self, rollout: Rollout, task: Task, batch: str | None, place: int, sample: int
    ) -> tuple[Episode, object]:
        """The episode, not yet scored, and what its rollout returned."""
        config = self._config
        # Evaluation is the same whatever the run's seed and step, so that results pair up.
        seed = derive_seed(config.seed, batch, place, task.id) if batch else derive_seed(task.id)
        deadline = asyncio.timeout(config.limits.rollout_seconds)
        ctx = EpisodeContext(
            self._policy,
            config,
            training=bool(batch),
            seed=seed,
            sample=sample,
            deadline=deadline,
            warn=self._warn,
        )
        given = error = None
        try:
            async with deadline:
                given = await rollout(own_copy(task), ctx)
        except (Exception, SystemExit, asyncio.CancelledError) as failure:
            if (current := asyncio.current_task()) and current.cancelling():
                raise  # Cancelled by us, and not by something that the rollout awaited.
            late = f"It took over limits.rollout_seconds={config.limits.rollout_seconds:g}."
            error = f"The rollout failed: {late if deadline.expired() else describe(failure)}"
        if ctx.fault is not None:
            raise ctx.fault
        if error is None and not ctx.turns:
            error = "The rollout never called the model. It must `await ctx.chat(...)`."
        return ctx.episode(f"{batch or 'eval'}/{place}/{sample}", error), given

    def _report(self, failures: Sequence[tuple[Task, Episode]]) -> None:
        """Show each kind of failure once. Every one is counted and stored."""
        for task, episode in failures:
            kind = "".join(filter(str.isalpha, episode.error or ""))[:40]
            if kind not in self._reported:
                self._reported.add(kind)
                _log.warning("An episode of task %r is left out. %s", task.id, episode.error)


async def _all(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but when one fails the others are cancelled."""
    jobs = list(map(asyncio.create_task, work))
    try:
        return await asyncio.gather(*jobs)
    finally:
        for job in jobs:
            job.cancel()


def _group(task: Task, episodes: Sequence[Episode]) -> Group:
    scored = tuple(episode for episode in episodes if episode.reward is not None)
    return Group(task, scored, tuple(episode for episode in episodes if episode.reward is None))
