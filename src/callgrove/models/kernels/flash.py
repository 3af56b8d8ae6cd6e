"""Tree attention by torch's fused CPU kernel, backward too. It gives what `tree/blocks.py` gives.

H: heads of keys, K: keys, D: head size.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from callgrove.models.kernels import matmul
from callgrove.models.tree.blocks import Block
from callgrove.models.tree.scoring import Scoring
from callgrove.util.private_apis import cpu_flash_attention, cpu_flash_attention_backward


def suits_flash(query: Tensor, key_KHD: Tensor, value_KHD: Tensor, scoring: Scoring) -> bool:
    """Its backward pass multiplies by MKL, and gives each head of keys one thread."""
    is_plain = not scoring.cap and scoring.sinks is None and key_KHD.shape == value_KHD.shape
    is_fast = matmul.MKL_IS_FAST and torch.get_num_threads() <= 2 * key_KHD.shape[1]
    is_readable = query.is_cpu and query.dtype == torch.float32 and query.stride(-1) == 1
    return is_plain and is_fast and is_readable


class FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        blocks: Callable[[], Iterable[Block]],
        scoring: Scoring,
        query: Tensor,
        key_KHD: Tensor,
        value_KHD: Tensor,
    ) -> Tensor:
        result = query.new_empty(query.transpose(1, 2).shape)
        output, logsumexp = result.transpose(1, 2), query.new_empty(query.shape[:-1])
        for block in blocks():
            own, mask_QK = block.queries, block.mask(scoring.window, query.dtype)
            output[:, :, own], logsumexp[:, :, own] = cpu_flash_attention(
                query[:, :, own], *block.gathered(key_KHD, value_KHD), mask_QK, scoring.scale
            )
        ctx.save_for_backward(query, key_KHD, value_KHD, result, logsumexp)
        ctx.blocks, ctx.scoring = blocks, scoring
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        query, key_KHD, value_KHD, result, logsumexp = ctx.saved_tensors
        output, grad_query = result.transpose(1, 2), torch.empty_like(query)
        grad_key, grad_value = key_KHD.new_zeros(2, *key_KHD.shape)
        for block in ctx.blocks():
            own, mask_QK = block.queries, block.mask(ctx.scoring.window, query.dtype)
            inputs = query[:, :, own], *block.gathered(key_KHD, value_KHD)
            outputs = output[:, :, own], logsumexp[:, :, own]
            grad_query[:, :, own], *parts = cpu_flash_attention_backward(
                gradient[:, own].transpose(1, 2), (*inputs, *outputs), mask_QK, ctx.scoring.scale
            )
            for total, part in zip((grad_key, grad_value), parts, strict=True):
                total.index_add_(0, block.keys_K, part[0].transpose(0, 1))
        return None, None, grad_query, grad_key, grad_value
