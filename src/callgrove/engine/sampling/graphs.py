"""CUDA graphs for decoding, where Python would take ten times as long as the kernels.

A pass is recorded as the pieces between its attention calls. Those calls stay in Python, so a
recording depends only on the number of tokens, and not on their lengths or on the cache.
"""

import gc
import logging
import os
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from callgrove.models.memory.budgets import Dimensions
from callgrove.models.model import Model
from callgrove.models.tree.attention import Layout
from callgrove.models.tree.scoring import Scoring
from callgrove.models.tree.trie import Ids

SIZES = (32, 64, 128, 256)
"""A pass is padded to one of these. A few tokens cost the same, since all the weights are read."""
_PLAIN_PASSES = 2
"""Recording costs about so many passes, so a size that is needed no more often is not recorded."""
_MOST_FAILURES = 3
_log = logging.getLogger(__name__)


@dataclass
class _Attention:
    """A call between two pieces. The first fills its inputs, and the second reads its output."""

    layer: int
    query: Tensor
    key_NHD: Tensor
    value_NHD: Tensor
    scoring: Scoring
    output: Tensor

    def run(self, layout: Layout, count: int) -> None:
        assert layout.store
        cached = layout.store(self.layer, self.key_NHD[:count], self.value_NHD[:count])
        self.output[:, :count] = layout.attend(self.query[:, :, :count], *cached, self.scoring)


class _Recording:
    def __init__(self, model: Model, size: int) -> None:
        self._model = model
        self._tokens_N = model.tensor(np.zeros(size, np.int64))
        self._positions = model.tensor(model.positions([0] * size))
        self._calls: list[_Attention] = []
        self.pieces: list[Any] = []

    def run_without_attention(self) -> None:
        self._forward(Layout(lambda query, key, value, scoring: _output_for(query, value)))

    def record(self, pool: Any) -> None:
        layers: list[int] = []

        def begin() -> None:
            piece = torch.cuda.CUDAGraph()
            # A reward model may be using the GPU from another thread.
            piece.capture_begin(pool, capture_error_mode="thread_local")
            unfinished.callback(piece.capture_end)
            self.pieces.append(piece)

        def store(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            layers.append(layer)
            return key, value

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            unfinished.close()
            output = _output_for(query, value)
            self._calls.append(_Attention(layers[-1], query, key, value, scoring, output))
            begin()
            return output

        with ExitStack() as unfinished:
            begin()
            self._hidden_ND = self._forward(Layout(attend, store))

    def replay(self, tokens: Ids, positions: Ids, layout: Layout) -> Tensor:
        """Tokens mix only in attention, so what the padding holds changes nothing."""
        count = len(tokens)
        self._tokens_N[:count].copy_(torch.from_numpy(tokens))
        self._positions[..., :count].copy_(torch.from_numpy(positions))
        for piece, call in zip(self.pieces, self._calls, strict=False):
            piece.replay()
            call.run(layout, count)
        self.pieces[-1].replay()
        return self._hidden_ND[:count].clone()

    def _forward(self, layout: Layout) -> Tensor:
        inputs = {"input_ids": self._tokens_N[None], "position_ids": self._positions[..., None, :]}
        with self._model.autocast():
            output = self._model.network.base_model(**inputs, use_cache=False, tree=layout)
        hidden_ND: Tensor = output.last_hidden_state[0]
        return hidden_ND


def _output_for(query: Tensor, value_NHD: Tensor) -> Tensor:
    _, heads, count, _ = query.shape
    return query.new_zeros((1, count, heads, value_NHD.shape[-1]))


class Graphs:
    """Stands in for `model.tree_hidden`. Recordings hold addresses, so `clear` when any change."""

    def __init__(self, model: Model) -> None:
        self._model, self._stream = model, torch.cuda.Stream(model.device)
        self._pool = torch.cuda.graph_pool_handle()
        self._first_piece: list[Any] = []
        """Kept for good: torch gives up a pool with its last graph, and each step would take one.

        Deleting a graph also frees cuBLAS's workspace, so none may go while another is in use.
        """
        self._failures = 0
        self.clear()

    @classmethod
    def of(cls, model: Model) -> Self | None:
        """None for a model whose passes need the host between two attention calls."""
        is_wanted = os.environ.get("CALLGROVE_CUDA_GRAPHS") != "0"
        if not (is_wanted and model.device.type == "cuda" and model.on_tree):
            return None
        has_experts = Dimensions.of(model.network.config).experts > 1
        if model.ranks or model.state_bytes or has_experts or _waits_for_the_gpu(model):
            return None
        return cls(model)

    def clear(self) -> None:
        self._recordings: dict[int, _Recording] = {}
        self._passes = Counter[int]()

    def tree_hidden(self, tokens: Ids, positions: Ids, layout: Layout) -> Tensor:
        size = next((size for size in SIZES if size >= len(tokens)), 0)
        if size and self._failures < _MOST_FAILURES and not (tokens < 0).any():
            self._passes[size] += 1
            if self._passes[size] > _PLAIN_PASSES and self._has_recorded(size):
                return self._recordings[size].replay(tokens, positions, layout)
        return self._model.tree_hidden(tokens, positions, layout)

    def _has_recorded(self, size: int) -> bool:
        if size not in self._recordings:
            try:
                self._recordings[size] = self._recorded(size)
            except RuntimeError as error:
                self._failures += 1
                if self._failures == _MOST_FAILURES:
                    _log.warning(
                        "Sampling goes on more slowly, without CUDA graphs: %s", str(error)
                    )
                self.clear()
                # While it records, torch cannot free the memory that an update has left cached.
                torch.cuda.empty_cache()
        return size in self._recordings

    def _recorded(self, size: int) -> _Recording:
        recording, collects = _Recording(self._model, size), gc.isenabled()
        usual = torch.cuda.current_stream(self._model.device)
        gc.disable()  # Collecting another sampler's graphs would break the recording.
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                # cuBLAS sets itself up for each thread and stream, which cannot be recorded.
                recording.run_without_attention()
                recording.record(self._pool)
        finally:
            if collects:
                gc.enable()
            self._first_piece = self._first_piece or recording.pieces[:1]
            usual.wait_stream(self._stream)
        return recording


@torch.inference_mode()
def _waits_for_the_gpu(model: Model) -> bool:
    """Such as to read a tensor's value, which a recording cannot do."""
    recording, before = _Recording(model, 2), torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
            torch.cuda.set_sync_debug_mode("error")
        recording.run_without_attention()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return False
