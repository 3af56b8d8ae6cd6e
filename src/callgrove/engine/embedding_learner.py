"""The learner of `algorithm=retriever`. It steps and keeps its optimiser as any learner does.

An example's first turn is a request. Each further turn is a tool, whose last id stands as sampled,
and whose value is its similarity to the request.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from callgrove.config import Config
from callgrove.engine.learning.learner import TorchLearner
from callgrove.engine.learning.logprobs import Outputs
from callgrove.engine.learning.objective import Objective, Totals
from callgrove.models.devices import pick_dtype
from callgrove.models.model import Model
from callgrove.models.retrieval.encoder import Encoder
from callgrove.protocols import Loss, Needs
from callgrove.records import Example


class EmbeddingLearner(TorchLearner):
    def __init__(
        self, encoder: Encoder, config: Config, own_optimizer: Callable[..., Any] | None
    ) -> None:
        dtype = pick_dtype(config.precision, encoder.network.device)
        # The encoder batches for itself, so there is no flat path to probe, and no budget.
        model = Model(encoder.network, dtype, flat_reason=None, scalar=True)
        super().__init__(model, config.optim, 0, lambda: model, own_optimizer)
        self.encoder, self._recompute = encoder, config.recompute

    def accumulate(
        self, examples: Sequence[Example], loss: Loss, needs: Needs, totals: Totals | None = None
    ) -> dict[str, float]:
        self.model.network.zero_grad()
        counts = Totals.of(examples).counts
        objective = Objective(
            loss, counts, entropy_gradient=False, version=self.version, scalar=True
        )
        if examples:
            outputs = self._similarities(examples)
            outputs.outputs_E.backward(objective.gradient(examples, outputs)[0])
            objective.metrics.computed = outputs.computed
        self._loss_is_finite = math.isfinite(objective.metrics.loss)
        return objective.metrics.summary()

    def save_weights(self, folder: Path) -> None:
        self.encoder.save(folder)

    def _similarities(self, examples: Sequence[Example]) -> Outputs:
        """A tool that several examples have is embedded once."""
        places: dict[tuple[int, ...], int] = {}
        rows = [
            [places.setdefault(t.added_ids + t.sampled_ids, len(places)) for t in example.turns]
            for example in examples
        ]
        with self.model.autocast():
            vectors_ND = self.encoder.vectors(list(places), recompute=self._recompute)
        values_E = torch.cat([vectors_ND[tools] @ vectors_ND[query] for query, *tools in rows])
        return Outputs(values_E, torch.zeros_like(values_E), sum(map(len, places)))
