"""Batches in the endless order of the tasks, which are sampled ahead of their use."""

from collections import deque
from collections.abc import Callable

from callgrove.protocols import Rollout
from callgrove.records import Task
from callgrove.rollouts.collector import Batch
from callgrove.run.engine import Engine


class Stream:
    def __init__(self, engine: Engine, tasks_at: Callable[[int], list[Task]]) -> None:
        self._engine, self._tasks_at = engine, tasks_at
        self._started: deque[tuple[Batch, int]] = deque()

    def next(self, rollout: Rollout, first: int, ahead: int) -> tuple[Batch, int]:
        """The batch that begins at the place `first`, and the policy's version when it began."""
        size = self._engine.config.tasks_per_step
        while len(self._started) <= ahead:
            place = first + len(self._started) * size
            name = f"{place // size + 1}.1"
            batch = self._engine.collector.start(rollout, self._tasks_at(place), name)
            self._started.append((batch, self._engine.learners["policy"].version))
        return self._started.popleft()

    def close(self) -> None:
        for batch, _ in self._started:
            batch.groups.cancel()
