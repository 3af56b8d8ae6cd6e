"""What a step gathers as it goes, and how that is written to the run's folder and shown."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from callgrove.config import Config
from callgrove.errors import InputError, suggest
from callgrove.records import Evaluation, Example, Group
from callgrove.runs.checkpoints import Progress
from callgrove.runs.findings.watch import Watch
from callgrove.runs.folder import RunFolder
from callgrove.runs.loggers import Loggers
from callgrove.runs.metrics import combine, describe_environments, describe_groups
from callgrove.runs.ranking import figures_of
from callgrove.training import console
from callgrove.training.curriculum import Curriculum
from callgrove.training.eval_sets import measures_of, stored_changes

Metrics = dict[str, float]
_log = logging.getLogger(__name__)


@dataclass
class StepState:
    """The step in progress. `Run` hands it to each stage, which adds to it."""

    number: int
    updates_before: int
    """The optimiser steps of all models when it began."""
    tasks_taken: int
    carried: tuple[int, ...]
    """The places before `tasks_taken` whose groups were unfinished, and go to a later step."""
    kl_coefficient: float | None
    """The coefficient of an adaptive KL penalty, once it has moved."""
    curriculum: Curriculum
    began_weak: bool
    oldest_versions: dict[str, int] = field(default_factory=dict)
    """For each policy, the oldest weights that sampled this step's groups."""
    started: float = field(default_factory=time.perf_counter)
    batches: int = 0
    groups: list[Group] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    metrics: list[Metrics] = field(default_factory=list)
    logged: Metrics = field(default_factory=dict)
    """The user's own metrics, from `run.log`."""
    updated: bool = False

    @classmethod
    def after(cls, done: Progress, updates: int) -> Self:
        curriculum = Curriculum(set(done.solved), dict(done.draws))
        order = done.tasks_taken, done.carried
        return cls(done.step + 1, updates, *order, done.kl, curriculum, done.began_weak)

    def line(self) -> Metrics:
        """The metrics of its episodes and updates so far."""
        sampled = describe_groups(self.groups) if self.groups else {}
        return sampled | describe_environments(self.groups) | combine(self.metrics)

    def progress(self, state: str) -> Progress:
        order = (
            self.carried,
            tuple(sorted(self.curriculum.solved)),
            (*self.curriculum.draws.items(),),
        )
        return Progress(
            self.number, self.tasks_taken, state, self.kl_coefficient, *order, self.began_weak
        )

    def take_places(self, count: int) -> range:
        """The next places of the run's order, for a batch that is not sampled."""
        self.tasks_taken += count
        return range(self.tasks_taken - count, self.tasks_taken)

    def receive(self, groups: Sequence[Group]) -> None:
        """Take groups that were played elsewhere. The wait for them is not the step's time."""
        self.groups, self.started = [*self.groups, *groups], time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that is no part of the step's time."""
        started = time.perf_counter()
        yield
        self.started += time.perf_counter() - started

    @contextmanager
    def timing(self, key: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.metrics.append({key: time.perf_counter() - started})


class StepLog:
    def __init__(self, config: Config, folder: RunFolder, *, endless: bool, own_loop: bool) -> None:
        self._config, self._folder, self._own_loop = config, folder, own_loop
        self._printer, self._watch = console.StepPrinter(config, endless), Watch(config)
        self._evaluated, self._merits = set(folder.evaluations()), folder.merits()
        self._is_of_evaluations = self._announced = False
        self.loggers = Loggers(config, folder)
        for line in folder.metrics():  # Findings from before a resume are not repeated.
            self._watch.see(line)
            self._check_metric(line)

    @property
    def best_step(self) -> int | None:
        return max(self._merits, key=self._merits.__getitem__, default=None)

    def write(self, line: dict[str, Any]) -> None:
        self._folder.log(line)
        self.loggers.send(line)
        if "eval/tasks" in line or self._config.eval.metric in line:
            self._merits = self._folder.merits()

    def write_step(self, step: StepState, host_memory: float) -> Metrics:
        line = step.line() | {"time/step": time.perf_counter() - step.started}
        if (metric := self._config.eval.metric) in line and not self._evaluations_have(metric):
            raise InputError(
                f"eval.metric={metric} is a figure of the training batch. Name one of the "
                "evaluation's, or one that your loop gives to run.log."
            )
        if self._config.partial_rollouts:
            line["groups/carried"] = len(step.carried)
        line = {"step": step.number, **line, "memory/host": host_memory, **step.logged}
        if step.groups:
            self._folder.write_episodes("step", step.number, step.groups, step.examples)
        self.write(line)
        return line

    def show_step(self, line: Metrics) -> None:
        self._printer.show(line)
        self._show_findings(line)
        if self._config.eval.metric in line:
            self._announce_early_stop(int(line["step"]))

    def evaluation_is_due(self, step: int, *, final: bool, made: bool) -> bool:
        every = self._config.eval.every
        due = final or step == 0 or (every and step % every == 0)
        return bool(made or (due and every != 0)) and step not in self._evaluated

    @property
    def out_of_patience(self) -> bool:
        patience, best = self._config.eval.patience, self.best_step
        return bool(patience and best and sum(step > best for step in self._merits) >= patience)

    def write_evaluation(
        self, step: int, evaluation: Evaluation, groups: list[Group], sets: dict[str, list[Group]]
    ) -> Metrics:
        of_sets = measures_of(sets) | stored_changes(sets, self._folder, step)
        evaluation = replace(evaluation, measured={**evaluation.measured, **of_sets})
        if groups:
            self._folder.write_episodes("eval", step, groups)
        fields = {**evaluation.measured, **vars(evaluation)}
        line = {"step": step, **{f"eval/{k}": v for k, v in fields.items() if k != "measured"}}
        self.write(line)
        self._evaluated.add(step)
        console.say(f"Held out at step {step}: {console.describe_evaluation(evaluation)}")
        self._show_findings(line)
        self._check_metric(line)
        self._announce_early_stop(step)
        return {f"eval/{name}": value for name, value in figures_of(line).items()}

    def warn_of_unseen_metric(self) -> None:
        if (metric := self._config.eval.metric) and not self._merits:
            _log.warning("No step has eval.metric=%s, so the run has no @best.", metric)

    def _evaluations_have(self, metric: str) -> bool:
        if not self._is_of_evaluations:
            lines = (line for line in self._folder.metrics() if "eval/tasks" in line)
            self._is_of_evaluations = any(metric in figures_of(line) for line in lines)
        return self._is_of_evaluations

    def _check_metric(self, line: dict[str, Any]) -> None:
        """A loop of the user's own may log the metric later."""
        metric = self._config.eval.metric
        if not metric or self._own_loop or line["step"] or "eval/tasks" not in line:
            return
        if metric.removeprefix("eval/") not in (known := figures_of(line)):
            raise InputError(
                f"eval.metric={metric} is no figure of the evaluation. {suggest(metric, known)} "
                f"Go on with --resume out={self._folder.path} eval.metric=NAME."
            )

    def _announce_early_stop(self, step: int) -> None:
        if self.out_of_patience and step < self._config.steps and not self._announced:
            self._announced = True
            best = f"{self._folder.path}@best, step {self.best_step}"
            console.say(f"Stopping early. The best is {best}.")

    def _show_findings(self, line: dict[str, Any]) -> None:
        for finding in self._watch.see(line):
            _log.warning("%s %s", finding.message, finding.fix)
