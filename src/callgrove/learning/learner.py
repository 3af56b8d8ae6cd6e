"""The learner. On a mesh every rank is given the same calls, and works on its own share."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from callgrove.config import Optim
from callgrove.learning import gradients, optimizers
from callgrove.learning.balancing import shares
from callgrove.learning.micro_batch import MicroBatch
from callgrove.learning.objective import Objective, Tally
from callgrove.learning.packing import by_trunk, pack, size
from callgrove.learning.passes import Pass, run_passes
from callgrove.learning.retrying import Budget
from callgrove.learning.scoring import Scores, by_turn, input_ids
from callgrove.learning.trunk import Trunk
from callgrove.models.loading import Blueprint, load_model
from callgrove.models.model import Model
from callgrove.models.ranks import Ranks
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
        *,
        is_initial: bool = False,
    ) -> None:
        """`is_initial` says that at version 0, `model` has the weights of `load_initial`."""
        self.version, self.model = 0, model
        self._budget = Budget(micro_batch_tokens, model)
        self._is_initial = is_initial
        self._max_grad_norm = optim.max_grad_norm or math.inf
        self._load_initial = cache(load_initial)
        if model.trained:
            self._optimizer = optimizers.make_optimizer(model, optim, own_optimizer)
        self._loss_is_finite = True

    @classmethod
    def load(
        cls,
        blueprint: Blueprint,
        *,
        trainable: bool,
        checkpoint: Path | None = None,
        ranks: Ranks | None = None,
        base: Model | None = None,
    ) -> Self:
        config, load = blueprint.config, partial(load_model, blueprint, ranks=ranks)
        assert config.micro_batch_tokens is not None
        return cls(
            load(trainable=trainable, checkpoint=checkpoint, base=base),
            config.optim,
            config.micro_batch_tokens,
            partial(load, trainable=False),
            blueprint.functions.get("optimizer"),
            is_initial=trainable or checkpoint is None,
        )

    def score(self, turns: Sequence[Turn], *, reference: bool = False) -> list[tuple[float, ...]]:
        with self._reference() if reference else nullcontext(self.model) as model:
            return self._budget.fitted(lambda: score(model, turns, self._budget.tokens))

    def measure(self, examples: Sequence[Example], loss: Loss) -> dict[str, float]:
        return self._budget.fitted(partial(self._measure, examples, loss))

    def accumulate(self, examples: Sequence[Example], loss: Loss, needs: Needs) -> dict[str, float]:
        return self._budget.fitted(partial(self._accumulate, examples, loss, needs))

    def step(self, lr: float) -> dict[str, float]:
        norm = gradients.clip(self.model, self._max_grad_norm)
        finite = self._loss_is_finite and math.isfinite(norm)
        # With no gradient Adam would still drift on its momentum, and only when nothing is skipped.
        if finite and norm > 0:
            optimizers.set_rate(self._optimizer, lr)
            optimizers.step(self._optimizer)
            self.version += 1
        self.model.network.zero_grad()
        return {"grad_norm": norm, "lr": lr, "updates/not_finite": float(not finite)}

    def save_weights(self, folder: Path) -> None:
        save_model(self.model, folder)

    def save_optimizer(self, folder: Path) -> None:
        optimizers.save_state(self._optimizer, self.model, folder, self.version)

    def load_optimizer(self, folder: Path) -> None:
        self.version = optimizers.load_state(self._optimizer, self.model, folder)

    def _measure(self, examples: Sequence[Example], loss: Loss) -> dict[str, float]:
        objective = self._objective(loss, examples, entropy_gradient=False)
        batches = self._micro_batches(examples, objective)
        passes = [one for batch in batches for one in batch.measuring_passes()]
        run_passes(self.model, passes, training=False)
        return self._total(objective.tally).metrics()

    def _accumulate(
        self, examples: Sequence[Example], loss: Loss, needs: Needs
    ) -> dict[str, float]:
        model = self.model
        model.network.zero_grad()
        objective = self._objective(loss, examples, entropy_gradient=needs.entropy_gradient)
        active = [e for e in examples if needs.zero_advantages or any(e.advantages)]
        with gradients.in_place(model):
            for trunk_tokens, own in self._by_trunk(active):
                self._backpropagate(own, trunk_tokens, objective, needs)
        gradients.add_up(model)

        tally = self._total(objective.tally)
        # The guard on the sampler runs even with nothing to learn.
        if examples and not active and not model.scalar:
            turns = examples[0].turns
            tally.compare(turns, self.score(turns), self.version)
            tally.computed = size(list(map(input_ids, turns)), on_tree=model.on_tree)
        self._loss_is_finite = math.isfinite(tally.loss)
        flat = sum(len(input_ids(turn)) for example in examples for turn in example.turns)
        return {**tally.metrics(), "tokens/flat": flat}

    def _by_trunk(self, examples: Sequence[Example]) -> list[tuple[int, Sequence[Example]]]:
        model = self.model
        if model.ranks or not (model.kept_tokens and model.on_tree):
            return [(0, examples)]
        units = [example.turns for example in examples]
        found = by_trunk(units, self._budget.tokens, model.kept_tokens)
        return [(tokens, [examples[place] for place in places]) for tokens, places in found]

    def _backpropagate(
        self, examples: Sequence[Example], trunk_tokens: int, objective: Objective, needs: Needs
    ) -> None:
        model = self.model
        batches = self._micro_batches(examples, objective, model.kept_tokens, trunk_tokens)
        trunk = None
        if trunk_tokens:
            trunk = Trunk(model, input_ids(examples[0].turns[0]), trunk_tokens)
        run = partial(run_passes, model, entropy_gradient=needs.entropy_gradient, trunk=trunk)
        run([one for batch in batches for one in batch.first_passes()], training=False)
        run([one for batch in batches for one in batch.training_passes()], training=True)
        if trunk:
            trunk.backward()
            objective.tally.computed += trunk_tokens

    def _objective(
        self, loss: Loss, examples: Sequence[Example], *, entropy_gradient: bool
    ) -> Objective:
        version, scalar = self.version, self.model.scalar
        return Objective(
            loss, examples, entropy_gradient=entropy_gradient, version=version, scalar=scalar
        )

    def _micro_batches(
        self, examples: Sequence[Example], objective: Objective, kept: int = 0, trunk: int = 0
    ) -> list[MicroBatch]:
        tokens, units = self._budget.tokens, [example.turns for example in examples]
        batches = _own_batches(self.model, units, tokens, kept, trunk)
        budget, on_tree = _budget_for(self.model, tokens) + trunk, self.model.on_tree
        return [
            MicroBatch([examples[index] for index in batch], objective, budget, on_tree=on_tree)
            for batch in batches
        ]

    def _total(self, tally: Tally) -> Tally:
        return Tally.of(self.model.ranks.gather_shares(tally)) if self.model.ranks else tally

    def _reference(self) -> AbstractContextManager[Model]:
        if self._is_initial and self.version == 0:
            return nullcontext(self.model)
        if self.model.adapter is not None:
            return self.model.without_adapter()
        return nullcontext(self._load_initial())


def score(model: Model, turns: Sequence[Turn], budget: int) -> list[tuple[float, ...]]:
    """The log-probability or the value of each sampled id, on every rank."""
    found: dict[int, tuple[float, ...]] = {}

    def keep(batch: list[int], scores: Scores) -> None:
        found.update(zip(batch, by_turn(scores, [turns[i] for i in batch]), strict=True))

    batches = _own_batches(model, [[turn] for turn in turns], budget)
    passes = [Pass([turns[index] for index in batch], partial(keep, batch)) for batch in batches]
    run_passes(model, passes, training=False)
    for share in model.ranks.gather_shares(found) if model.ranks else ():
        found |= share
    return [found[index] for index in range(len(turns))]


def _own_batches(
    model: Model, units: Sequence[Sequence[Turn]], budget: int, kept: int = 0, trunk: int = 0
) -> list[list[int]]:
    """This rank's micro-batches, as indices of `units`, with their images made ready."""
    model.show([image for unit in units for turn in unit for image in turn.images])
    own: Sequence[int] = range(len(units))
    if ranks := model.ranks:
        own = shares(units, ranks.shape.data_size, on_tree=model.on_tree)[ranks.data_rank]
    budget = _budget_for(model, budget)
    batches = pack([units[i] for i in own], budget, on_tree=model.on_tree, kept=kept, trunk=trunk)
    return [[own[place] for place in batch] for batch in batches]


def _budget_for(model: Model, budget: int) -> int:
    if model.ranks is None:
        return budget
    # The flat path calls the model for each turn, and ranks must count their calls alike.
    return budget * model.ranks.shape.context if model.on_tree else 0
