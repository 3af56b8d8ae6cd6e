"""Batches in the endless order of the tasks, which are sampled ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterator

from callgrove.protocols import Rollout
from callgrove.records import Task
from callgrove.rollouts.collector import Batch
from callgrove.run.engine import Engine
from callgrove.run.journal import Journal


class Stream:
    def __init__(self, engine: Engine, tasks_at: Callable[[int], list[Task]]) -> None:
        self._engine, self._tasks_at = engine, tasks_at
        self._started: deque[tuple[Batch, int]] = deque()
        self.oldest_version = 0
        """The policy's, when the first batch of the last step began."""

    def for_step(self, rollout: Rollout, journal: Journal) -> Iterator[Batch]:
        """As many as the step in hand asks for."""
        config, current = self._engine.config, journal.current
        ahead = min(config.staleness, config.steps - journal.step - 1)
        self._start(rollout, current.tasks_taken, ahead)
        self.oldest_version = self._started[0][1]
        while True:
            current.tasks_taken += config.tasks_per_step
            yield self._started.popleft()[0]
            self._start(rollout, current.tasks_taken, ahead)

    def close(self) -> None:
        for batch, _ in self._started:
            batch.groups.cancel()

    def _start(self, rollout: Rollout, first: int, ahead: int) -> None:
        """The batch that begins at the place `first`, and so many after it."""
        size = self._engine.config.tasks_per_step
        while len(self._started) <= ahead:
            place = first + len(self._started) * size
            name = f"{place // size + 1}.1"
            batch = self._engine.collector.start(rollout, self._tasks_at(place), name)
            self._started.append((batch, self._engine.learners["policy"].version))
