"""Attention whose cost follows the tree, plugged into transformers' attention interface.

Queries are cut into blocks, and each block reads only the keys that some query of it can see.
H: heads, Q: queries, K: keys, D: head size.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from callgrove.tree.flex import SMALLEST_HEAD, FlexMasks, flex
from callgrove.tree.trie import Ids, TokenTree

TREE_ATTENTION = "callgrove_tree"
FLEX_DEVICES = ("cuda",)
"""On a CPU it has no backward pass."""


class UnsupportedAttention(Exception):
    """The model asks for something that tree attention does not compute."""


@dataclass
class Block:
    """A run of queries, and the keys on their paths."""

    keys_K: Tensor
    on_path_QK: Tensor
    query_positions_Q: Tensor
    key_positions_K: Tensor
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        # Additive and shared by the layers: a boolean mask is converted and saved by each one.
        if window not in self._masks:
            distance_QK = self.query_positions_Q[:, None] - self.key_positions_K
            visible_QK = self.on_path_QK & (distance_QK >= 0)
            if window is not None:
                visible_QK &= distance_QK < window
            self._masks[window] = torch.where(visible_QK, 0.0, -torch.inf).to(dtype)
        return self._masks[window]


@dataclass
class Layout:
    """The forward argument `tree`: what each query of a packed row may see."""

    blocks: Callable[[], list[Block]]
    """Their queries, one block after another, are the row."""
    store: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    """Takes a layer's new keys and values, and gives those that the blocks index."""
    flex: FlexMasks | None = None
    """The same visibility, for FlexAttention."""
    windows: list[int | None] = field(default_factory=list)
    """The sliding window that each layer asked for, for the start-up probe."""


def block_size(device: torch.device) -> int:
    """Queries per block. A CPU pays for masked pairs; an accelerator pays for each launch."""
    return 128 if device.type == "cpu" else 1024


def make_block(device: torch.device, *arrays: Ids | np.ndarray) -> Block:
    keys, on_path, query_positions, key_positions = (torch.from_numpy(a).to(device) for a in arrays)
    return Block(keys, on_path, query_positions, key_positions)


def tree_layout(tree: TokenTree, device: torch.device, nodes: range | None = None) -> Layout:
    """For a row that holds `nodes`, by default all. Keys are always the whole tree's."""
    nodes = nodes or range(len(tree.tokens))
    masks = FlexMasks(tree, nodes, device) if device.type in FLEX_DEVICES else None
    return Layout(cache(lambda: _blocks(tree, device, nodes)), flex=masks)


def _blocks(tree: TokenTree, device: torch.device, nodes: range) -> list[Block]:
    blocks, step = [], block_size(device)
    keys = np.arange(nodes.start)
    for start in nodes[::step]:
        queries = np.arange(start, min(start + step, nodes.stop))
        # An earlier node is seen from this block only if its subtree is still open.
        keys = np.concatenate([keys[tree.ends[keys] > start], queries])
        on_path = (keys <= queries[:, None]) & (queries[:, None] < tree.ends[keys])
        blocks.append(
            make_block(device, keys, on_path, tree.positions[queries], tree.positions[keys])
        )
    return blocks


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
    **options: Any,
) -> tuple[Tensor, None]:
    if tree is None:
        raise UnsupportedAttention("the tree does not reach its attention layers")
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise UnsupportedAttention(f"its attention uses {name}")
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise UnsupportedAttention("its attention is not plain causal attention")
    tree.windows.append(sliding_window)

    # With tokens first, each gathered key is one contiguous copy.
    key_KHD, value_KHD = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if tree.store is not None:
        key_KHD, value_KHD = tree.store(module.layer_idx, key_KHD, value_KHD)
    if tree.flex and query.shape[-1] >= SMALLEST_HEAD:
        key, value = key_KHD.transpose(0, 1)[None], value_KHD.transpose(0, 1)[None]
        output = flex(query, key, value, tree.flex.mask(sliding_window), scaling)
        return output.transpose(1, 2).contiguous(), None
    blocks = tree.blocks()
    queries = query.split([len(block.query_positions_Q) for block in blocks], dim=2)
    outputs = [
        scaled_dot_product_attention(
            block_query,
            key_KHD.index_select(0, block.keys_K).transpose(0, 1)[None],
            value_KHD.index_select(0, block.keys_K).transpose(0, 1)[None],
            attn_mask=block.mask(sliding_window, query.dtype),
            scale=scaling,
            enable_gqa=True,
        ).transpose(1, 2)
        for block, block_query in zip(blocks, queries, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(TREE_ATTENTION, tree_attention)
