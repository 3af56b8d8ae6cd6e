"""Where an RL run's batches come from: rollouts on the endless, seeded order of its tasks.

A place is an index into that order. It gives a group its task and its seeds, whichever step takes
it. `offline.OfflineSource` takes this one's place for algorithms that learn from a dataset.
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import chain, count, groupby, islice

from callgrove.engine.rollouts.collector import Batch
from callgrove.protocols import Rollout
from callgrove.records import Evaluation, Group, Task
from callgrove.runs.metrics import prefix_of
from callgrove.training.engine import Engine
from callgrove.training.evaluation import evaluate
from callgrove.training.progress import progress
from callgrove.training.setup.prepare import Setup
from callgrove.training.step_log import StepState

CheckStop = Callable[[], None]


class RolloutSource:
    def __init__(self, engine: Engine, setup: Setup) -> None:
        self._engine, self._setup, config = engine, setup, engine.config
        self.epochs, self._size = config.epochs, config.tasks_per_step
        # `staleness` allows a group to wait behind so many others. Partial rollouts spend half of
        # that on sampling ahead, and keep half for the later groups that overtake a slow one.
        allowed = config.staleness * self._size
        self._prefetch = math.ceil(allowed / 2) if config.partial_rollouts else allowed
        self._max_delay = allowed - self._prefetch
        self._started: dict[int, tuple[Future[Group], dict[str, int]]] = {}
        """By place: each group, and each policy's version when it was started."""

    def next_groups(self, rollout: Rollout, step: StepState, check_stop: CheckStop) -> list[Group]:
        """Sample and score the next `tasks_per_step` groups, and start those of later steps."""
        # Nothing is started that the remaining steps have no room for.
        ahead = max(0, min(self._prefetch, (self._engine.config.steps - step.number) * self._size))
        waiting = list(islice(chain(step.carried, count(step.tasks_taken)), self._size + ahead))
        self._start(rollout, [place for place in waiting if place not in self._started], step)
        taken = self._places_to_take(waiting, step, check_stop)
        step.tasks_taken = max(step.tasks_taken, taken[-1] + 1)
        left = sorted({*step.carried, *waiting} - set(taken))
        step.carried = tuple(place for place in left if place < step.tasks_taken)
        groups, versions = zip(*map(self._started.pop, taken), strict=True)
        for name, version in versions[0].items():  # The lowest place was started first.
            step.oldest_versions[name] = min(version, step.oldest_versions.get(name, version))
        finished = self._wait_for(Batch(groups, training=True), step, check_stop)
        step.curriculum.note(taken, finished, self._engine.config.filter.solved)
        return finished

    def collect(
        self, rollout: Rollout, tasks: Sequence[Task], step: StepState, check_stop: CheckStop
    ) -> list[Group]:
        batch = self._engine.collector.start(rollout, tasks, f"{step.number}.{step.batches}")
        return self._wait_for(batch, step, check_stop)

    def publish(self, models: Sequence[str]) -> dict[str, float]:
        """Send the new weights of these policies to their samplers, and give the time of each."""
        times = {}
        for name in filter(self._engine.learners.__contains__, models):
            started = time.perf_counter()
            self._engine.publish(name)
            times[f"{prefix_of(name)}time/weights"] = time.perf_counter() - started
        return times

    def evaluate(
        self, rollout: Rollout, tasks: Sequence[Task], check_stop: CheckStop
    ) -> tuple[Evaluation, list[Group]]:
        return evaluate(self._engine.collector, rollout, tasks, check_stop)

    def cancel(self) -> None:
        """Drop the groups that were started for later steps."""
        while self._started:
            self._started.popitem()[1][0].cancel()

    def _places_to_take(self, waiting: list[int], step: StepState, check: CheckStop) -> list[int]:
        """Take the groups that cannot wait for another batch, and then the oldest finished ones."""
        used = step.tasks_taken - len(step.carried)
        due = sum(place < used + self._size - self._max_delay for place in waiting[: self._size])
        if due == self._size or len(waiting) == self._size:
            return waiting[: self._size]
        groups, collector = [self._started[place][0] for place in waiting], self._engine.collector
        with step.timing("time/rollouts"):
            first = collector.first_finished(groups, self._size, due, lambda done: check())
        return [waiting[number] for number in first]

    def _start(self, rollout: Rollout, places: Sequence[int], step: StepState) -> None:
        versions = {name: learner.version for name, learner in self._engine.learners.items()}
        for number, neighbours in groupby(places, key=lambda place: place // self._size):
            part = list(neighbours)
            tasks, within = (
                [self._draw(place, step) for place in part],
                [p % self._size for p in part],
            )
            batch = self._engine.collector.start(rollout, tasks, f"{number + 1}.1", within)
            for place, group in zip(part, batch.groups, strict=True):
                self._started[place] = group, versions

    def _draw(self, place: int, step: StepState) -> Task:
        def task_at(draw: int) -> Task:
            return self._setup.tasks_at([place], step.metrics, draw)[0]

        config = self._engine.config
        return step.curriculum.draw(place, task_at, config.filter.solved, config.seed)

    def _wait_for(self, batch: Batch, step: StepState, check_stop: CheckStop) -> list[Group]:
        sampling = progress(f"Sampling step {step.number}", len(batch.groups), announce=False)
        with step.timing("time/rollouts"), self._engine.checking(check_stop), sampling as advance:

            def poll(done: int) -> None:
                advance(done)
                check_stop()

            groups = self._engine.collector.finish(batch, poll)
        step.groups += groups
        return groups
