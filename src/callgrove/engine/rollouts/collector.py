"""Run a rollout on many tasks at once, and account for the episodes that fail."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from callgrove.config import Config
from callgrove.engine.rollouts.background import Background
from callgrove.engine.rollouts.pitfalls import kind_of
from callgrove.engine.rollouts.worker import (
    RolloutWorkers,
    episode_limit,
    group_size,
    repeats_exactly,
    samples_of,
)
from callgrove.errors import InputError
from callgrove.protocols import Rollout
from callgrove.records import Episode, Group, Task
from callgrove.rewards.shown_tools import as_evaluated
from callgrove.util.notices import WarnOnce

_RECENT_BATCHES = 5
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """The groups of a batch whose rollouts have been started."""

    groups: Sequence[Future[Group]]
    training: bool

    def cancel(self) -> None:
        for group in self.groups:
            group.cancel()


class Collector:
    def __init__(self, workers: RolloutWorkers, config: Config, background: Background) -> None:
        self._workers, self._config, self._background = workers, config, background
        self._recent: deque[tuple[int, int]] = deque(maxlen=_RECENT_BATCHES - 1)
        self._warn = WarnOnce(_log)
        self._slots = EpisodeSlots(config)

    def collect(
        self,
        rollout: Rollout,
        tasks: Sequence[Task],
        *,
        batch: str | None,
        poll: Callable[[int], None] = lambda done: None,
    ) -> list[Group]:
        """A group for each task. `batch` names a training batch; None evaluates."""
        return self.finish(self.start(rollout, tasks, batch), poll)

    def start(
        self,
        rollout: Rollout,
        tasks: Sequence[Task],
        name: str | None,
        positions: Sequence[int] | None = None,
    ) -> Batch:
        """Start a group for each task. A part of a step's batch comes with its `positions`."""
        size = len(tasks) if positions is None else self._config.tasks_per_step
        # One unlucky batch must not end a long run, so recent ones count too.
        recent = [*(self._recent if name else ()), (0, size * group_size(self._config, name))]
        failed_before, total = map(sum, zip(*recent, strict=True))
        run_group, limit = self._workers.with_rollout(rollout), self._config.limits.unscored
        episodes, all_started = len(samples_of(self._config, name)) or 1, asyncio.Event()
        failures: list[tuple[Task, Episode]] = []

        async def run(position: int, task: Task) -> Group:
            await all_started.wait()  # So that the sampler's first batch is always the same.
            async with self._slots.taken(episodes):
                group = await run_group(task, name, position)
            failures.extend((task, episode) for episode in group.unscored)
            if group.unscored and failed_before + len(failures) > limit * total:
                raise InputError(
                    f"Over {limit:.0%} of the episodes could not be scored (limits.unscored). The "
                    f"first was of task {failures[0][0].id!r}:\n{failures[0][1].error}"
                )
            return group

        async def begin() -> None:
            all_started.set()

        jobs = list(map(run, range(size) if positions is None else positions, tasks))
        # An evaluation may be too large to run at once, and tasks with equal tools share a prefix.
        order = sorted(range(len(jobs)), key=lambda at: "" if name else str(tasks[at].tools))
        started = {at: self._background.start(jobs[at]) for at in order}
        batch = Batch([started[at] for at in range(len(jobs))], training=bool(name))
        self._background.start(begin())
        return batch

    def first_finished(
        self, groups: Sequence[Future[Group]], count: int, due: int, poll: Callable[[int], None]
    ) -> list[int]:
        """Wait for `count` groups, which must include the first `due`. Gives their indices."""
        enough: Future[None] = Future()
        done: list[Future[Group]] = []

        def note(group: Future[Group]) -> None:
            done.append(group)
            with suppress(InvalidStateError):  # The wait is over.
                if group.cancelled():
                    enough.cancel()
                elif error := group.exception():
                    enough.set_exception(error)
                elif len(done) >= count and all(one.done() for one in groups[:due]):
                    enough.set_result(None)

        for group in groups:
            group.add_done_callback(note)
        if count:
            self._background.wait(enough, lambda: poll(len(done)))
        return [index for index, group in enumerate(groups) if group.done()][:count]

    def finish(self, batch: Batch, poll: Callable[[int], None]) -> list[Group]:
        """Wait for every group. `poll` gets the number that are done, and may raise to stop."""
        try:
            self.first_finished(batch.groups, len(batch.groups), 0, poll)
            groups = [group.result() for group in batch.groups]
        finally:
            batch.cancel()
        failures = [(group.task, episode) for group in groups for episode in group.unscored]
        if batch.training:
            self._recent.append((len(failures), len(groups) * group_size(self._config, "train")))
        else:
            groups = [replace(g, episodes=tuple(map(as_evaluated, g.episodes))) for g in groups]
        for task, episode in failures:  # Every one is counted and stored.
            message = f"An episode of task {task.id!r} is unscored. {episode.error}"
            self._warn(message, kind_of(episode.error or ""))
        return groups


class EpisodeSlots:
    """Limits how many episodes run at once. Groups get slots in the order in which they ask.

    A group takes all that it needs at once and asks for no more, so none can wait for another
    that waits for it. One that is larger than the limit takes every slot.
    """

    def __init__(self, config: Config) -> None:
        self._limit = self._free = episode_limit(config)
        self._in_use = 0
        self._queue, self._freed = asyncio.Lock(), asyncio.Event()
        self._in_waves = repeats_exactly(config)

    @asynccontextmanager
    async def taken(self, episodes: int) -> AsyncIterator[None]:
        count = min(episodes, self._limit)
        async with self._queue:
            while self._free < count:
                self._freed.clear()
                await self._freed.wait()
            self._free -= count
            self._in_use += count
        try:
            yield
        finally:
            self._in_use -= count
            if not (self._in_waves and self._in_use):
                self._free = self._limit - self._in_use
                self._freed.set()
