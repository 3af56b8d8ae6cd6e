"""From examples to new weights: scores, schedule, optimiser steps and the guards on them."""

import logging
import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from callgrove.algorithms.losses import needs_of
from callgrove.config import Config
from callgrove.errors import CallgroveError, InputError
from callgrove.protocols import Learner, Loss, Sampler
from callgrove.records import Example, Turn, logprob_gaps

_GAP_LIMITS = {"fp32": 0.01, "bf16": 0.1}
_NOT_FINITE_IN_A_ROW = 5
_log = logging.getLogger(__name__)


def learning_rate(config: Config, step: int) -> float:
    """The rate for a step, counted from 1. No step gets zero."""
    optim = config.optim
    assert optim.lr is not None
    if step <= optim.warmup:
        return optim.lr * step / (optim.warmup + 1)
    done = max(0, min(step, config.steps) - optim.warmup - 1) / max(1, config.steps - optim.warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return optim.lr * shares[optim.schedule]


class Updater:
    def __init__(self, learner: Learner, sampler: Sampler, config: Config) -> None:
        self._learner, self._sampler, self._config = learner, sampler, config
        self._gap_limit = config.limits.logprob_gap or _GAP_LIMITS[config.precision]
        self._not_finite, self._last_witnessed = 0, 0.0
        self.sampled_since: int | None = None
        """The oldest version in a batch that was sampled ahead, until it has been trained on."""

    def score(self, turns: Sequence[Turn], *, old: bool, reference: bool) -> list[Turn]:
        """The turns, with those scores that are asked for and that they lack."""
        self._sampler.sleep()
        turns = list(turns)
        if old and any(turn.old_logprobs is None for turn in turns):
            scores = self._learner.score(turns)
            turns = [
                replace(turn, old_logprobs=turn.old_logprobs or values)
                for turn, values in zip(turns, scores, strict=True)
            ]
        if reference and any(turn.reference_logprobs is None for turn in turns):
            scores = self._learner.score(turns, reference=True)
            turns = [replace(t, reference_logprobs=s) for t, s in zip(turns, scores, strict=True)]
        return turns

    def update(
        self, examples: Sequence[Example], loss: Loss, step: int, epochs: int, minibatches: int
    ) -> list[dict[str, float]]:
        """The metrics of each optimiser step."""
        _check(examples, epochs, minibatches)
        shared = self._witnessed_gap()
        needs = needs_of(loss)
        turns = [turn for example in examples for turn in example.turns]
        if lags := [self._learner.version - v for turn in turns for v in turn.versions]:
            shared |= {"staleness/mean": fmean(lags), "staleness/max": max(lags)}
        # Once the weights have moved on, only the sampler knows what they gave before.
        turns = [self._with_old_if_stale(turn) for turn in turns]
        old = epochs * minibatches > 1 or any(turn.old_logprobs for turn in turns)
        scored = iter(self.score(turns, old=old, reference=needs.reference))
        examples = [replace(e, turns=tuple(next(scored) for _ in e.turns)) for e in examples]

        lr, results = learning_rate(self._config, step), []
        for epoch in range(epochs):
            for batch in _split(examples, minibatches, f"{self._config.seed}/{step}/{epoch}"):
                metrics = self._learner.accumulate(batch, loss, needs)
                self._check_gap(metrics.get("logprob_gap/mean", 0.0))
                results.append(shared | metrics | self._learner.step(lr))
                self._check_finite(results[-1], step)
        self.sampled_since, started = None, time.perf_counter()
        self._sampler.publish(self._learner.version)
        return [*results, {"time/weights": time.perf_counter() - started}]

    def _witnessed_gap(self) -> dict[str, float]:
        """A batch that was sampled ahead may have no token of the current weights to compare."""
        turns = self._sampler.witnesses()
        gaps = (
            logprob_gaps(turns, self._learner.score(turns), self._learner.version) if turns else []
        )
        # These are so few tokens that one outlier can carry the mean, so it must happen twice.
        gap, before = fmean(gaps or [0.0]), self._last_witnessed
        self._last_witnessed = gap
        self._check_gap(min(gap, before))
        return {"logprob_gap/mean": fmean(gaps), "logprob_gap/max": max(gaps)} if gaps else {}

    def _with_old_if_stale(self, turn: Turn) -> Turn:
        # A batch that was sampled ahead is clipped around the current weights, as any fresh one
        # is. The loss corrects for the difference from the sampler's.
        oldest = self._learner.version if self.sampled_since is None else self.sampled_since
        stale = turn.old_logprobs is None and max(turn.versions, default=-1) < oldest
        return replace(turn, old_logprobs=turn.logprobs) if stale else turn

    def _check_gap(self, gap: float) -> None:
        if not gap <= self._gap_limit:
            raise CallgroveError(
                f"The sampler's and the learner's log-probabilities differ by {gap:.3g} on "
                f"average, over the limit of {self._gap_limit:g}, so the update was not made. "
                "Likely causes: turns were edited after sampling; the sampler has stale "
                "weights; the model is random even in eval mode; or bf16 is too coarse for it (try "
                "precision=fp32, then tree=false). To accept the gap, raise limits.logprob_gap."
            )

    def _check_finite(self, metrics: dict[str, float], step: int) -> None:
        self._not_finite = self._not_finite + 1 if metrics["updates/not_finite"] else 0
        if self._not_finite >= _NOT_FINITE_IN_A_ROW:
            raise CallgroveError(
                f"The loss or its gradient was not finite {self._not_finite} times in a row. Look "
                "for a division by zero or a log of zero in the loss, or lower optim.lr."
            )
        if self._not_finite:
            _log.warning("Step %d: the loss or gradient is not finite, so it is skipped.", step)


def _split(examples: Sequence[Example], parts: int, seed: str) -> list[Sequence[Example]]:
    if parts == 1 or not examples:
        return [examples]
    shuffled = random.Random(seed).sample(examples, len(examples))
    return [shuffled[start::parts] for start in range(min(parts, len(examples)))]


def _check(examples: Sequence[Example], epochs: int, minibatches: int) -> None:
    if epochs < 1 or minibatches < 1:
        raise InputError(f"run.update needs 1 or more, but got {epochs=} and {minibatches=}.")
    if not isinstance(examples, Sequence) or not all(isinstance(e, Example) for e in examples):
        raise InputError(
            "An update takes a list of Examples, which is what an advantage function must give. "
            "Make them with callgrove.advantages.per_episode or Example.of(episode, advantage)."
        )
    for example in examples:
        if not example.turns or len(example.advantages) != example.tokens:
            raise InputError(
                f"An Example has {len(example.advantages)} advantages for {example.tokens} sampled "
                "tokens. Give it at least one turn, and one advantage for each token."
            )
        if not all(map(math.isfinite, example.advantages)):
            raise InputError(
                "An advantage is not finite. Guard the division for groups whose rewards are equal."
            )
        if any(turn.temperature == 0 for turn in example.turns):
            raise InputError("A greedy turn cannot be trained on. Use groups from run.collect.")
