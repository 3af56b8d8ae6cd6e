"""Attention for sampling, over cached keys that a table gives for each sequence and position.

Neighbouring sequences form a block, which reads the prefix that they share once. One call of
the kernel takes many blocks. The host describes a block by a few numbers for each sequence, and the
device makes its list of keys and its mask from those. Start reading at `PagedAttention`.

N: the pass's tokens, B: blocks, S: a block's spans, Q: its queries, T: the keys of all B blocks,
H: heads of keys, G: heads of queries for each, D: head size.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from callgrove.models.tree.scoring import Scoring
from callgrove.models.tree.trie import Ids

GATHERED_BYTES = {"cpu": 2**21, "accelerator": 2**28}
"""The most keys and values that one call copies out of the cache, unless one block has more."""
_FAR = 2**30
"""A position past every real one."""
FEW_QUERIES = 32
"""With no more queries than this, a block's cost is mostly that of reading its keys."""
_QUERY_COUNTS = (8, 32, 128, 512, 1024)
_FEWEST_KEYS = 1024
_FEWEST_PAIRS = 2**17
"""A call with fewer query-key pairs than this is no quicker on an accelerator."""

Block = tuple[int, int, int]
"""How many keys it has, its first span, and how many spans."""


class Spans(NamedTuple):
    """A pass computes positions `starts` to `stops` of the table's `rows`, one after another."""

    rows: Ids
    starts: Ids
    stops: Ids
    shared: Ids
    """How many first slots each has in common with the one before. Too few only costs time."""


class Call(NamedTuple):
    """One call of the kernel takes so many blocks, each padded to so many keys."""

    blocks: int
    keys: int


def _blocks(spans: Spans, on_cpu: bool) -> Iterator[tuple[int, Block]]:
    """Join neighbouring spans while one block costs less than two, and count its queries."""
    # Costs are in query-key pairs. On an accelerator a further block is not a further call, and
    # many small blocks keep more of it busy than a large one.
    read, call, most = (4, 2048, inf) if on_cpu else (64, 0, FEW_QUERIES)
    counts, lengths = (spans.stops - spans.starts).tolist(), spans.stops.tolist()
    first, queries, keys = 0, counts[0], lengths[0]
    for index, shared in enumerate(spans.shared[1:].tolist(), 1):
        new, length = counts[index], lengths[index]
        union = keys + length - shared
        apart = (queries + read) * keys + (new + read) * length + call
        if queries + new <= most and (queries + new + read) * union <= apart:
            queries, keys = queries + new, union
        else:
            yield queries, (keys, first, index - first)
            first, queries, keys = index, new, length
    yield queries, (keys, first, len(counts) - first)


