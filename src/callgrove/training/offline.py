"""The source of batches for SFT, DPO and reward models, which learn from a dataset's replies."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from callgrove.advantages import with_guides
from callgrove.data.recordings import tasks_in
from callgrove.envs import single_turn
from callgrove.errors import InputError
from callgrove.protocols import Loss, Rollout, ValueInputs
from callgrove.records import Evaluation, Example, Group, Task
from callgrove.rewards.function_calls import calls_in
from callgrove.training.engine import Engine
from callgrove.training.evaluation import check_some, evaluate, wilson
from callgrove.training.progress import progress
from callgrove.training.reference_cache import with_reference
from callgrove.training.setup.functions import name_of
from callgrove.training.setup.offline_examples import OfflineExamples
from callgrove.training.setup.prepare import Setup
from callgrove.training.sources import CheckStop, RolloutSource
from callgrove.training.step_log import StepState
from callgrove.training.updater import uses_reference, with_turns

REFERENCE_FILE = "reference.sqlite"
_MEASURED_AT_ONCE = 32


class OfflineSource:
    epochs = 1
    """The `epochs` setting counts passes over the data, and not updates on one batch."""

    def __init__(
        self, examples: OfflineExamples, engine: Engine, loss: Loss, cache: Path | None = None
    ) -> None:
        self._of, self._engine, self._loss, self._cache = examples.of, engine, loss, cache
        self._config, self._learner = engine.config, engine.learners.get("policy")
        self._reference = self._learner if uses_reference(self._config, loss) else None
        """The learner, if the loss needs its reference's log-probabilities."""

    def publish(self, models: Sequence[str]) -> dict[str, float]:
        return {}  # The sampler is used only by `evaluate`, which publishes for itself.

    def cancel(self) -> None:
        """Nothing is started ahead of its step."""

    def examples(self, tasks: Sequence[Task]) -> list[Example]:
        return self._with_reference(list(map(self._of, tasks)))

    def next_examples(self, setup: Setup, step: StepState, check: CheckStop) -> list[Example]:
        places = step.take_places(self._config.tasks_per_step)
        return self.examples(setup.tasks_at(places, step.metrics))

    def cache_reference(self, setup: Setup, done: int, check_stop: Callable[[], None]) -> None:
        """Run while the policy still is the reference, so that no second model is ever loaded."""
        if not self._reference or self._reference.version:
            return
        size, seen = self._config.tasks_per_step, set[str]()
        starts = range(done * size, self._config.steps * size, size)
        with progress("Computing the reference's log-probabilities", len(starts)) as advance:
            for number, start in enumerate(starts, 1):
                tasks = setup.tasks_at(range(start, start + size), [])
                self.examples([task for task in tasks if task.id not in seen])
                seen.update(task.id for task in tasks)
                advance(number)
                check_stop()

    def evaluate(
        self, rollout: Rollout, rows: Sequence[Task], check_stop: Callable[[], None] = lambda: None
    ) -> tuple[Evaluation, list[Group]]:
        """The held-out loss. SFT also samples the tasks that its reward can judge."""
        check_some(rows)
        if self._engine.trainable:
            self._engine.publish()
        measured, count = self._measure(rows, check_stop)
        if asked := self._to_sample(rollout, rows):
            evaluation, groups = evaluate(self._engine.collector, rollout, asked, check_stop)
            return replace(evaluation, measured={**evaluation.measured, **measured}), groups
        if not count:
            raise InputError(
                "No held-out row has a reply to compare with, or calls to expect. Add answers, or "
                "name a reward that needs none."
            )
        accuracy = measured.pop("accuracy", None)
        interval = None if accuracy is None else wilson(accuracy, count)
        return Evaluation(accuracy, None, count, interval, 0, measured=measured), []

    def _with_reference(self, examples: list[Example]) -> list[Example]:
        if not self._reference:
            return examples
        turns = [turn for example in examples for turn in example.turns]
        return with_turns(examples, with_reference(self._reference, turns, self._cache))

    def _to_sample(self, rollout: Rollout, rows: Sequence[Task]) -> list[Task]:
        if self._config.on_pairs or not self._config.samples:
            return []
        tasks = [task for row in rows for task in tasks_in(row)]
        if rollout is single_turn and name_of("reward", self._config.reward.use) == "calls":
            return [task for task in tasks if calls_in(task.answer) is not None]
        return tasks

    def _measure(
        self, rows: Sequence[Task], check_stop: Callable[[], None]
    ) -> tuple[dict[str, float], int]:
        """The mean of the loss and of each metric, and how many examples there were."""
        scalar = self._config.algorithm == "reward_model"
        loss = partial(_with_moments, self._loss) if scalar else self._loss
        series: dict[str, list[tuple[float, int]]] = defaultdict(list)
        count = 0
        with progress(f"Measuring the loss on {len(rows)} rows", len(rows)) as advance:
            for start in range(0, len(rows), _MEASURED_AT_ONCE):
                examples = self._usable(rows[start : start + _MEASURED_AT_ONCE])
                if examples and self._learner:
                    count += len(examples)
                    weight = sum(1 if self._config.on_pairs else e.tokens for e in examples)
                    for key, value in self._learner.measure(examples, loss).items():
                        series[key].append((value, weight))
                advance(start + _MEASURED_AT_ONCE)
                check_stop()
        series.pop("tokens/computed", None)
        means = {key: fmean(*zip(*parts, strict=True)) for key, parts in series.items()}
        if "score/square" in means:
            variance = means.pop("score/square") - means["score/mean"] ** 2
            means["score/std"] = math.sqrt(max(0.0, variance) * 2 * count / (2 * count - 1))
        return means, count

    def _usable(self, rows: Sequence[Task]) -> list[Example]:
        """Pairs were checked when they were read. A task for SFT's evaluation may have no reply."""
        if self._config.on_pairs:
            return self.examples(rows)
        examples = []
        for row in rows:
            with suppress(InputError):
                examples.append(self._of(row))
        return self._with_reference(examples)


class PlayedSource(RolloutSource):
    """SFT that follows a rollout: it learns each task's guide, in the prompts that it had there."""

    def __init__(self, engine: Engine, setup: Setup) -> None:
        super().__init__(engine, setup)
        self.epochs = OfflineSource.epochs

    def cache_reference(self, setup: Setup, done: int, check_stop: Callable[[], None]) -> None:
        """The examples are not known before they are played."""

    def next_examples(self, setup: Setup, step: StepState, check: CheckStop) -> list[Example]:
        return with_guides(self.next_groups(setup.functions["rollout"], step, check), [])


def _with_moments(loss: Loss, inputs: ValueInputs) -> tuple[Any, Mapping[str, Any]]:
    output = loss(inputs)
    values, metrics = output if isinstance(output, tuple) else (output, {})
    return values, {**metrics, "score/mean": inputs.values, "score/square": inputs.values.square()}
