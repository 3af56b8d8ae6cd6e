"""`Run`: the training step, and the calls that your own loop is made of."""

import json
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from callgrove.advantages import with_guides
from callgrove.config import Config
from callgrove.errors import InputError, Interrupted
from callgrove.protocols import Loss, Rollout
from callgrove.records import Example, Group, Task
from callgrove.runs.checkpoints import check_label, state_as_json
from callgrove.runs.metrics import combine
from callgrove.training import console, shaping
from callgrove.training.engine import Engine
from callgrove.training.evaluator import Evaluator
from callgrove.training.offline import REFERENCE_FILE, OfflineSource, PlayedSource
from callgrove.training.results import EvaluationWithEpisodes, Result
from callgrove.training.retrieval import RetrievalSource
from callgrove.training.saver import Saver
from callgrove.training.setup.combinations import check_advantage
from callgrove.training.setup.opening import open_run
from callgrove.training.setup.prepare import BUILT_IN_LOOP, OWN_LOOP, Setup, prepare
from callgrove.training.setup.provenance import Functions
from callgrove.training.setup.resolving import ConfigSource, as_config
from callgrove.training.sources import RolloutSource
from callgrove.training.step_log import StepLog, StepState
from callgrove.training.teacher import with_hints
from callgrove.training.updater import Plan, Updater, check_examples, with_model_outputs
from callgrove.training.warm_start import is_at_a_loss, warm_start
from callgrove.util.signals import StopRequest
from callgrove.util.tracebacks import describe

Sample = Callable[[], list[Group]]


STOP = object()
"""What `on_step` returns to end the run after this step."""


