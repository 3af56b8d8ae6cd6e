"""Attention for a long row, in memory that is linear in its length.

Kept for the backward pass, each block's mask and gathered keys would add up to the square of it.
Here they are made when needed, in both passes. H: heads, Q: queries, K: keys, D: head size.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from callgrove.tree.blocks import Block


class LongAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key_KHD: Tensor,
        value_KHD: Tensor,
        blocks: Callable[[], Iterable[Block]],
        window: int | None,
        scale: float | None,
    ) -> Tensor:
        ctx.save_for_backward(query, key_KHD, value_KHD)
        ctx.blocks, ctx.settings = blocks, (window, scale)
        _, heads, length, _ = query.shape
        output, start = query.new_empty((1, length, heads, value_KHD.shape[-1])), 0
        for block in blocks():
            own = slice(start, start := start + len(block))
            seen = key_KHD[block.keys_K], value_KHD[block.keys_K]
            output[:, own] = block.attend(query[:, :, own], *seen, window, scale)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        inputs = query, key_KHD, value_KHD = ctx.saved_tensors
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in inputs]
        start = 0
        for block in ctx.blocks():
            own = slice(start, start := start + len(block))
            parts = query[:, :, own], key_KHD[block.keys_K], value_KHD[block.keys_K]
            with torch.enable_grad():
                leaves = [part.detach().requires_grad_() for part in parts]
                output = block.attend(*leaves, *ctx.settings)
            by_query, *by_key = torch.autograd.grad(output, leaves, gradient[:, own])
            totals[0][:, :, own] = by_query
            for total, part in zip(totals[1:], by_key, strict=True):
                total.index_add_(0, block.keys_K, part.float())
        return *(total.to(query.dtype) for total in totals), None, None, None
