"""Next-token logits for a batch of growing sequences: on the tree, or flat as the fallback."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from callgrove.models.heap import heap
from callgrove.models.model import Model
from callgrove.sampling.cache import PrefixCache
from callgrove.tree.attention import Layout
from callgrove.tree.blocks import Block, block_size, make_block
from callgrove.tree.trie import Ids

PREFILL_TOKENS = 1024
"""The most tokens in one forward pass, which bounds the activations of a prefill."""


@dataclass(eq=False)
class Row:
    """A sequence being decoded."""

    tokens: list[int]
    limit: int
    """The length that it may grow to."""
    path: list[int] = field(default_factory=list)
    """On the tree: the cache slots of its computed tokens."""
    flat_cache: Any = None


class Decoder(Protocol):
    def admit(self, waiting: Sequence[Row], running: Sequence[Row]) -> int:
        """How many of the first waiting rows fit beside the running ones. One fits alone."""

    def logits(self, rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        """Next-token logits for the distinct sequences, and which of them each row has."""

    def retire(self, row: Row) -> None: ...


class FlatDecoder:
    """One sequence at a time through the model's own forward and cache."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def admit(self, waiting: Sequence[Row], running: Sequence[Row]) -> int:
        return 0 if running else min(1, len(waiting))

    def logits(self, rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        (row,) = rows
        logits, row.flat_cache = self._model.next_logits(np.array(row.tokens), row.flat_cache)
        return logits, [0]

    def retire(self, row: Row) -> None:
        row.flat_cache = None


@dataclass(frozen=True)
class _Span:
    """The last `len(tokens)` slots of `path` are to be computed."""

    path: Ids
    tokens: list[int]
    rotary: Ids
    """Their positions as the model reads them."""

    @property
    def positions(self) -> Ids:
        return np.arange(len(self.path) - len(self.tokens), len(self.path))


class TreeDecoder:
    """Computes each distinct prefix once, so samples that still agree are one row."""

    def __init__(self, model: Model, cache_tokens: int) -> None:
        self._model = model
        self._capacity = cache_tokens
        self._cache = PrefixCache()

    def admit(self, waiting: Sequence[Row], running: Sequence[Row]) -> int:
        if not waiting:
            return 0
        live = {slot for row in running for slot in row.path}
        reserved = sum(row.limit - len(row.path) for row in running)
        promised = PrefixCache()  # Prompt tokens that the rows admitted so far will add.
        admitted = 0
        for row in waiting:
            cached = self._cache.match(row.tokens)
            known = max(len(cached), len(promised.match(row.tokens)))
            needed = reserved + row.limit - known
            if (running or admitted) and len(live.union(cached)) + needed > self._capacity:
                break
            path: list[int] = []
            for token in row.tokens:
                promised.extend(path, token)
            live.update(cached)
            reserved, admitted = needed, admitted + 1
        self._cache.shrink(self._capacity - reserved, live)
        return admitted

    def logits(self, rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        spans: list[_Span] = []
        index_of: dict[int, int] = {}  # Where each slot is among the computed tokens.
        for row in sorted(rows, key=lambda row: row.tokens):
            new = sum(self._cache.extend(row.path, token) for token in row.tokens[len(row.path) :])
            if row.path[-1] not in index_of:
                # The cache holds no logits, so a prompt found whole runs its last token again.
                spans += self._spans(row, max(new, 1))
                for slot in row.path[-max(new, 1) :]:
                    index_of[slot] = len(index_of)
        hidden_ND = torch.cat([self._forward(batch) for batch in _batches(spans)])
        distinct, which = np.unique([index_of[row.path[-1]] for row in rows], return_inverse=True)
        return self._model.head(hidden_ND[self._model.tensor(distinct)]), which.tolist()

    def retire(self, row: Row) -> None:
        self._cache.touch(row.path)

    def _spans(self, row: Row, new: int) -> list[_Span]:
        path, step = np.array(row.path, np.int64), block_size(self._model.device)
        starts = range(len(path) - new, len(path), step)
        rotary = self._model.positions(row.tokens)
        return [
            _Span(path[: at + step], row.tokens[at : at + step], rotary[..., at : at + step])
            for at in starts
        ]

    def _forward(self, spans: Sequence[_Span]) -> Tensor:
        heap.trim_if_grown()  # Or sampling would touch, in time, every hole that an update left.
        slots = np.concatenate([span.path[span.positions] for span in spans])
        blocks = [_block(run, self._model.device) for run in _runs(spans, self._model.device)]
        return self._model.tree_hidden(
            np.array([token for span in spans for token in span.tokens], np.int64),
            np.concatenate([span.rotary for span in spans], -1),
            Layout(lambda: blocks, partial(self._cache.store, self._model.tensor(slots))),
        )


def _batches(spans: Sequence[_Span]) -> list[list[_Span]]:
    batches: list[list[_Span]] = []
    room = 0
    for span in spans:
        if len(span.tokens) > room:
            batches.append([])
            room = PREFILL_TOKENS
        batches[-1].append(span)
        room -= len(span.tokens)
    return batches


def _runs(spans: Sequence[_Span], device: torch.device) -> list[list[_Span]]:
    """Join neighbouring spans while one block for them costs less than two."""
    # Costs are in query-key pairs: reading a key is worth a few, and a call many.
    read, call = 4, block_size(device) ** 2 // 8
    runs: list[list[_Span]] = []
    queries = keys = 0
    for span in spans:
        new, length = len(span.tokens), len(span.path)
        if runs:
            last = runs[-1][-1].path[:length]
            union = keys + length - int(np.count_nonzero(last == span.path[: len(last)]))
            apart = (queries + read) * keys + (new + read) * length + call
            if (queries + new + read) * union <= apart:
                runs[-1].append(span)
                queries, keys = queries + new, union
                continue
        runs.append([span])
        queries, keys = new, length
    return runs


def _block(spans: Sequence[_Span], device: torch.device) -> Block:
    lengths = [len(span.path) for span in spans]
    keys, columns = np.unique(np.concatenate([span.path for span in spans]), return_inverse=True)
    key_positions = np.empty(len(keys), np.int64)
    key_positions[columns] = np.concatenate([np.arange(length) for length in lengths])
    on_path = np.zeros((len(spans), len(keys)), bool)
    on_path[np.repeat(np.arange(len(spans)), lengths), columns] = True
    on_path = on_path.repeat([len(span.tokens) for span in spans], axis=0)
    query_positions = np.concatenate([span.positions for span in spans])
    return make_block(device, keys, on_path, query_positions, key_positions)
