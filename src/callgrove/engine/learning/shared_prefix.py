"""A prefix that several micro-batches share, computed once for all of them.

They read its keys and values, and any recurrent state. It then goes backward once, with the sum of
their gradients.

H: heads of keys, N: nodes, D: head size.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from callgrove.models.model import Model
from callgrove.models.tree.attention import tree_layout
from callgrove.models.tree.recurrent import Recurrence, Run, States
from callgrove.models.tree.routing import replayed
from callgrove.models.tree.trie import Ids, build_tree
from callgrove.records import Turn


class SharedPrefix:
    """The first `length` ids of a turn's `sequence`. None of them may predict a sampled id."""

    def __init__(self, model: Model, turn: Turn, sequence: Ids, length: int, *, keep: bool) -> None:
        """`keep` its activations until `backward`, which otherwise computes them again."""
        self.length, self._model, self._turn = length, model, turn
        self._chain = build_tree([sequence[:length]])
        self._rotary = model.positions(sequence)[..., :length]
        with torch.set_grad_enabled(keep):
            carried = self._carried()
        self._kept = carried if keep else None
        # In fp32 at any precision, since their gradients are sums over the micro-batches.
        self._cached = {
            layer: {name: part.detach().float().requires_grad_() for name, part in parts.items()}
            for layer, parts in carried.items()
        }
        self.states: States = {length - 1: self._cached}

    def prepend(self, layer: int, key_NHD: Tensor, value_NHD: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values for the prefix, and then for the nodes after it."""
        keys, values = (part.to(value_NHD.dtype) for part in self._cached[layer].values())
        return torch.cat([keys, key_NHD]), torch.cat([values, value_NHD])

    def backward(self) -> None:
        terms = [
            (part * cached.grad).sum()
            for layer, parts in (self._kept or self._carried()).items()
            for part, cached in zip(parts.values(), self._cached[layer].values(), strict=True)
            if part.requires_grad and cached.grad is not None
        ]
        torch.autograd.backward(terms)

    def _carried(self) -> dict[Any, dict[Any, Tensor]]:
        """What later tokens read: by an attention layer's number, and by recurrent module."""
        found: dict[Any, dict[Any, Tensor]] = {}

        def note(layer: int, key_NHD: Tensor, value_NHD: Tensor) -> tuple[Tensor, Tensor]:
            # A recomputed layer calls twice.
            found.setdefault(layer, {"keys": key_NHD, "values": value_NHD})
            return key_NHD, value_NHD

        layout = tree_layout(self._chain, self._model.device)
        layout.store = note
        if self._model.replays:
            nodes = range(self.length)
            layout.route = replayed(self._chain, [self._turn], nodes, self._model.device)
        states: States = {0: {}}
        if self._model.state_bytes:
            whole = Run(np.arange(self.length), start=None, end=0)
            layout.recur = Recurrence([whole], self._model.device, states, keep=[0])
        self._model.tree_hidden(self._chain.tokens, self._rotary, layout)
        return found | states[0]
