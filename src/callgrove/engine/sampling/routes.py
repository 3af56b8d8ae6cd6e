"""The experts that each token of a prefix cache was given, by its slot.

S: slots, N: tokens, L: the model's layers, K: the experts of one token.
"""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from callgrove.models.memory.budgets import Dimensions
from callgrove.models.model import Model
from callgrove.models.tree.routing import NOT_REPLAYED, Route

_log = logging.getLogger(__name__)


class RouteCache:
    def __init__(self, model: Model) -> None:
        self._model, self._sizes = model, Dimensions.of(model.network.config)
        self._experts_SLK: Tensor | None = None

    def recorder(self, slots_N: Tensor, issued: int) -> Route:
        """For the pass whose tokens have these slots, of so many in all."""

        def record(layer: int, chosen_NK: Tensor) -> Tensor:
            held = self._experts_SLK
            if held is None or len(held) < issued:
                shape = 2 * issued, self._sizes.layers, chosen_NK.shape[1]
                self._experts_SLK = chosen_NK.new_zeros(shape, dtype=torch.int16)
                if held is not None:
                    self._experts_SLK[: len(held)] = held
            assert self._experts_SLK is not None
            self._experts_SLK[slots_N, layer] = chosen_NK.short()
            return chosen_NK

        return record

    def of(self, slots: Sequence[int]) -> np.ndarray | None:
        if self._experts_SLK is None:  # Its routers choose in some other way.
            if self._model.has_routers:
                self._model.has_routers = False
                _log.warning(NOT_REPLAYED)
            return None
        experts_NLK = self._experts_SLK[list(slots)].cpu().numpy()
        return experts_NLK.astype(np.uint8) if self._sizes.experts <= 256 else experts_NLK
