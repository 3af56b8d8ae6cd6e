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
        self._started: deque[tuple[Batch, dict[str, int]]] = deque()
        self.oldest_versions: dict[str, int] = {}
        """Each policy's, when the first batch of the last step began."""

    def for_step(self, rollout: Rollout, journal: Journal) -> Iterator[Batch]:
        """As many as the step in hand asks for."""
        config, current = self._engine.config, journal.current
        ahead = min(config.staleness, config.steps - journal.step - 1)
        self._start(rollout, current.tasks_taken, ahead)
        self.oldest_versions = self._started[0][1]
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
            learners = self._engine.learners.items()
            self._started.append((batch, {name: one.version for name, one in learners}))
