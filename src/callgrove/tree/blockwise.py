"""Attention over a row's blocks, which keeps only its inputs for the backward pass.

Each block's gathered keys would add up to the square of the row's length.
H: heads of keys, G: heads of queries for each, Q: queries, K: keys, D: head size.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from callgrove.matmul import product
from callgrove.tree.blocks import Block


class BlockwiseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key_KHD: Tensor,
        value_KHD: Tensor,
        blocks: Callable[[], Iterable[Block]],
        window: int | None,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(query, key_KHD, value_KHD)
        ctx.blocks, ctx.window, ctx.scale = blocks, window, scale
        _, heads, length, _ = query.shape
        output, start = query.new_empty((1, length, heads, value_KHD.shape[-1])), 0
        for block in blocks():
            own = slice(start, start := start + len(block))
            output[:, own] = block.attend(query[:, :, own], key_KHD, value_KHD, window, scale)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        query, key_KHD, value_KHD = ctx.saved_tensors
        groups = (key_KHD.shape[1], -1)
        query_HGQD = query[0].unflatten(0, groups).float() * ctx.scale
        gradient_HGQD = gradient[0].transpose(0, 1).unflatten(0, groups).float()
        key_HKD, value_HKD = (t.transpose(0, 1).float().contiguous() for t in (key_KHD, value_KHD))
        by_query, by_key, by_value = map(torch.zeros_like, (query_HGQD, key_HKD, value_HKD))
        start = 0
        for block in ctx.blocks():
            own, seen = slice(start, start := start + len(block)), block.keys_K
            mask_QK = block.mask(ctx.window, query.dtype)
            for head, (keys, values) in enumerate(zip(key_HKD, value_HKD, strict=True)):
                queries = gradient_HGQD[head, :, own], query_HGQD[head, :, own]
                visible = keys.index_select(0, seen), values.index_select(0, seen)
                parts = _gradients(*queries, *visible, mask_QK)
                by_query[head, :, own] = parts[0]
                by_key[head].index_add_(0, seen, parts[1])
                by_value[head].index_add_(0, seen, parts[2])
        by_query = by_query.mul_(ctx.scale).flatten(0, 1)[None]
        totals = by_query, by_key.transpose(0, 1), by_value.transpose(0, 1)
        return *(total.to(query.dtype) for total in totals), None, None, None


def _gradients(
    gradient_GQD: Tensor, query_GQD: Tensor, key_KD: Tensor, value_KD: Tensor, mask_QK: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For one head of keys. On a CPU this is twice as fast as the fused kernel's backward pass."""
    gradient, query = gradient_GQD.flatten(0, 1), query_GQD.flatten(0, 1)
    scores_GQK = product(query, key_KD).view(-1, *mask_QK.shape).add_(mask_QK)
    weights, by_weights = scores_GQK.softmax(-1).flatten(0, 1), product(gradient, value_KD)
    by_scores = torch.ops.aten._softmax_backward_data(by_weights, weights, -1, weights.dtype)
    by_query = product(by_scores, key_KD.T).view_as(query_GQD)
    by_key, by_value = product(query.T, by_scores.T).T, product(gradient.T, weights.T).T
    return by_query, by_key.contiguous(), by_value.contiguous()
