"""Run the model on micro-batches. On a mesh, every rank makes the same number of passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from callgrove.learning.scoring import Scores, score_turns
from callgrove.learning.trunk import Trunk
from callgrove.models.model import Model
from callgrove.records import Turn


@dataclass(frozen=True)
class Pass:
    turns: Sequence[Turn]
    take: Callable[[Scores], Tensor | None]
    """Is given the scores, on a pipeline's last stage. In training it gives what to minimise."""


_IDLE = Pass([Turn(added_ids=(0,) * 16, sampled_ids=(0,))], lambda s: 0 * s.outputs_E.sum())
"""For a rank with less work, which must still join in the others' collectives."""


def run_passes(
    model: Model,
    passes: Sequence[Pass],
    *,
    training: bool,
    entropy_gradient: bool = False,
    trunk: Trunk | None = None,
) -> None:
    ranks = model.ranks
    if ranks:
        passes = [*passes, *[_IDLE] * (max(ranks.gather(len(passes))) - len(passes))]
    with torch.set_grad_enabled(training):
        if ranks and ranks.shape.pipeline > 1:
            from callgrove.learning.pipeline import run_pipeline

            return run_pipeline(model, ranks, passes, entropy_gradient)
        for number, one in enumerate(passes, 1):
            if ranks and training:  # Replicas, often on other nodes, exchange gradients once.
                model.network.set_requires_all_reduce(number == len(passes))
            scores = score_turns(model, one.turns, entropy_gradient=entropy_gradient, trunk=trunk)
            target = one.take(scores)
            if training and target is not None:
                target.backward()
