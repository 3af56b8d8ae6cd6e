"""A run's evaluations: those that are due, and those that the user's loop asks for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from callgrove.protocols import Rollout
from callgrove.records import Task
from callgrove.training.engine import Engine
from callgrove.training.eval_sets import evaluate_sets
from callgrove.training.offline import OfflineSource
from callgrove.training.results import EvaluationWithEpisodes
from callgrove.training.setup.prepare import Setup
from callgrove.training.setup.provenance import Functions
from callgrove.training.sources import RolloutSource
from callgrove.training.step_log import StepLog


@dataclass
class Evaluator:
    engine: Engine
    setup: Setup
    source: RolloutSource | OfflineSource
    functions: Functions
    log: StepLog
    check_stop: Callable[[], None]
    unrecorded: tuple[EvaluationWithEpisodes, Rollout, int] | None = None
    """The user's last evaluation of the held-out tasks, its rollout, and the updates before it."""

    def evaluate(
        self, given: Rollout | None, tasks: Sequence[Task] | None
    ) -> EvaluationWithEpisodes:
        rollout = self.functions.for_evaluation(given)
        chosen = self.setup.splits.held_out if tasks is None else tasks
        with self._evaluating():
            evaluation, groups = self.source.evaluate(rollout, chosen, self.check_stop)
        found = EvaluationWithEpisodes.of(evaluation, groups)
        if tasks is None:
            self.unrecorded = found, rollout, self.engine.updates
        return found

    def record_if_due(self, step: int, *, final: bool) -> dict[str, float]:
        """Log this step's evaluation, if one is due or the user has made it. Gives its figures."""
        found = self._take_unrecorded()
        if not (
            self.setup.splits.held_out
            and self.log.evaluation_is_due(step, final=final, made=bool(found))
        ):
            return {}
        found, self.unrecorded, others = found or self.evaluate(None, None), None, {}
        if sets := self.setup.sets:
            with self._evaluating():
                others = evaluate_sets(
                    sets, self.engine.collector, self.engine.config, self.check_stop
                )
        return self.log.write_evaluation(step, found, found.groups, others)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with self.engine.checking(self.check_stop):
            yield
        # What evaluation leaves in the cache would change the rounding of the next batch.
        self.engine.samplers.release()

    def _take_unrecorded(self) -> EvaluationWithEpisodes | None:
        """It stands for the step only if it measured these weights, with training's rollout."""
        if not self.unrecorded:
            return None
        (found, rollout, updates), self.unrecorded = self.unrecorded, None
        is_current = self.functions.has_last_rollout and rollout is self.functions.last_rollout()
        return found if is_current and updates == self.engine.updates else None
