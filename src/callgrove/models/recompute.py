"""Activation checkpointing: keep each layer's input, and compute the rest again going backward."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from callgrove.models.heap import trim_heap


def recompute_activations(network: Any, *, offload: bool = False) -> None:
    """With `offload`, those inputs wait in host memory."""
    # transformers' own switch works only in train mode, which would turn dropout on.
    for module in network.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.forward = partial(_checkpointed, module.forward, offload)


def _checkpointed(forward: Callable[..., Any], offload: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def layer(*inputs: Any) -> Any:
        trim_heap()
        return forward(*inputs, **kwargs)

    with save_on_cpu(pin_memory=torch.cuda.is_available()) if offload else nullcontext():
        return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False)