class Run:
    """A training run, to be used in a `with` block, whose end writes `model/`.

    `config` is a `Config`, a dict or a file, and `settings` override it. `on_step` is given each
    step's metrics, with those of its evaluation, and may return `STOP`.
    With `trust`, resuming may load functions that only the run's folder names.
    """

    config: Config
    """Every setting, resolved."""
    tasks: Sequence[Task]
    """The training tasks."""
    state: dict[str, Any]
    """Your loop's own JSON values. They are saved with each checkpoint."""
    engine: Engine
    """The loaded models, for code that serves them while they train."""

    def __init__(
        self,
        config: ConfigSource | Setup = None,
        *,
        resume: bool = False,
        trust: bool = False,
        on_step: Callable[[dict[str, float]], object] | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(setup := config, Setup):
            setup = prepare(as_config(setup, settings), resume=resume, loop=OWN_LOOP, trust=trust)
        self._resources = ExitStack()
        self.engine, self._progress = open_run(setup, self._resources)
        self.config, self.tasks = self.engine.config, setup.splits.train
        self.state = json.loads(self._progress.state)
        self._setup, self._folder, self._on_step = setup, setup.folder, on_step
        playing = PlayedSource if self.config.offline else RolloutSource
        self._source: RolloutSource | OfflineSource = playing(self.engine, setup)
        if setup.examples:
            loss, cache = setup.functions["loss"], self._folder.path / REFERENCE_FILE
            self._source = OfflineSource(setup.examples, self.engine, loss, cache)
        elif self.config.trains_retriever:
            self._source = RetrievalSource(self.engine, setup.splits)
        self._functions = Functions(self.config, setup.functions, self._folder, self.step + 1)
        self._updater, self._saver = Updater(self.engine), Saver(self.engine, self._folder)
        self._log = StepLog(
            self.config, self._folder, endless=not self.tasks, own_loop=setup.loop != BUILT_IN_LOOP
        )
        self._current = StepState.after(self._progress, self.engine.updates)
        self._stop = StopRequest()
        self._entered = self._looping = self._save_asked = self._stop_asked = False
        self._names_asked: list[str] = []
        self._evaluator = Evaluator(
            self.engine, setup, self._source, self._functions, self._log, self.check_stop
        )

    def train_step(self, groups: Sequence[Group] | None = None) -> dict[str, float]:
        """One whole RL step, on the next tasks or on scored groups from elsewhere."""
        if groups is None:
            sample = self._batch_source(None)
            groups = sample()  # Rollouts sample the episodes, and the reward scores each.
        else:
            sample = None
            self._current.receive(groups)
        groups = self._filter(groups, sample)
        groups = self._shape(groups)
        examples = self.advantages(groups)
        plan = Plan.of(self.config, self.step + 1, self._source.epochs)
        self._optimise(examples, None, plan)
        self._publish(plan)
        self._warm_start(plan, sample)
        metrics = self._current.line()
        if not self._looping:  # In a loop these wait for its body, which may log or change `state`.
            self._end_step()
        return metrics

    @property
    def step(self) -> int:
        """How many steps are finished."""
        return self._progress.step

    @property
    def result(self) -> Result:
        accuracies = {step: e.accuracy for step, e in self._folder.evaluations().items()}
        return Result(self._folder.path, self.step, accuracies.get(0), accuracies.get(self.step))

    def steps(self) -> Iterator[int]:
        """The number of each remaining step. Between two, the run logs, evaluates and saves."""
        self._looping = True
        self._current.started = time.perf_counter()  # What came before is no step's time.
        try:
            while self._has_steps_left():
                yield self.step + 1
                self._end_step()
        finally:
            self._looping = False
            self._source.cancel()

    def rollouts(self, rollout: Rollout | None = None) -> Iterator[list[Group]]:
        """Each step's groups, on the next `tasks_per_step` tasks: filtered, shaped and valued."""
        self._check_open()
        self._functions.use("rollout", rollout, self.step + 1)
        for _ in self.steps():
            sample = self._batch_source(rollout)
            yield self._shape(self._filter(sample(), sample))

    def batches(self) -> Iterator[list[Example]]:
        """Each step's examples, for `sft`, `dpo`, `reward_model` and `retriever`."""
        self._check_open()
        if not isinstance(source := self._source, OfflineSource | PlayedSource):
            raise InputError("run.batches() is for sft, dpo and reward_model. Set `algorithm`.")
        with self.engine.checking(self.check_stop):
            source.cache_reference(self._setup, self.step, self.check_stop)
        self._evaluate_if_due()
        for _ in self.steps():
            yield source.next_examples(self._setup, self._current, self.check_stop)

    def collect(self, rollout: Rollout | None, tasks: Sequence[Task]) -> list[Group]:
        """Sample and score `group_size` episodes of each task. Evaluation uses this rollout too."""
        return self._shape(self._batch_source(rollout, tasks)())

    def score(
        self, groups: Sequence[Group], needs: Collection[Literal["old", "reference", "values"]]
    ) -> list[Group]:
        """The groups with each turn's `old_logprobs`, `reference_logprobs` or `values`."""
        episodes = [episode for group in groups for episode in group.episodes]
        return shaping.with_episodes(groups, with_model_outputs(self.engine, episodes, needs))

    def advantages(self, groups: Sequence[Group]) -> Sequence[Example]:
        """Examples from the configured `advantage`, and one for each guide."""
        check_advantage(self.config)  # A user's loop may never call this, so it is checked now.
        try:
            examples = self._functions.configured["advantage"](groups)
        except Exception as error:
            raise InputError(f"The advantage function failed: {describe(error)}") from error
        check_examples(examples)
        return with_guides(groups, examples)

    def update(
        self,
        examples: Sequence[Example],
        loss: Loss | None = None,
        *,
        model: str | None = None,
        epochs: int | None = None,
        minibatches: int | None = None,
    ) -> dict[str, float]:
        """Step one model, or all; give the metrics. Outside a loop of steps it ends a step.

        `model` is a policy's name, or `critic`. `loss` is the policies', or else that one's.
        """
        epochs = self._source.epochs if epochs is None else epochs
        plan = Plan.of(self.config, self.step + 1, epochs, minibatches, model)
        metrics = self._optimise(examples, loss, plan) | self._publish(plan)
        if not self._looping:
            self._end_step()
        return metrics

    def evaluate(
        self, rollout: Rollout | None = None, tasks: Sequence[Task] | None = None
    ) -> EvaluationWithEpisodes:
        """Score the current weights, by default with the last rollout on the held-out tasks.

        With those defaults, it is recorded as the evaluation of the step that made these weights.
        """
        self._check_open()
        with self._current.paused():
            found = self._evaluator.evaluate(rollout, tasks)
        if self.step:  # Step 0 waits until its rollout is known.
            self._record_evaluation()
        return found

    def log(self, metrics: dict[str, float]) -> None:
        """Add numbers to this step's line of `metrics.jsonl`; outside a loop, write a line."""
        numbers = {name: float(value) for name, value in metrics.items() if name != "step"}
        if self._looping:
            self._current.logged |= numbers
        else:
            self._log.write({"step": self.step, **numbers})
            self._keep_if_best()

    def save(self, name: str | None = None) -> None:
        """Write a checkpoint: now, or inside a loop when its step ends. `RUN@name` is kept."""
        if name is not None:
            self._names_asked.append(check_label(name))
        if name and self._looping and self._between_steps():  # The name is for these weights.
            self._save()
        elif self._looping or self._current.updated:
            self._save_asked = True
        else:
            state, kl = state_as_json(self.state), self._current.kl_coefficient
            self._progress = replace(self._progress, state=state, kl=kl)
            self._save()

    def check_stop(self) -> None:
        """Raise if a worker has died, or if a signal asks to stop and no update is half made."""
        self.engine.check()
        if self._stop.made and self._between_steps():
            raise Interrupted(
                f"Stopped after step {self.step}, and saved. To go on, add --resume "
                f"out={self._folder.path} (in Python, resume=True)."
            )

    def __enter__(self) -> Self:
        self._entered = True
        self._stop.listen()
        self._resources.callback(self._stop.close)
        self._resources.enter_context(self._log.loggers)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._resources:
            try:
                if error is None:
                    self._finish()
            except BaseException as failure:
                error = failure
                raise
            finally:
                self._entered = False
                if error is not None:
                    self._saver.abandon(error, self._progress, between_steps=self._between_steps())

    def _batch_source(self, rollout: Rollout | None, tasks: Sequence[Task] | None = None) -> Sample:
        """A function that samples and scores a batch: of these tasks, or else of the next ones."""
        self._check_open()
        if self.config.offline or not isinstance(source := self._source, RolloutSource):
            raise InputError(f"{self.config.algorithm} has no rollouts. Loop over run.batches().")
        bound = self._functions.use("rollout", rollout, self.step + 1)
        self._evaluate_if_due()  # Only now is it known which rollout evaluates step 0.
        self._current.batches += 1
        if tasks is None:
            return partial(source.next_groups, bound, self._current, self.check_stop)
        return partial(source.collect, bound, tasks, self._current, self.check_stop)

    def _filter(self, groups: Sequence[Group], sample: Sample | None) -> list[Group]:
        groups, metrics = shaping.filter_groups(groups, sample, self.config)
        self._current.metrics.append(metrics)
        return groups

    def _shape(self, groups: Sequence[Group]) -> list[Group]:
        groups, current = shaping.trained_roles(groups, self.config), self._current
        groups, metrics = with_hints(groups, self.engine)
        current.metrics.append(metrics)
        if (needs := shaping.needs(self.config)) and any(group.episodes for group in groups):
            with current.timing("time/scores"):
                groups = self.score(groups, needs)
        groups, metrics, current.kl_coefficient = shaping.shape_rewards(
            groups, self.config, current.kl_coefficient
        )
        current.metrics.append(metrics)
        return groups

    def _optimise(
        self, examples: Sequence[Example], loss: Loss | None, plan: Plan
    ) -> dict[str, float]:
        self._check_open()
        self._record_evaluation()
        current, sampled = self._current, self._current.oldest_versions
        # The configured loss is the policies', so the critic's is never compared with it.
        loss = loss if plan.critic_alone else self._functions.use("loss", loss, plan.step)
        # Only the first update of a policy finds the batch as fresh as it was sampled.
        oldest = {n: sampled.pop(n) for n in plan.models if n in sampled}
        if plan.step == 1 and not current.updated:
            current.began_weak = is_at_a_loss(current.groups)
        if current.began_weak:  # A model that already calls tools is wrecked by such a rate.
            plan = replace(plan, rate_factor=self.config.optim.weak_model_factor)
        with current.timing("time/update"):
            results = self._updater.update(examples, loss, plan, oldest)
        current.metrics += results
        current.examples += examples
        current.updated = True
        return combine(results)

    def _warm_start(self, plan: Plan, sample: Sample | None) -> None:
        if sample and plan.step == 1 and self.config.warm_start:
            rollout, step = self._functions.last_rollout(), self._current
            for guides in warm_start(self.engine, self._setup, rollout, step, self.check_stop):
                self._optimise(guides, None, plan)
                self._publish(plan)

    def _publish(self, plan: Plan) -> dict[str, float]:
        with self._current.timing("time/update"):
            self._current.metrics.append(metrics := self._source.publish(plan.models))
        return metrics

    def _end_step(self) -> None:
        line = self._log_step()
        try:
            if self._on_step and self._looping and self.step == self.config.steps:
                self._save()  # The last evaluation is brought forward, for `on_step` to see.
                line |= self._evaluate_if_due(final=True)
            line |= self._evaluate_if_due()
        except BaseException:
            with suppress(KeyError):  # It may look for the figures of the failed evaluation.
                self._report(line)
            raise
        self._report(line)
        self._keep_if_best()
        every = self.config.checkpoint.every
        if self._save_asked or (every and self.step % every == 0):
            self._save_asked = False
            self._save()
        self.check_stop()
        self._current.started = time.perf_counter()

    def _report(self, line: dict[str, float]) -> None:
        if self._on_step and self._on_step(line) is STOP:
            self._stop_asked = True

    def _log_step(self) -> dict[str, float]:
        progress = self._current.progress(state_as_json(self.state))
        line = self._log.write_step(self._current, self.engine.host_memory())
        self._progress, self._current = progress, StepState.after(progress, self.engine.updates)
        self.engine.samplers.release()  # A resumed run has an empty cache, and must round alike.
        self._log.show_step(line)
        return line

    def _save(self) -> None:
        self._saver.save(self._progress, self._names_asked)
        self._names_asked = []

    def _keep_if_best(self) -> None:
        if self.step == self._log.best_step and self._between_steps():
            self._saver.save(self._progress)

    def _has_steps_left(self) -> bool:
        if self.step and self.config.eval.patience and self._functions.has_last_rollout:
            self._evaluate_if_due()  # The run may have been stopped during this evaluation.
        return self.step < self.config.steps and not (self._log.out_of_patience or self._stop_asked)

    def _record_evaluation(self) -> None:
        """Record the user's evaluation now, if its weights are those of a finished step."""
        if self._evaluator.unrecorded and self._between_steps():
            self._evaluate_if_due()

    def _evaluate_if_due(self, *, final: bool = False) -> dict[str, float]:
        with self._current.paused():
            figures = self._evaluator.record_if_due(self.step, final=final)
        if figures:
            self._keep_if_best()
        return figures

    def _finish(self) -> None:
        self._looping = False
        self._source.cancel()
        if self._current.updated:  # The loop was left by `break`.
            self._end_step()
        self.save()
        self._saver.export(self.step)
        self._evaluate_if_due(final=True)
        self._log.warn_of_unseen_metric()
        self._saver.note_finished(self.step)
        console.show_result(self._folder, self.step)

    def _between_steps(self) -> bool:
        return self.engine.updates == self._current.updates_before

    def _check_open(self) -> None:
        if not self._entered:
            raise InputError("Use a Run inside its block: `with callgrove.Run(...) as run:`.")
