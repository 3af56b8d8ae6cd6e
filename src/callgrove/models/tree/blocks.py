"""Tree attention without FlexAttention: each block of queries reads only the keys on its paths.

H: heads of keys, G: heads of queries for each, Q: queries, K: keys, D: head size.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from callgrove.models.kernels.matmul import product
from callgrove.models.tree.scoring import Scoring, softmax
from callgrove.models.tree.trie import TokenTree
from callgrove.util.private_apis import softmax_backward


@dataclass
class Block:
    """A run of queries, and the keys on their paths."""

    queries: slice
    keys_K: Tensor
    on_path_QK: Tensor
    query_positions_Q: Tensor
    key_positions_K: Tensor
    _masks: dict[int | None, Tensor] = field(default_factory=dict, init=False)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        # Additive and shared by the layers: a boolean mask is converted by each one.
        if window not in self._masks:
            queries_Q1 = self.query_positions_Q[:, None]
            visible_QK = self.on_path_QK & (self.key_positions_K <= queries_Q1)
            if window is not None:
                visible_QK &= self.key_positions_K > queries_Q1 - window
            self._masks[window] = torch.where(visible_QK, 0.0, -torch.inf).to(dtype)
        return self._masks[window]

    def gathered(self, key_KHD: Tensor, value_KHD: Tensor) -> tuple[Tensor, Tensor]:
        """Its own keys and values, as [1, H, K, D]."""
        key, value = (whole.index_select(0, self.keys_K) for whole in (key_KHD, value_KHD))
        return key.transpose(0, 1)[None], value.transpose(0, 1)[None]


def block_size(device: torch.device) -> int:
    """Queries per block. A CPU pays for masked pairs; an accelerator pays for each launch."""
    return 128 if device.type == "cpu" else 1024


def blocks_of(tree: TokenTree, device: torch.device, nodes: range) -> Iterator[Block]:
    step, keys = block_size(device), np.arange(nodes.start)
    for start in nodes[::step]:
        queries = np.arange(start, min(start + step, nodes.stop))
        # An earlier node is seen from this block only if its subtree is still open.
        keys = np.concatenate([keys[tree.ends[keys] > start], queries])
        on_path = (keys <= queries[:, None]) & (queries[:, None] < tree.ends[keys])
        arrays = keys, on_path, tree.positions[queries], tree.positions[keys]
        own = slice(start - nodes.start, start - nodes.start + len(queries))
        yield Block(own, *(torch.from_numpy(array).to(device) for array in arrays))


class BlockwiseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        blocks: Callable[[], Iterable[Block]],
        scoring: Scoring,
        query: Tensor,
        key_KHD: Tensor,
        value_KHD: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        """The `sinks` are those of `scoring`. Autograd sees only arguments."""
        ctx.save_for_backward(query, key_KHD, value_KHD, sinks)
        ctx.blocks, ctx.scoring = blocks, replace(scoring, sinks=None)
        _, heads, length, _ = query.shape
        output = query.new_empty((1, length, heads, value_KHD.shape[-1]))
        for block in blocks():
            key, value = block.gathered(key_KHD, value_KHD)
            mask_QK = block.mask(scoring.window, query.dtype)
            attended = scoring.attend(query[:, :, block.queries], key, value, mask_QK)
            output[:, block.queries] = attended.transpose(1, 2)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        query, key_KHD, value_KHD, sinks = ctx.saved_tensors
        scoring, groups = ctx.scoring, (key_KHD.shape[1], -1)
        sinks_HG11 = None if sinks is None else sinks.float().view(*groups, 1, 1)
        grad_sinks_HG = query.new_zeros(query.shape[1], dtype=torch.float32).view(groups)
        query_HGQD = query[0].unflatten(0, groups).float() * scoring.scale
        grad_HGQD = gradient[0].transpose(0, 1).unflatten(0, groups).float()
        key_HKD, value_HKD = (t.transpose(0, 1).float().contiguous() for t in (key_KHD, value_KHD))
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query_HGQD, key_HKD, value_HKD))
        for block in ctx.blocks():
            own, seen = block.queries, block.keys_K
            mask_QK = block.mask(scoring.window, query.dtype)
            for head, (keys, values) in enumerate(zip(key_HKD, value_HKD, strict=True)):
                queries = grad_HGQD[head, :, own], query_HGQD[head, :, own]
                visible = keys.index_select(0, seen), values.index_select(0, seen)
                sinks_G11 = None if sinks_HG11 is None else sinks_HG11[head]
                parts = _gradients(*queries, *visible, mask_QK, replace(scoring, sinks=sinks_G11))
                grad_sinks_HG[head] += parts[3]
                grad_query[head, :, own] = parts[0]
                grad_key[head].index_add_(0, seen, parts[1])
                grad_value[head].index_add_(0, seen, parts[2])
        grad_query = grad_query.mul_(scoring.scale).flatten(0, 1)[None]
        totals = grad_query, grad_key.transpose(0, 1), grad_value.transpose(0, 1)
        grad_sinks = None if sinks is None else grad_sinks_HG.flatten().to(sinks.dtype)
        return None, None, *(total.to(query.dtype) for total in totals), grad_sinks


def _gradients(
    grad_GQD: Tensor,
    query_GQD: Tensor,
    key_KD: Tensor,
    value_KD: Tensor,
    mask_QK: Tensor,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
    """The backward pass of one head of keys. On AMD's CPUs it is twice as fast as flash's."""
    gradient, query = grad_GQD.flatten(0, 1), query_GQD.flatten(0, 1)
    logits = scoring.capped(product(query, key_KD))
    slopes = 1 - (logits / scoring.cap) ** 2 if scoring.cap else None
    logits_GQK = logits.view(-1, *mask_QK.shape).add_(mask_QK)
    weights = softmax(logits_GQK, scoring.sinks).flatten(0, 1)
    grad_logits = softmax_backward(product(gradient, value_KD), weights)
    # Raising a sink and every score alike changes nothing, so their gradients add up to zero.
    grad_sinks = 0.0 if scoring.sinks is None else -grad_logits.view_as(logits_GQK).sum((1, 2))
    grad_logits = grad_logits if slopes is None else grad_logits.mul_(slopes)
    grad_query = product(grad_logits, key_KD.T).view_as(query_GQD)
    grad_key, grad_value = product(query.T, grad_logits.T).T, product(gradient.T, weights.T).T
    return grad_query, grad_key.contiguous(), grad_value.contiguous(), grad_sinks