def _plan(
    queries: int, blocks: list[Block], slot_bytes: int, on_cpu: bool
) -> tuple[list[Block], list[Call]]:
    """These blocks in the order of their kernel calls, and the calls."""
    gathered = GATHERED_BYTES["cpu" if on_cpu else "accelerator"] // slot_bytes
    blocks, calls, start = sorted(blocks, reverse=True), [], 0
    sizes = [keys for keys, _, _ in blocks]
    while start < len(blocks):
        keys = sizes[start] if on_cpu else _padded_keys(sizes[start])
        most = max(1, gathered // keys) if queries <= FEW_QUERIES else 1
        if on_cpu:
            count = sizes[start : start + most].count(keys)
        else:
            # Shorter blocks take the places that are left, and then copies of the last.
            alike = sum(2 * size > keys for size in sizes[start : start + most])
            count = _power_above(max(1, alike, _FEWEST_PAIRS // (queries * keys)))
            count = min(count, _power_above(most + 1) // 2)
        calls.append(Call(count, keys))
        start += count
    return blocks + blocks[-1:] * (start - len(blocks)), calls


def _padded_queries(count: int) -> int:
    return next((size for size in _QUERY_COUNTS if size >= count), count)


def _padded_keys(count: int) -> int:
    """A power of two, or one and a half of one."""
    power = _power_above(max(count, _FEWEST_KEYS))
    return 3 * power // 4 if _FEWEST_KEYS < count <= 3 * power // 4 else power


def _power_above(count: int) -> int:
    """The least power of two that is not under it."""
    return 1 << (count - 1).bit_length()


@dataclass
class _Batch:
    """The blocks that have one number of queries. Their keys lie end to end."""

    calls: list[Call]
    tokens_BQ: Ids
    """Which of the pass's tokens each query is."""
    slots: Sequence[Tensor]
    """The cache slots of each call's keys."""
    visible: Callable[[int | None], Tensor]
    """For a sliding window: which keys each query of their own block sees, as [Q, T]."""
    _masks: dict[tuple[int | None, int], list[Tensor]] = field(default_factory=dict)

    def attend(self, query_BQHGD: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Returns the outputs as [B * Q, H * G, D]."""
        blocks, queries, heads, group, size = query_BQHGD.shape
        # Few queries cost less than their keys, so the heads that share keys read them as one.
        folded = group if queries <= FEW_QUERIES else 1
        # Given a mask and fewer heads of keys, CUDA may fall back to unfused attention.
        repeats = 1 if key.is_cpu else group // folded
        query = query_BQHGD.permute(0, 2, 3, 1, 4).reshape(blocks, -1, folded * queries, size)
        parts = query.split([call.blocks for call in self.calls])
        masks, outputs = self._masks_for(scoring.window, folded, query.dtype), []
        for call, own, slots, mask in zip(self.calls, parts, self.slots, masks, strict=True):
            keys = key.index_select(0, slots).view(*call, heads, -1).transpose(1, 2)
            values = value.index_select(0, slots).view(*call, heads, -1).transpose(1, 2)
            if repeats > 1:
                keys, values = (one.repeat_interleave(repeats, 1) for one in (keys, values))
            outputs.append(scoring.attend(own, keys, values, mask))
        output = _joined(outputs).reshape(blocks, heads * group, queries, -1)
        return output.transpose(1, 2).flatten(0, 1)

    def _masks_for(self, window: int | None, copies: int, dtype: torch.dtype) -> list[Tensor]:
        # Additive and shared by the layers: a boolean mask is converted by each one.
        if (window, copies) not in self._masks:
            visible_QT = self.visible(window)
            mask_QT = torch.full_like(visible_QT, -torch.inf, dtype=dtype)
            mask_QT.masked_fill_(visible_QT, 0)
            (queries, total), start, masks = mask_QT.shape, 0, list[Tensor]()
            for (each, keys), alike in groupby(self.calls):
                blocks = each * len(list(alike))
                shape, strides = (blocks, copies, queries, keys), (keys, 0, total, 1)
                # A copy, since to cuDNN other strides are another shape.
                own = mask_QT.as_strided(shape, strides, start).contiguous()
                masks += own.view(blocks, 1, -1, keys).split(each)
                start += blocks * keys
            self._masks[window, copies] = masks
        return self._masks[window, copies]


class PagedAttention:
    """The attention of one forward pass, which all of its layers share."""

    def __init__(self, table: Tensor, spans: Spans, slot_bytes: int) -> None:
        """`slot_bytes` is the size of one token's keys and values in one layer."""
        self._slots, self._width = table.view(-1), table.shape[1]
        self._spans, self._slot_bytes = spans, slot_bytes
        self._counts = spans.stops - spans.starts
        self._offsets = np.cumsum(self._counts) - self._counts
        self._span_N = np.repeat(np.arange(len(self._counts)), self._counts)
        self.positions_N = (
            np.arange(len(self._span_N)) + (spans.starts - self._offsets)[self._span_N]
        )

    def own_slots(self) -> Tensor:
        """Where the keys and values of the pass's tokens go."""
        places_N = self._spans.rows[self._span_N] * self._width + self.positions_N
        return self._slots.index_select(0, self._tensor(places_N))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """From the pass's queries and the layer's whole cache, as [1, N, H * G, D]."""
        batches, tokens, own_queries_N = self._batches
        query_NHGD, outputs = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)), []
        for batch, tokens_BQ in zip(batches, tokens, strict=True):
            outputs.append(batch.attend(query_NHGD[tokens_BQ], key, value, scoring))
        return _joined(outputs).index_select(0, own_queries_N)[None]

    @cached_property
    def _batches(self) -> tuple[list[_Batch], list[Tensor], Tensor]:
        """The batches, the token that each of their queries is, and the query of each token."""
        on_cpu, by_queries = self._slots.is_cpu, defaultdict(list)
        for queries, block in _blocks(self._spans, on_cpu):
            by_queries[queries if on_cpu else _padded_queries(queries)].append(block)
        batches = [
            self._batch(queries, *_plan(queries, blocks, self._slot_bytes, on_cpu))
            for queries, blocks in by_queries.items()
        ]
        tokens = np.concatenate([batch.tokens_BQ.ravel() for batch in batches])
        own_queries_N = np.empty(len(self._span_N), np.int64)
        own_queries_N[tokens] = np.arange(len(tokens))  # Where padding repeats one, any will do.
        by_batch = [self._tensor(batch.tokens_BQ) for batch in batches]
        return batches, by_batch, self._tensor(own_queries_N)

    def _batch(self, queries: int, blocks: list[Block], calls: list[Call]) -> _Batch:
        """A block's keys are those that each of its spans adds to the span before.

        Padding repeats the last query or key, since a slot that was never written may hold NaN.
        """
        first_B1 = np.array([first for _, first, _ in blocks])[:, None]
        count_B1 = np.array([count for _, _, count in blocks])[:, None]
        index_S = np.arange(count_B1.max())
        span_BS = first_B1 + np.minimum(index_S, count_B1 - 1)
        stops_BS, shared_BS = self._spans.stops[span_BS], self._spans.shared[span_BS]
        shared_BS[:, 0] = 0
        last_B1 = (self._offsets + self._counts - 1)[span_BS[:, -1:]]
        tokens_BQ = np.minimum(self._offsets[first_B1] + np.arange(queries), last_B1)
        positions_BQ1 = self.positions_N[tokens_BQ][:, :, None]

        # A span sees what an earlier one added, up to the least that any between them shares.
        later_SS = index_S[:, None] > index_S
        reach_BSS = np.minimum.accumulate(np.where(later_SS, shared_BS[:, :, None], _FAR), 1)
        reach_BSS[:, later_SS.T] = 0
        reach_BQS = reach_BSS[np.arange(len(blocks))[:, None], self._span_N[tokens_BQ] - first_B1]
        reach_BQS = np.minimum(reach_BQS, positions_BQ1 + 1)

        # Where each span's keys end in the batch. A block's last span runs on into its padding.
        counts, widths = zip(*calls, strict=True)
        widths_B1 = np.array(widths).repeat(counts)[:, None]
        block_ends_B1 = widths_B1.cumsum(0)
        ends_BS = (stops_BS - shared_BS).cumsum(1) + block_ends_B1 - widths_B1
        shifts_BS = stops_BS - ends_BS
        ends_BS = np.where(index_S < count_B1 - 1, ends_BS, block_ends_B1)
        rows_BS = self._spans.rows[span_BS] * self._width
        numbers = self._tensor(np.array([ends_BS, shifts_BS, rows_BS, stops_BS - 1]).reshape(4, -1))

        column_T = torch.arange(block_ends_B1.item(-1), device=self._slots.device)
        span_T = torch.searchsorted(numbers[0], column_T, right=True)
        shifts_T, rows_T, last_T = numbers[1:].index_select(1, span_T)
        positions_T = column_T.add_(shifts_T).int()
        slots_T = self._slots.index_select(0, positions_T.minimum(last_T).add_(rows_T))

        def by_key(positions_BQS: Ids) -> Tensor:
            by_query = positions_BQS.transpose(1, 0, 2).reshape(queries, -1).astype(np.int32)
            return self._tensor(by_query).index_select(1, span_T)

        def visible(window: int | None) -> Tensor:
            visible_QT = positions_T < by_key(reach_BQS)
            if window is not None:
                oldest_BQS = np.broadcast_to(positions_BQ1 - window + 1, reach_BQS.shape)
                visible_QT &= positions_T >= by_key(oldest_BQS)
            return visible_QT

        slots = slots_T.split([call.blocks * call.keys for call in calls])
        return _Batch(calls, tokens_BQ, slots, visible)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._slots.device)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
