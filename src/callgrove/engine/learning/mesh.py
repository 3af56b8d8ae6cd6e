"""What a learner does only on a device mesh: exchanges between its ranks.

E: entries (one per sampled id), N: nodes of the tree, H: heads of keys, D: head size.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from callgrove.models.model import Model
from callgrove.models.parallel.ranks import Ranks, gathered, local, sum_across
from callgrove.models.scalar_head import HEAD
from callgrove.models.tree.trie import TokenTree


def split_tree(peers: Any, tree: TokenTree) -> tuple[TokenTree, range]:
    """For context parallelism: the tree, padded to divide evenly, and this rank's nodes of it."""
    length, place = math.ceil(len(tree.tokens) / peers.size()), peers.get_local_rank()
    # The padding is lone nodes at the end, which no other node sees.
    added = np.arange(len(tree.tokens), length * peers.size())
    tokens, positions = (np.pad(ids, (0, len(added))) for ids in (tree.tokens, tree.positions))
    padded = TokenTree(tokens, positions, np.concatenate([tree.ends, added + 1]), tree.paths)
    return padded, range(place * length, (place + 1) * length)


def gather_keys_and_values(
    peers: Any, layer: int, key_NHD: Tensor, value_NHD: Tensor
) -> tuple[Tensor, Tensor]:
    """A layer's keys and values for the whole tree, from all context-parallel ranks."""
    from torch.distributed.tensor import DTensor, Partial, Shard

    def joined(own: Tensor) -> Tensor:
        sharded = DTensor.from_local(own.contiguous(), peers, [Shard(0)])
        return sharded.full_tensor(grad_placements=[Partial()])

    return joined(key_NHD), joined(value_NHD)


def gather_entries(peers: Any, values_E: Tensor, is_own_E: Tensor) -> Tensor:
    """Every context-parallel rank's entries, with a gradient through this one's alone."""
    own_E = values_E.where(is_own_E.view(-1, *[1] * (values_E.ndim - 1)), 0)
    total_E = own_E.detach().clone()
    dist.all_reduce(total_E, group=peers.get_group())
    return own_E + (total_E - own_E.detach())


def local_head(head: Any) -> tuple[tuple[Tensor, Tensor], Any, int]:
    """The head's weight and bias as plain tensors, the group that splits it, and its first id.

    Where tensor parallelism splits the vocabulary, this is one rank's part. Else it is whole.
    """
    if [one.is_shard(0) for one in getattr(head.weight, "placements", ())] != [True]:
        return (gathered(head.weight), gathered(head.bias)), None, 0
    peers = head.weight.device_mesh
    first_id = peers.get_local_rank() * math.ceil(len(head.weight) / peers.size())
    return (local(head.weight), local(head.bias)), peers.get_group(), first_id


@torch.no_grad()
def sum_gradients(model: Model, ranks: Ranks) -> None:
    """Sum what FSDP does not: the adapter, a scalar head, and embeddings that two stages hold."""
    if model.adapter is not None or model.scalar:
        named = _gradients(model).items()
        if gradients := [g for name, g in named if model.adapter or name.startswith(f"{HEAD}.")]:
            sum_across(gradients, ranks.summing.get_group(), ranks.device)
    elif ranks.ends and model.network.config.tie_word_embeddings:
        gradient = model.network.get_input_embeddings().weight.grad
        if gradient is not None:
            sum_across([gradient], ranks.ends, ranks.device)


@torch.no_grad()
def clip_grad_norm(model: Model, ranks: Ranks, limit: float) -> float:
    """Scale the whole model's gradient down to `limit`, and return its norm from before."""
    gradients = _gradients(model)
    squares = [
        torch.linalg.vector_norm(local(gradient)).square().to(ranks.device)
        * (_shard_count(gradient) / ranks.per_stage)  # So that a shard's copies count once.
        for name, gradient in gradients.items()
        if name not in model.borrowed
    ]
    total = torch.stack([*squares, torch.zeros((), device=ranks.device)]).sum()
    dist.all_reduce(total)
    norm = math.sqrt(total.item())
    if norm > limit:
        for gradient in gradients.values():
            local(gradient).mul_(limit / (norm + 1e-6))
    return norm


def _gradients(model: Model) -> dict[str, Tensor]:
    return {name: p.grad for name, p in model.trained.items() if p.grad is not None}


def _shard_count(tensor: Any) -> int:
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(
        tensor.device_mesh.size(axis) for axis, p in placements if not p.is_replicate()
    )
