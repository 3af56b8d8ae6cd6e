"""How many operations an update needs, and how many this machine can do in a second."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch

from callgrove import Example
from callgrove.engine.learning.logprobs import input_ids
from callgrove.models.memory.budgets import Dimensions
from callgrove.models.tree.trie import build_tree


def of_update(network: Any, examples: Sequence[Example]) -> float:
    """For the step's whole tree, forward and backward. Nothing that is done twice counts."""
    turns = [turn for example in examples for turn in example.turns]
    tree, sizes = build_tree(list(map(input_ids, turns))), Dimensions.of(network.config)
    paths = zip(tree.paths, turns, strict=True)
    scored = {node for path, turn in paths for node in path[-len(turn.sampled_ids) :].tolist()}
    layers = (m for m in network.base_model.modules() if isinstance(m, torch.nn.Linear))
    body = sum(map(_for_each_token, layers)) * len(tree.tokens)
    attention = 12 * sizes.width * sizes.layers * int((tree.positions + 1).sum())
    return float(body + attention + _for_each_token(network.get_output_embeddings()) * len(scored))


def _for_each_token(layer: torch.nn.Linear) -> int:
    """A frozen matrix has no gradient of its own to compute."""
    return (6 if layer.weight.requires_grad else 4) * layer.weight.numel()


def ceiling(device: str) -> float:
    """Of a large square product: on a GPU in bf16, and else in fp32 by torch's faster library."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    products: list[Callable[[], object]] = [lambda: left @ right.T]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        products.append(
            lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
        )
    return 2 * size**3 / min(median(timed(one)[1] for _ in range(15)) for one in products)


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = now()
    return work(*arguments), now() - started


def now() -> float:
    """Once the GPU, if one is in use, has done all that it was given."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
