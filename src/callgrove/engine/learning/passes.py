"""Cut examples into micro-batches, and run the model forward and backward on each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from callgrove.engine.learning import flat, packing
from callgrove.engine.learning.logprobs import Outputs, Pass, TreeRow
from callgrove.engine.learning.objective import Objective
from callgrove.engine.learning.shared_prefix import SharedPrefix
from callgrove.models.model import Model
from callgrove.records import Example, Turn

_IDLE = Pass([Turn(added_ids=(0,) * 16, sampled_ids=(0,))], lambda s: 0 * s.outputs_E.sum())
"""The pass of a rank with less work, which must still join in the others' collectives."""


@dataclass
class MicroBatch:
    """Whole examples, for one call of the loss.

    Usually they take one pass. If they do not fit, every piece first goes forward alone, so that
    the loss sees them whole. Each then goes forward again and backward with its part of the
    loss's gradient.
    """

    examples: list[Example]
    pieces: list[list[Turn]]
    """The examples' turns in order, cut into those of each pass."""
    objective: Objective
    _outputs: list[Outputs] = field(default_factory=list)
    _gradients: list[Tensor | None] = field(default_factory=list)

    def first_passes(self) -> list[Pass]:
        if len(self.pieces) == 1:
            return []
        return [Pass(piece, self._outputs.append) for piece in self.pieces]

    def training_passes(self) -> list[Pass]:
        passes, start = [], 0
        for piece in self.pieces:
            passes.append(Pass(piece, partial(self._surrogate, start)))
            start += sum(len(turn.sampled_ids) for turn in piece)
        return passes

    def measuring_passes(self) -> list[Pass]:
        """The passes that give the loss with no gradient."""

        def keep(outputs: Outputs) -> None:
            self._outputs.append(outputs)
            if len(self._outputs) == len(self.pieces):
                self.objective.add(self.examples, Outputs.joined(self._outputs))

        return [Pass(piece, keep) for piece in self.pieces]

    def _surrogate(self, start: int, outputs: Outputs) -> Tensor:
        """A number whose gradient through this piece is the loss's."""
        if start == 0:
            whole = Outputs.joined(self._outputs or [outputs])
            self._gradients = self.objective.gradient(self.examples, whole)
        self.objective.metrics.computed += outputs.computed * (2 if self._outputs else 1)
        pairs = zip((outputs.outputs_E, outputs.entropy_E), self._gradients, strict=True)
        terms = [(v * g[start : start + len(v)]).sum() for v, g in pairs if g is not None]
        return sum(terms[1:], terms[0])


def micro_batches(
    model: Model,
    examples: Sequence[Example],
    objective: Objective,
    budget: int,
    kept: int = 0,
    prefix: int = 0,
) -> list[MicroBatch]:
    """`budget`, `kept` and `prefix` count tokens, as in `packing.pack`."""
    units, budget = [example.turns for example in examples], pass_budget(model, budget)
    model.show([image for unit in units for turn in unit for image in turn.images])

    def micro_batch(places: list[int]) -> MicroBatch:
        turns = [turn for place in places for turn in units[place]]
        if len(turns) == len(places):  # Packing has already made these fit.
            pieces = [turns]
        elif model.on_tree:
            pieces = packing.cut(turns, budget, prefix)
        else:
            pieces = flat.cut(model, turns, budget)
        return MicroBatch([examples[place] for place in places], pieces, objective)

    if model.on_tree:
        return list(map(micro_batch, packing.pack(units, budget, kept=kept, prefix=prefix)))
    return list(map(micro_batch, flat.pack(model, units, budget)))


def pass_budget(model: Model, budget: int) -> int:
    """Context-parallel ranks divide each pass, and the setting is for each of them."""
    return budget * model.ranks.shape.context if model.ranks else budget


def run_passes(
    model: Model,
    passes: Sequence[Pass],
    *,
    training: bool,
    entropy_gradient: bool = False,
    prefix: SharedPrefix | None = None,
) -> None:
    ranks = model.ranks
    if ranks:
        passes = [*passes, *[_IDLE] * (max(ranks.gather(len(passes))) - len(passes))]
    with torch.set_grad_enabled(training):
        if ranks and ranks.shape.pipeline > 1:
            from callgrove.engine.learning.pipeline import run_pipeline  # It is slow to import.

            return run_pipeline(model, ranks, passes, entropy_gradient)
        for number, one in enumerate(passes, 1):
            if ranks and training:  # Replicas, often on other nodes, exchange gradients once.
                model.network.set_requires_all_reduce(number == len(passes))
            outputs = forward(model, one.turns, entropy_gradient, prefix)
            surrogate = one.take(outputs)
            if training and surrogate is not None:
                surrogate.backward()


def forward(
    model: Model,
    turns: Sequence[Turn],
    entropy_gradient: bool = False,
    prefix: SharedPrefix | None = None,
) -> Outputs:
    if model.on_tree:
        return TreeRow(model, turns, prefix).outputs(entropy_gradient)
    return flat.outputs(model, turns, entropy_gradient)
