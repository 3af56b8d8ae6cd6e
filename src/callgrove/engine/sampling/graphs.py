"""CUDA graphs for decoding, where Python would take ten times as long as the kernels.

A pass is recorded as the pieces between its attention calls. Those calls stay in Python, so a
recording depends only on the number of tokens, and not on their lengths or on the cache.
"""

import gc
import logging
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from callgrove.models.model import Model
from callgrove.models.tree.attention import Layout
from callgrove.models.tree.scoring import Scoring
from callgrove.models.tree.trie import Ids

SIZES = (32, 64, 128, 256)
"""A pass is padded to one of these. A few tokens cost the same, since all the weights are read."""
_PLAIN_PASSES = 2
"""Recording costs about so many passes, so a size that is needed no more often is not recorded."""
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
            self.pieces.append(torch.cuda.CUDAGraph())
            # The learner or a reward model may be using the GPU from another thread.
            self.pieces[-1].capture_begin(pool, capture_error_mode="thread_local")

        def store(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            layers.append(layer)
            return key, value

        def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            self.pieces[-1].capture_end()
            try:
                output = _output_for(query, value)
            finally:
                begin()
            self._calls.append(_Attention(layers[-1], query, key, value, scoring, output))
            return output

        begin()
        try:
            self._hidden_ND = self._forward(Layout(attend, store))
        finally:
            self.pieces[-1].capture_end()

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
        self._model, self._stream = model, torch.cuda.Stream(model.device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._keeps_pool: Any = None
        """torch gives up a pool with its last graph. Then each step's would take more memory."""
        self.clear()

    @classmethod
    def of(cls, model: Model) -> Self | None:
        """None for a model whose passes need the host between two attention calls."""
        if model.device.type != "cuda" or not model.on_tree:
            return None
        if model.ranks or model.state_bytes or model.has_routers or _waits_for_the_gpu(model):
            _log.debug("The model decodes without CUDA graphs.")
            return None
        return cls(model)

    def clear(self) -> None:
        self._recordings: dict[int, _Recording] = {}
        self._passes = Counter[int]()

    def tree_hidden(self, tokens: Ids, positions: Ids, layout: Layout) -> Tensor:
        size = next((size for size in SIZES if size >= len(tokens)), 0)
        self._passes[size] += 1
        if not size or self._passes[size] <= _PLAIN_PASSES or (tokens < 0).any():
            return self._model.tree_hidden(tokens, positions, layout)
        if size not in self._recordings:
            self._recordings[size] = self._recorded(size)
        return self._recordings[size].replay(tokens, positions, layout)

    def _recorded(self, size: int) -> _Recording:
        recording = _Recording(self._model, size)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # cuBLAS sets itself up for each thread and stream, which cannot be recorded.
            recording.run_without_attention()
            collects = gc.isenabled()
            gc.disable()  # Collecting another sampler's graphs would break the recording.
            try:
                recording.record(self._pool)
            finally:
                if collects:
                    gc.enable()
                self._keeps_pool = recording.pieces[:1] or self._keeps_pool
        torch.cuda.current_stream().wait_stream(self._stream)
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
