"""Routing replay (arXiv:2510.11370): the learner gives each token the experts that the sampler did.

Rounding alone flips a close choice between two experts, and the two sides then compute different
functions. Only the choice is replayed. Its weights come from the learner's router, which so learns.

N: tokens, L: the model's layers, K: the experts of one token, E: all experts.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import GradientCheckpointingLayer

from callgrove.models.tree.trie import TokenTree, along_chains
from callgrove.records import Turn

Route = Callable[[int, Tensor], Tensor]
"""From a layer's number and its router's own choice for a pass's tokens, the choice to use."""
NOT_REPLAYED = (
    "This model's choice of experts cannot be replayed, so the learner makes its own. "
    "replay_routing=false accepts that."
)
_FREE = -1
_in_layer: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("route", default=None)


def put_routers_on_tree(network: Any) -> bool:
    """Gives whether there are any. With no `route` in the tree's layout, they do as they did."""
    modules, found = network.get_decoder().modules(), False
    for layer in (module for module in modules if isinstance(module, GradientCheckpointingLayer)):
        routers: list[Any] = [module for module in layer.modules() if _choice_of(module)]
        if len(routers) == 1 and (number := _number_of(layer, network)) is not None:
            # A router is not given the tree, so its layer hands it on, also when it is recomputed.
            layer.forward, found = partial(_layer_forward, layer.forward, number), True
            routers[0].forward = partial(
                _router_forward, _choice_of(routers[0]), routers[0].forward
            )
    return found


def replayed(
    tree: TokenTree, turns: Sequence[Turn], nodes: range, device: torch.device
) -> Route | None:
    """For the row of these `nodes`. `tree` has a path for each turn, or for a prefix of it."""
    experts_NLK: np.ndarray | None = None
    ends = along_chains(turns, 0, lambda end, t: end + len(t.added_ids) + len(t.sampled_ids))
    seen: set[int] = set()
    for last, path, end in zip(turns, tree.paths, ends, strict=True):
        turn: Turn | None = last
        while turn and id(turn) not in seen:
            seen.add(id(turn))
            end -= len(turn.added_ids) + len(turn.sampled_ids)
            if turn.experts is not None:
                if experts_NLK is None:
                    shape = len(tree.tokens), *turn.experts.shape[1:]
                    experts_NLK = np.full(shape, _FREE, np.int16)
                own = path[max(0, end - 1) :][: len(turn.experts)]
                experts_NLK[own] = turn.experts[: len(own)]
            turn = turn.parent
    if experts_NLK is None:
        return None
    given_NLK = torch.from_numpy(experts_NLK[nodes.start : nodes.stop]).to(device)
    return lambda layer, own_NK: own_NK.where(given_NLK[:, layer] == _FREE, given_NLK[:, layer])


class _Choosing(TorchFunctionMode):
    """Every router weighs its experts in its own way, but nearly all choose them with `topk`."""

    def __init__(self, shape: tuple[int, int], choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._shape, self._choose = shape, choose

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        scores_NE, own_NK = args[0], result.indices
        if scores_NE.ndim != 2 or (scores_NE.shape[1], own_NK.shape[1]) != self._shape:
            return result  # Some first choose among groups of experts.
        chosen_NK = self._choose(own_NK)
        return torch.return_types.topk((scores_NE.gather(1, chosen_NK), chosen_NK))  # type: ignore[attr-defined, unused-ignore]


def _choice_of(module: Any) -> tuple[int, int] | None:
    """For a router, E and K. Its weight is its own, or that of a linear layer in it."""
    parts = module.modules() if type(module).__name__.endswith(("Router", "Gate")) else [module]
    weights = (getattr(part, "weight", None) for part in parts)
    weight = next((one for one in weights if isinstance(one, Tensor) and one.ndim == 2), None)
    config = getattr(module, "config", None)
    chosen = getattr(module, "top_k", None) or getattr(config, "top_k_experts", None)
    return (len(weight), chosen) if weight is not None and chosen else None


def _number_of(layer: Any, network: Any) -> int | None:
    layers = getattr(network.get_decoder(), "layers", ())
    return next((number for number, one in enumerate(layers) if one is layer), None)


def _layer_forward(own: Any, number: int, /, *args: Any, **options: Any) -> Any:
    route = getattr(options.get("tree"), "route", None)
    token = _in_layer.set(route and partial(route, number))
    try:
        return own(*args, **options)
    finally:
        _in_layer.reset(token)


def _router_forward(shape: Any, own: Any, /, *args: Any, **options: Any) -> Any:
    if (choose := _in_layer.get()) is None:
        return own(*args, **options)
    with _Choosing(shape, choose):
        return own(*args, **options)
