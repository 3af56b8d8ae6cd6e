"""Recurrent layers on the tree: each unbranched run of tokens goes on from its parent's state.

A mixer is such a layer's own module, be it a gated delta net, Mamba 2 or a short convolution. All
of them keep their state through transformers' cache interface, so they are called unchanged, with a
cache of ours that overwrites nothing. Autograd then sums the gradients of a state's branches.

N: the row's tokens, B: runs, T: a run's tokens, D: width.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from callgrove.models.tree.trie import Ids, TokenTree

State = dict[tuple[str, int], Tensor]
"""What one mixer carries: the tails of its convolutions, and its recurrent states."""
States = dict[int, dict[nn.Module, State]]
"""Every mixer's state after some tokens. The caller chooses the numbers that stand for those."""
Mix = Callable[[Tensor, "Carried"], Tensor]
_CHUNK = 64
"""Scans work in chunks of this many tokens, so a shorter run costs no less."""


class Run(NamedTuple):
    places: Ids
    """Its tokens in the row. Several runs may begin with the same few."""
    start: int | None
    """The state that it goes on from, if any."""
    end: int | None
    """The state that it gives. If none is needed, the run may be padded."""


class Carried:
    """As much of transformers' `Cache` as a mixer uses."""

    def __init__(self, state: State) -> None:
        self.state = dict(state)

    def get_conv_state(self, layer: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("conv", state_idx))

    def update_conv_state(
        self, new: Tensor, layer: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        if (tail := self.get_conv_state(layer, state_idx)) is not None:
            new = torch.cat([tail.to(new.dtype), new], -1)
        tail = new[..., -conv_kernel_size:]
        self.state["conv", state_idx] = nn.functional.pad(
            tail, (conv_kernel_size - tail.shape[-1], 0)
        )
        return new

    def get_recurrent_state(self, layer: int, state_idx: int = 0) -> Tensor | None:
        return self.state.get(("recurrent", state_idx))

    def update_recurrent_state(self, new: Tensor, layer: int, state_idx: int = 0) -> Tensor:
        self.state["recurrent", state_idx] = new
        return new

    def is_recording_past(self, layer: int) -> bool:
        """Or a convolution would write over its tail in place."""
        return True

    def get_recurrent_states_to_keep(self, layer: int) -> int:
        return 0


class Recurrence:
    """The runs of one forward pass, which all of its mixers share. Parents come first."""

    def __init__(
        self, runs: Sequence[Run], device: torch.device, states: States, keep: Collection[int] = ()
    ) -> None:
        """`states` holds those from before the pass, and is given those to `keep`."""
        self._states, self._keep = states, keep
        self._batches: list[tuple[list[Run], Tensor]] = []
        source_N, done = np.empty(max(run.places.max() for run in runs) + 1, np.int64), 0
        for batch in _batches(runs):
            # A kernel for one token has no backward pass, so a run that can be is padded to two.
            width = max(*(len(run.places) for run in batch), 2 if batch[0].end is None else 1)
            places_BT = np.empty((len(batch), width), np.int64)
            for row, run in zip(places_BT, batch, strict=True):
                row[:], row[: len(run.places)] = run.places[-1], run.places
                source_N[run.places], done = done + np.arange(len(run.places)), done + width
            self._batches.append((batch, torch.from_numpy(places_BT).to(device)))
        self._source_N = torch.from_numpy(source_N).to(device)

    def __call__(self, mixer: nn.Module, mix: Mix, hidden_1ND: Tensor) -> Tensor:
        reached: dict[int, State] = {}
        outputs = []
        for batch, places_BT in self._batches:
            starts = [run.start for run in batch if run.start is not None]
            before = [reached.get(start) or self._states[start][mixer] for start in starts]
            cache = Carried({key: torch.stack([s[key] for s in before]) for key in _keys(before)})
            outputs.append(mix(hidden_1ND[0][places_BT], cache).flatten(0, 1))
            if batch[0].end is not None:
                rows = zip(*(part.unbind() for part in cache.state.values()), strict=True)
                for run, parts in zip(batch, rows, strict=True):
                    assert run.end is not None
                    reached[run.end] = dict(zip(cache.state, parts, strict=True))
        for end in self._keep:
            self._states.setdefault(end, {})[mixer] = reached[end]
        return torch.cat(outputs).index_select(0, self._source_N)[None]


def runs_of(tree: TokenTree, nodes: range, least: int) -> Iterator[Run]:
    """The runs of a row that holds `nodes`. A state has the number of the node before it.

    A stem that would save its branches under `least` tokens is repeated in each, to spare a call.
    """
    ends, every = tree.ends, np.arange(nodes.start, nodes.stop)
    leaves_before = np.concatenate([[0], np.cumsum(ends == np.arange(len(ends)) + 1)])
    goes_on = (tree.positions[every] == tree.positions[every - 1] + 1) & (
        ends[every] == ends[every - 1]
    )
    firsts = [nodes.start, *every[1:][~goes_on[1:]].tolist()]
    # For each fork above: where its subtree ends, the stem to repeat, and the state before that.
    above: list[tuple[int, Ids, int | None]]
    above = [(nodes.stop, every[:0], nodes.start - 1 if nodes.start else None)]
    for first, stop in zip(firsts, [*firsts[1:], nodes.stop], strict=True):
        while above[-1][0] <= first:
            above.pop()
        _, stem, start = above[-1]
        places = np.concatenate([stem, np.arange(first, stop) - nodes.start])
        branches = leaves_before[ends[first]] - leaves_before[first]
        if ends[first] == stop:
            yield Run(places, start, None)
        elif len(places) > 1 and len(places) * (branches - 1) >= least:
            yield Run(places, start, stop - 1)
            above.append((ends[first], every[:0], stop - 1))
        else:
            above.append((ends[first], places, start))


def keepers_of_state(network: Any) -> list[nn.Module]:
    """The innermost modules that are given the cache: attention, mixers, and any others."""

    def takes_cache(module: nn.Module) -> bool:
        return "cache" in inspect.signature(type(module).forward).parameters

    return [
        module
        for module in filter(takes_cache, network.get_decoder().modules())
        if not any(map(takes_cache, list(module.modules())[1:]))
        if not isinstance(module, GradientCheckpointingLayer)  # It may hold only an MLP.
    ]


def put_mixers_on_tree(network: Any) -> list[nn.Module]:
    """They are known by their convolutions. Called with no `tree`, they do as they did."""
    keepers: list[Any] = keepers_of_state(network)
    mixers = [one for one in keepers if any(isinstance(m, nn.Conv1d) for m in one.modules())]
    for mixer in mixers:
        mixer.forward = partial(_on_tree, mixer, mixer.forward)
        if hasattr(mixer, "chunk_size") and network.device.type not in ("cuda", "meta"):
            mixer.chunk_size = min(mixer.chunk_size, _CHUNK)  # Mamba pads every run to it.
    return mixers


def _on_tree(
    mixer: nn.Module, own: Any, hidden_states: Tensor, *args: Any, tree: Any = None, **options: Any
) -> Any:
    if tree is None:
        return own(hidden_states, *args, **options)
    return tree.recur(mixer, lambda hidden, cache: own(hidden, cache=cache), hidden_states)


def _batches(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs that one call can take, in an order in which each finds the state that it needs."""
    depths: dict[int | None, int] = {}
    alike = defaultdict(list)
    for run in runs:
        if run.end is None:  # These go last, and padding at most doubles one.
            key = len(runs), ((len(run.places) - 1) // _CHUNK).bit_length()
        else:
            key = depths.get(run.start, 0), len(run.places)
            depths[run.end] = key[0] + 1
        alike[*key, run.start is None].append(run)
    return [alike[key] for key in sorted(alike)]


def _keys(states: Sequence[State]) -> Collection[tuple[str, int]]:
    return states[0].keys() if states else ()
