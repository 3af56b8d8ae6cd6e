"""Attention whose cost follows the tree, plugged into transformers' attention interface.

H: heads, K: keys, D: head size.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from callgrove.models.kernels.flash import FlashAttention, suits_flash
from callgrove.models.parallel.ranks import local
from callgrove.models.tree.blocks import BlockwiseAttention, block_size, blocks_of
from callgrove.models.tree.flex import SMALLEST_HEAD, FlexMasks, flex
from callgrove.models.tree.recurrent import Mix, Recurrence, States, runs_of
from callgrove.models.tree.routing import Route
from callgrove.models.tree.scoring import Scoring
from callgrove.models.tree.trie import TokenTree

TREE_ATTENTION = "callgrove_tree"
FLEX_DEVICES = ("cuda", "meta")
"""FlexAttention has no backward pass on a CPU. Meta stands for a GPU in a rehearsal."""
KEPT_PAIRS = 2**23
"""The most query-key pairs whose masks are kept for all layers: a chain of 4,096 tokens."""


class UnsupportedAttention(Exception):
    """The model asks for something that tree attention does not compute."""


@dataclass
class Layout:
    """The forward argument `tree`: what each query of a packed row may see."""

    attend: Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]
    """Takes the row's queries, and all keys and values."""
    store: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    """Takes a layer's new keys and values, and gives all that `attend` reads."""
    flex: FlexMasks | None = None
    """The same visibility, for FlexAttention."""
    recur: Callable[[nn.Module, Mix, Tensor], Tensor] | None = None
    """Runs a recurrent layer along the branches."""
    route: Route | None = None
    """Records or replays the choice of experts."""
    windows: list[int | None] = field(default_factory=list)
    """The sliding window that each layer asked for, for the start-up probe."""


def tree_layout(
    tree: TokenTree, device: torch.device, nodes: range | None = None, states: States | None = None
) -> Layout:
    """The layout of a row that holds `nodes`, by default all. Keys are the whole tree's.

    `states` has the recurrent layers' state before the row, if it does not begin at the root.
    """
    nodes = nodes or range(len(tree.tokens))
    masks = FlexMasks(tree, nodes, device) if device.type in FLEX_DEVICES else None
    made = partial(blocks_of, tree, device, nodes)
    blocks = made if tree.positions.sum() > KEPT_PAIRS else cache(lambda: list(made()))
    runs = partial(runs_of, tree, nodes, least=block_size(device))
    recurrence = cache(lambda: Recurrence(list(runs()), device, states or {}))

    def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Any:
        if suits_flash(query, key, value, scoring):
            return FlashAttention.apply(blocks, scoring, query, key, value)  # type: ignore[no-untyped-call]
        return BlockwiseAttention.apply(blocks, scoring, query, key, value, scoring.sinks)  # type: ignore[no-untyped-call]

    return Layout(attend, flex=masks, recur=lambda *layer: recurrence()(*layer))


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: Layout | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree is None:
        raise UnsupportedAttention("the tree does not reach its attention layers")
    if options.get("position_bias") is not None:
        raise UnsupportedAttention("its attention uses position_bias")
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise UnsupportedAttention("its attention is not plain causal attention")
    tree.windows.append(sliding_window)

    # Rotary embeddings leave queries and keys in fp32 under autocast.
    query, key = query.to(value.dtype), key.to(value.dtype)
    # With tokens first, each gathered key is one contiguous copy.
    key_KHD, value_KHD = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if tree.store is not None:
        key_KHD, value_KHD = tree.store(module.layer_idx, key_KHD, value_KHD)
    sinks = None if s_aux is None else local(s_aux)
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, sinks)
    if tree.flex and query.shape[-1] >= SMALLEST_HEAD:
        key, value = key_KHD.transpose(0, 1)[None], value_KHD.transpose(0, 1)[None]
        output = flex(query, key, value, tree.flex.mask(sliding_window), scoring)
        return output.transpose(1, 2).contiguous(), None
    return tree.attend(query, key_KHD, value_KHD, scoring), None


AttentionInterface.register(TREE_ATTENTION, tree_attention)
