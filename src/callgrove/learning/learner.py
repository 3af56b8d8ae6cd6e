"""The learner. On a mesh every rank is given the same calls, and works on its own share."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from callgrove.config import Optim
from callgrove.learning import gradients, optimizers
from callgrove.learning.balancing import shares
from callgrove.learning.objective import Objective, Tally
from callgrove.learning.packing import cut, pack, size
from callgrove.learning.passes import Pass, run_passes
from callgrove.learning.scoring import Scores, by_turn, input_ids, join
from callgrove.models.model import Model
from callgrove.models.saving import save_model
from callgrove.protocols import Loss, Needs
from callgrove.records import Example, Turn


class TorchLearner:
    def __init__(
        self,
        model: Model,
        optim: Optim,
        micro_batch_tokens: int,
        load_initial: Callable[[], Model],
        own_optimizer: Callable[..., Any] | None = None,
    ) -> None:
        self.version = 0
        self._model = model
        self._budget = micro_batch_tokens
        self._max_grad_norm = optim.max_grad_norm or math.inf
        self._load_initial = cache(load_initial)
        self._optimizer = optimizers.make_optimizer(model, optim, own_optimizer)
        self._loss_is_finite = True

    def score(self, turns: Sequence[Turn], *, reference: bool = False) -> list[tuple[float, ...]]:
        with self._reference() if reference else nullcontext(self._model) as model:
            return score(model, turns, self._budget)

    def accumulate(self, examples: Sequence[Example], loss: Loss, needs: Needs) -> dict[str, float]:
        model = self._model
        model.network.zero_grad()
        objective = Objective(loss, examples, needs.entropy_gradient, self.version)
        active = [e for e in examples if needs.zero_advantages or any(e.advantages)]
        batches = [
            _MicroBatch([active[index] for index in batch], model, self._budget, objective)
            for batch in _own_batches(model, [example.turns for example in active], self._budget)
        ]
        run = partial(run_passes, model, entropy_gradient=needs.entropy_gradient)
        run([one for batch in batches for one in batch.first_passes()], training=False)
        run([one for batch in batches for one in batch.training_passes()], training=True)
        gradients.add_up(model)

        tally = objective.tally
        tally = Tally.of(model.ranks.gather_shares(tally)) if model.ranks else tally
        if examples and not active:  # The guard on the sampler runs even with nothing to learn.
            turns = examples[0].turns
            tally.compare(turns, self.score(turns), self.version)
            tally.computed = size(list(map(input_ids, turns)), on_tree=model.on_tree)
        self._loss_is_finite = math.isfinite(tally.loss)
        flat = sum(len(input_ids(turn)) for example in examples for turn in example.turns)
        return {**tally.metrics(), "tokens/flat": flat}

    def step(self, lr: float) -> dict[str, float]:
        norm = gradients.clip(self._model, self._max_grad_norm)
        finite = self._loss_is_finite and math.isfinite(norm)
        # With no gradient Adam would still drift on its momentum, and only when nothing is skipped.
        if finite and norm > 0:
            optimizers.set_rate(self._optimizer, lr)
            self._optimizer.step()
            self.version += 1
        self._model.network.zero_grad()
        return {"grad_norm": norm, "lr": lr, "updates/not_finite": float(not finite)}

    def save_weights(self, folder: Path) -> None:
        save_model(self._model, folder)

    def save_optimizer(self, folder: Path) -> None:
        optimizers.save_state(self._optimizer, self._model, folder, self.version)

    def load_optimizer(self, folder: Path) -> None:
        self.version = optimizers.load_state(self._optimizer, self._model, folder)

    def _reference(self) -> AbstractContextManager[Model]:
        if self._model.adapter is not None:
            return self._model.without_adapter()
        return nullcontext(self._load_initial())


def score(model: Model, turns: Sequence[Turn], budget: int) -> list[tuple[float, ...]]:
    """The log-probability of each sampled id, on every rank."""
    found: dict[int, tuple[float, ...]] = {}

    def keep(batch: list[int], scores: Scores) -> None:
        found.update(zip(batch, by_turn(scores, [turns[i] for i in batch]), strict=True))

    batches = _own_batches(model, [[turn] for turn in turns], budget)
    passes = [Pass([turns[index] for index in batch], partial(keep, batch)) for batch in batches]
    run_passes(model, passes, training=False)
    for share in model.ranks.gather_shares(found) if model.ranks else ():
        found |= share
    return [found[index] for index in range(len(turns))]


def _own_batches(model: Model, units: Sequence[Sequence[Turn]], budget: int) -> list[list[int]]:
    """This rank's micro-batches, as indices of `units`."""
    own: Sequence[int] = range(len(units))
    if ranks := model.ranks:
        own = shares(units, ranks.shape.data_size, on_tree=model.on_tree)[ranks.data_rank]
    batches = pack([units[i] for i in own], _budget_for(model, budget), on_tree=model.on_tree)
    return [[own[place] for place in batch] for batch in batches]


def _budget_for(model: Model, budget: int) -> int:
    if model.ranks is None:
        return budget
    # The flat path calls the model for each turn, and ranks must count their calls alike.
    return budget * model.ranks.shape.context if model.on_tree else 0


class _MicroBatch:
    """Whole examples. If too large for one pass, it is scored and then backpropagated in parts."""

    def __init__(
        self, examples: list[Example], model: Model, budget: int, objective: Objective
    ) -> None:
        self._examples, self._objective = examples, objective
        turns = [turn for example in examples for turn in example.turns]
        self._pieces = [turns]
        if len(turns) > len(examples):
            self._pieces = cut(turns, _budget_for(model, budget), on_tree=model.on_tree)
        self._scored: list[Scores] = []
        self._gradients: list[Tensor | None] = []

    def first_passes(self) -> list[Pass]:
        needed = self._pieces if len(self._pieces) > 1 else []
        return [Pass(piece, self._scored.append) for piece in needed]

    def training_passes(self) -> list[Pass]:
        passes, start = [], 0
        for piece in self._pieces:
            passes.append(Pass(piece, partial(self._target, start)))
            start += sum(len(turn.sampled_ids) for turn in piece)
        return passes

    def _target(self, start: int, scores: Scores) -> Tensor:
        """A number whose gradient through this piece is the loss's."""
        if start == 0:
            whole = join(self._scored or [scores])
            self._gradients = self._objective.gradient(self._examples, whole)
        self._objective.tally.computed += scores.computed * (2 if self._scored else 1)
        pairs = zip((scores.logprobs_E, scores.entropy_E), self._gradients, strict=True)
        terms = [(v * g[start : start + len(v)]).sum() for v, g in pairs if g is not None]
        return sum(terms[1:], terms[0])
