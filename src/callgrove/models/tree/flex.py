"""Tree attention as one FlexAttention kernel, for CUDA. Its block mask comes from the trie."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from callgrove.errors import CallgroveError
from callgrove.models.tree.scoring import Scoring
from callgrove.models.tree.trie import TokenTree
from callgrove.util.private_apis import flash_attention

BLOCK = 128
SMALLEST_HEAD = 16
_MOST_KERNELS = 128
"""One is compiled for each head shape, for short and long rows, and with and without gradients.
A policy and a critic together pass dynamo's own limit of 8."""


@dataclass
class FlexMasks:
    """The block masks, by sliding window, of the nodes in `queries` against the whole tree."""

    tree: TokenTree
    queries: range
    device: torch.device
    _masks: dict[int | None, Any] = field(default_factory=dict)

    def mask(self, window: int | None) -> Any:
        if window not in self._masks:
            self._masks[window] = self._build(window)
        return self._masks[window]

    def _build(self, window: int | None) -> Any:
        from torch.nn.attention.flex_attention import BlockMask

        tree, queries, size = self.tree, self.queries, len(self.tree.tokens)
        # The kernel asks about a whole block, even where it runs past the last node.
        ends, positions = (np.pad(values, (0, BLOCK)) for values in (tree.ends, tree.positions))
        first_key = np.arange(0, size, BLOCK)
        ends_KB = ends[: len(first_key) * BLOCK].reshape(-1, BLOCK)
        first_query = np.arange(queries.start, queries.stop, BLOCK)[:, None]
        last_query = first_query + BLOCK - 1
        seen_QK = (first_key <= last_query) & (first_query < ends_KB.max(1))
        full_QK = (first_key + BLOCK <= first_query) & (last_query < ends_KB.min(1))
        full_QK &= (window is None) & (last_query < queries.stop)

        # Tensors, so that a new offset or window is not a new kernel.
        values = (ends, positions, queries.start, window or size)
        ends_N, positions_N, offset, reach = (torch.tensor(v, device=self.device) for v in values)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            node = query + offset
            near = positions_N[node] - positions_N[key] < reach
            return (key <= node) & (node < ends_N[key]) & near

        return BlockMask.from_kv_blocks(
            *self._listed(seen_QK & ~full_QK),
            *self._listed(full_QK),
            BLOCK_SIZE=BLOCK,
            mask_mod=sees,
            seq_lengths=(len(queries), size),
        )

    def _listed(self, chosen_QK: np.ndarray) -> tuple[Tensor, Tensor]:
        """For each block of queries, how many blocks of keys are chosen, and those first."""
        counts, order = chosen_QK.sum(1), np.argsort(~chosen_QK, axis=1, kind="stable")
        counts_Q, order_QK = (torch.from_numpy(a).int().to(self.device) for a in (counts, order))
        return counts_Q[None, None], order_QK[None, None]


def flex(query: Tensor, key: Tensor, value: Tensor, mask: Any, scoring: Scoring) -> Tensor:
    from torch.nn.attention.flex_attention import AuxRequest

    if (key.requires_grad or value.requires_grad) and key.shape[2] <= 2 * query.shape[2]:
        # Going backward, one program takes all the queries of a block of keys. With few heads of
        # keys, those of a shared prompt would keep the rest of the GPU waiting. Copies of a
        # long prefix's keys would take more memory than the pass's own tokens.
        copies = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    if query.is_meta:
        output = fused_on_meta(query, key, value)
        return _with_sinks(output, query[..., 0], scoring.sinks)
    # For under 128 queries Inductor would pick its decoding kernel, which cannot take our mask.
    options: dict[str, Any] = {"kernel_options": {"BACKEND": "TRITON"}, "scale": scoring.scale}
    options |= {"block_mask": mask, "enable_gqa": True}
    if scoring.cap:
        options["score_mod"] = _capping(torch.full((), scoring.cap, device=query.device))
    attend = partial(_kernel(query.is_cuda), query, key, value, **options)
    with torch.compiler.config.patch(recompile_limit=_MOST_KERNELS):  # type: ignore[attr-defined]
        if scoring.sinks is None:
            return cast(Tensor, attend())
        output, extra = attend(return_aux=AuxRequest(lse=True))
    return _with_sinks(output, extra.lse, scoring.sinks)


def _with_sinks(output_1HQD: Tensor, lse_1HQ: Tensor, sinks_H: Tensor | None) -> Tensor:
    if sinks_H is None:
        return output_1HQD
    shares_1HQ = torch.sigmoid(lse_1HQ.float() - sinks_H.float()[:, None])
    return (output_1HQD * shares_1HQ[..., None]).to(output_1HQD.dtype)


def _capping(cap: Tensor) -> Callable[..., Tensor]:
    """The cap is a tensor, since the compiler cannot take a float that it treats as variable."""

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / cap) * cap

    return capped


def fused_on_meta(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """For a rehearsal: attention that keeps what a GPU's fused kernels keep, and no scores."""
    output = flash_attention(query, key, value)
    width = value.shape[-1]  # Under latent attention it is not the queries'.
    return output if output.shape[-1] == width else output[..., :1].repeat(1, 1, 1, width)


@cache
def _kernel(compiled: bool) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    def fused(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        # Uncompiled, it makes every pair's score: 34 GB for a layer of an 8B at 16,384 tokens.
        if not torch.compiler.is_compiling():
            raise CallgroveError(
                "Tree attention on a GPU needs torch.compile, which is turned off or has given up. "
                "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, or set tree=false."
            )
        return flex_attention(query, key, value, **options)

    if not compiled:
        return flex_attention
    # With `fullgraph`, passing the limit on recompiling is an error and no longer a warning.
    return torch.compile(fused, dynamic=True, fullgraph=True)
