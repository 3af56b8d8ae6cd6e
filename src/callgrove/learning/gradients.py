"""Finish, measure and clip a gradient that may be spread over a mesh."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from callgrove.models.model import Model
from callgrove.models.ranks import local, sum_across
from callgrove.models.scalar_head import HEAD


@contextmanager
def in_place(model: Model) -> Iterator[None]:
    """Or each pass makes the embeddings' and the head's gradients whole, which is slow on a CPU."""
    ends = model.network.get_input_embeddings(), model.network.get_output_embeddings()
    on_cpu = model.device.type == "cpu" and not model.ranks
    trained = [end for end in ends if on_cpu and end is not None and end.weight.requires_grad]

    def switch(on: bool) -> None:
        for end in trained:
            end.weight.gradient_in_place = on
            if isinstance(end, torch.nn.Embedding):
                end.sparse = on

    for end in trained:
        if end.weight.grad is None:
            end.weight.grad = torch.zeros_like(end.weight)
    switch(True)
    try:
        yield
    finally:
        switch(False)


@torch.no_grad()
def add_up(model: Model) -> None:
    """What FSDP does not sum: the adapter, a scalar head, and embeddings that two stages hold."""
    ranks = model.ranks
    if ranks is None:
        return
    if model.adapter is not None or model.scalar:
        named = _gradients(model).items()
        if gradients := [g for name, g in named if model.adapter or name.startswith(f"{HEAD}.")]:
            sum_across(gradients, ranks.summing.get_group(), ranks.device)
    elif ranks.ends and model.network.config.tie_word_embeddings:
        gradient = model.network.get_input_embeddings().weight.grad
        if gradient is not None:
            sum_across([gradient], ranks.ends, ranks.device)


@torch.no_grad()
def clip(model: Model, limit: float) -> float:
    """Scale the gradient down to `limit`, and give its norm from before."""
    ranks, gradients = model.ranks, _gradients(model)
    if ranks is None:
        return float(torch.nn.utils.clip_grad_norm_(model.trained.values(), limit))
    squares = [
        torch.linalg.vector_norm(local(gradient)).square().to(ranks.device)
        * (_parts(gradient) / ranks.per_stage)  # Each part has this many copies.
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


def _parts(tensor: Tensor) -> int:
    placements = enumerate(getattr(tensor, "placements", ()))
    mesh = getattr(tensor, "device_mesh", None)
    return math.prod(mesh.size(axis) for axis, p in placements if mesh and not p.is_replicate())
