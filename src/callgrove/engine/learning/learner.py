"""The learner: `accumulate` computes a batch's gradient, and `step` applies it.

On a mesh, every rank is given the same calls, each with its own share of the batch.
"""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch

from callgrove.config import Optim
from callgrove.engine.learning import flat, mesh, optimizers, packing
from callgrove.engine.learning.logits import gradients_in_place
from callgrove.engine.learning.logprobs import Outputs, Pass, first_column, input_ids
from callgrove.engine.learning.objective import (
    Objective,
    StepMetrics,
    Totals,
    active,
    for_the_guard,
)
from callgrove.engine.learning.passes import micro_batches, pass_budget, run_passes
from callgrove.engine.learning.shared_prefix import SharedPrefix
from callgrove.errors import CallgroveError, OutOfMemory
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.model import Model
from callgrove.models.parallel.ranks import Ranks
from callgrove.models.probe import probe_padding
from callgrove.models.saving import save_model
from callgrove.protocols import Loss, Needs
from callgrove.records import Example, Turn

T = TypeVar("T")
_SMALLEST_BUDGET = 64
_log = logging.getLogger(__name__)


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
        self.version, self.model = 0, _probed(model)
        self._budget = micro_batch_tokens  # No result depends on it, beyond rounding.
        self._pass_factor = packing.PASS_FACTORS[model.device.type]
        self._is_initial = is_initial
        self._max_grad_norm = optim.max_grad_norm or math.inf
        self._load_initial = cache(lambda: _probed(load_initial()))
        if model.trained:
            self._optimizer = optimizers.make_optimizer(model, optim, own_optimizer)
        self._loss_is_finite = True

    @classmethod
    def load(
        cls,
        spec: ModelSpec,
        *,
        trainable: bool,
        checkpoint: Path | None = None,
        ranks: Ranks | None = None,
        base: Model | None = None,
    ) -> Self:
        config, load = spec.config, partial(load_model, spec, ranks=ranks)
        assert config.micro_batch_tokens is not None
        return cls(
            load(trainable=trainable, checkpoint=checkpoint, base=base),
            config.optim,
            config.micro_batch_tokens,
            partial(load, trainable=False),
            spec.functions.get("optimizer"),
            is_initial=trainable or checkpoint is None,
        )

    def accumulate(
        self, examples: Sequence[Example], loss: Loss, needs: Needs, totals: Totals | None = None
    ) -> dict[str, float]:
        """Compute the gradient. `totals` are the whole batch's, if this is only a share of it."""
        totals = totals or Totals.of(examples)
        return self._retrying(self._accumulate, examples, loss, needs, totals)

    def step(self, lr: float) -> dict[str, float]:
        """Clip the gradient and update the weights, unless the gradient is zero or not finite."""
        model, limit = self.model, self._max_grad_norm
        if model.ranks:
            norm = mesh.clip_grad_norm(model, model.ranks, limit)
        else:
            norm = float(torch.nn.utils.clip_grad_norm_(model.trained.values(), limit))
        finite = self._loss_is_finite and math.isfinite(norm)
        # With no gradient Adam would still drift on its momentum, and only when nothing is skipped.
        if finite and norm > 0:
            for group in self._optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
            try:
                self._optimizer.step()
            except torch.OutOfMemoryError:  # Some weights may have moved, so nothing is saved.
                raise CallgroveError(
                    "The GPU ran out of memory for the optimiser's state. "
                    "Set optim.bits=8 or lora.rank=16."
                ) from None
            self.version += 1
        model.network.zero_grad()
        return {"grad_norm": norm, "lr": lr, "updates/not_finite": float(not finite)}

    def measure(
        self, examples: Sequence[Example], loss: Loss, totals: Totals | None = None
    ) -> dict[str, float]:
        """The loss and its metrics, with no gradient. `totals` are as in `accumulate`."""
        return self._retrying(self._measure, examples, loss, totals or Totals.of(examples))

    def compute_logprobs(
        self, turns: Sequence[Turn], *, reference: bool = False
    ) -> list[tuple[float, ...]]:
        return first_column(self.compute_top(turns, reference=reference))

    def compute_top(self, turns: Sequence[Turn], *, reference: bool = False) -> list[np.ndarray]:
        with self._reference() if reference else nullcontext(self.model) as model:
            return self._retrying(lambda: compute_outputs(model, turns, self._budget))

    def compute_values(self, turns: Sequence[Turn]) -> list[tuple[float, ...]]:
        return self.compute_logprobs(turns)  # The same pass, which ends in the scalar head.

    def layout(self) -> tuple[list[int], bool]:
        """Which share of a batch each rank takes, and whether the model is on the tree."""
        ranks = self.model.ranks
        return ranks.gather(ranks.data_rank) if ranks else [0], self.model.on_tree

    def save_weights(self, folder: Path) -> None:
        save_model(self.model, folder)

    def save_optimizer(self, folder: Path) -> None:
        optimizers.save_state(self._optimizer, self.model, folder, self.version)

    def load_optimizer(self, folder: Path) -> None:
        self.version = optimizers.load_state(self._optimizer, self.model, folder)

    def _accumulate(
        self, examples: Sequence[Example], loss: Loss, needs: Needs, totals: Totals
    ) -> dict[str, float]:
        model = self.model
        model.network.zero_grad()
        objective = Objective(
            loss, totals.counts, needs.entropy_gradient, self.version, model.scalar
        )
        learned = active(examples, needs)
        with gradients_in_place(model):
            for prefix_tokens, sharing in self._by_shared_prefix(learned):
                with self._making_room_for(prefix_tokens) as keep:
                    self._backpropagate(sharing, prefix_tokens, objective, keep_prefix=keep)
        if model.ranks:
            mesh.sum_gradients(model, model.ranks)
        # The guard on the sampler runs even with nothing to learn. Every rank must join in it.
        if not (needs.zero_advantages or model.scalar):
            turns = [turn for example in for_the_guard(examples, needs) for turn in example.turns]
            for places, rows, computed in _forward_only(model, turns, self._budget):
                logprobs = first_column(rows)
                objective.metrics.add_gaps([turns[p] for p in places], logprobs, self.version)
                objective.metrics.computed += computed

        metrics = self._over_ranks(objective.metrics)
        self._loss_is_finite = math.isfinite(metrics.loss)
        return {**metrics.summary(), "tokens/flat": totals.flat_tokens}

    def _by_shared_prefix(self, examples: Sequence[Example]) -> list[tuple[int, Sequence[Example]]]:
        """Each prefix that gets passes of its own, as its length and the examples that share it."""
        model = self.model
        if model.ranks or not (model.kept_tokens and model.on_tree):
            return [(0, examples)]
        units = [example.turns for example in examples]
        found = packing.by_shared_prefix(units, self._budget, self._batch_end(), self._pass_factor)
        return [(tokens, [examples[place] for place in places]) for tokens, places in found]

    def _batch_end(self) -> int:
        """Micro-batches end early to spare recomputing, unless a further pass costs more."""
        kept = self.model.kept_tokens
        return self._budget if kept and self._pass_factor > 1 else kept

    @contextmanager
    def _making_room_for(self, prefix_tokens: int) -> Iterator[bool]:
        """Whether a prefix keeps its activations, which then count against `kept_tokens`."""
        kept = self.model.kept_tokens
        # Where micro-batches fill their budget, they would only recompute as much instead.
        fits = 2 * prefix_tokens <= kept and self._batch_end() == kept
        self.model.kept_tokens -= prefix_tokens if fits else 0
        try:
            yield fits
        finally:
            self.model.kept_tokens = kept

    def _backpropagate(
        self,
        examples: Sequence[Example],
        prefix_tokens: int,
        objective: Objective,
        *,
        keep_prefix: bool,
    ) -> None:
        model, prefix, end = self.model, None, self._batch_end()
        batches = micro_batches(model, examples, objective, self._budget, end, prefix_tokens)
        if prefix_tokens:
            first = examples[0].turns[0]
            prefix = SharedPrefix(model, first, input_ids(first), prefix_tokens, keep=keep_prefix)
        run = partial(run_passes, model, entropy_gradient=objective.entropy_gradient, prefix=prefix)
        run([one for batch in batches for one in batch.first_passes()], training=False)
        run([one for batch in batches for one in batch.training_passes()], training=True)
        if prefix:
            prefix.backward()
            objective.metrics.computed += prefix_tokens

    def _measure(self, examples: Sequence[Example], loss: Loss, totals: Totals) -> dict[str, float]:
        model = self.model
        objective = Objective(
            loss, totals.counts, entropy_gradient=False, version=self.version, scalar=model.scalar
        )
        batches = micro_batches(model, examples, objective, self._budget)
        run_passes(model, [one for b in batches for one in b.measuring_passes()], training=False)
        return self._over_ranks(objective.metrics).summary()

    def _over_ranks(self, own: StepMetrics) -> StepMetrics:
        return StepMetrics.merged(self.model.ranks.gather_shares(own)) if self.model.ranks else own

    @contextmanager
    def _reference(self) -> Iterator[Model]:
        # The reference is a model in its own right, which chooses its own experts.
        unreplayed = replace(self.model, replays=False)
        if self._is_initial and self.version == 0:
            yield unreplayed
        elif self.model.adapter is not None:
            with self.model.adapter.disable_adapter():
                yield unreplayed
        else:
            yield self._load_initial()

    def _retrying(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do the work, and start it afresh on half the budget whenever memory runs out."""
        while True:
            try:
                return work(*arguments)
            except torch.OutOfMemoryError:
                self._halve_budget()
            # Only here has the traceback let go of the failed pass's tensors.
            gc.collect()
            torch.cuda.empty_cache()

    def _halve_budget(self) -> None:
        if self.model.ranks:  # The others are inside a collective, and cannot start again.
            raise OutOfMemory(
                f"A rank ran out of memory. Resume with micro_batch_tokens={self._budget // 2}, "
                "offload_activations=true or mesh.offload=true."
            ) from None
        if self._budget // 2 < _SMALLEST_BUDGET:
            raise OutOfMemory(
                "The GPU ran out of memory even with one sequence at a time. Set "
                "offload_activations=true or lora.rank=16 lora.bits=4, or shorten the episodes."
            ) from None
        self._budget, self.model.kept_tokens = self._budget // 2, 0
        _log.warning("Out of memory, so going on with micro_batch_tokens=%d.", self._budget)


def compute_outputs(model: Model, turns: Sequence[Turn], budget: int) -> list[np.ndarray]:
    """For each turn, a row of outputs for each sampled id. Only a pipeline's last stage has any."""
    found: dict[int, np.ndarray] = {}
    for places, outputs, _ in _forward_only(model, turns, budget):
        found.update(zip(places, outputs, strict=True))
    return [found[place] for place in sorted(found)]


def _forward_only(
    model: Model, turns: Sequence[Turn], budget: int
) -> list[tuple[list[int], list[np.ndarray], int]]:
    """For each pass: its places among `turns`, their outputs, and how many tokens it computed."""
    results = []

    def keep(places: list[int], outputs: Outputs) -> None:
        results.append((places, outputs.rows_by_turn([turns[p] for p in places]), outputs.computed))

    model.show([image for turn in turns for image in turn.images])
    budget = pass_budget(model, budget)
    if model.on_tree:
        batches = packing.pack_turns(turns, budget)
    else:
        batches = flat.pack(model, [[turn] for turn in turns], budget)
    passes = [Pass([turns[place] for place in batch], partial(keep, batch)) for batch in batches]
    run_passes(model, passes, training=False)
    return results


def _probed(model: Model) -> Model:
    if not model.on_tree:
        probe_padding(model)
    return model
