"""Next-token logits for a batch of growing sequences, on the tree."""

from bisect import insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from callgrove.engine.sampling.cache import Node, PrefixCache, branch_point, common_length, path_to
from callgrove.engine.sampling.graphs import Graphs
from callgrove.engine.sampling.routes import RouteCache
from callgrove.engine.sampling.states import StateCache
from callgrove.models.memory.budgets import Dimensions
from callgrove.models.memory.heap import heap
from callgrove.models.model import Model
from callgrove.models.tree.attention import Layout
from callgrove.models.tree.blocks import block_size
from callgrove.models.tree.paged import PagedAttention, Spans
from callgrove.models.tree.trie import Ids

PREFILL_TOKENS = 1024
"""The most tokens in one forward pass, which bounds the activations of a prefill."""
_MORE_ON_ACCELERATOR = 4  # There a smaller pass takes as long, since Python is what it waits for.


@dataclass(eq=False)
class Row:
    """A sequence being decoded, which may grow to `limit` tokens."""

    tokens: list[int]
    limit: int
    draft: list[int] = field(default_factory=list)
    """A guess at the next tokens, for a decoder that `takes_drafts`."""


def sort_key(tokens: Sequence[int]) -> bytes:
    """A key that sorts shared prefixes together, and is quicker to compare than the tokens."""
    return np.array(tokens, ">i8").tobytes()


def slot_bytes(model: Model) -> int:
    """The size of one token's keys and values in one layer."""
    return 2 * Dimensions.of(model.network.config).keys * model.dtype.itemsize


@dataclass(eq=False, slots=True)
class _Sequence:
    """What the tree keeps for a row from one step to the next."""

    row: Row
    key: bytes
    node: Node
    table_row: int
    rotary: Ids
    """For a model that sees images: every position that it may reach, as the model reads them."""
    neighbour: "_Sequence | None" = None
    """The sequence that was last computed just before it. They had `shared` tokens in common."""
    shared: int = 0
    drafted: Node | None = None
    """During a step, where its draft ends."""
    in_table: int = 0
    """How many of its positions have their slots in the table for good."""


_Span = tuple[_Sequence, int, int]
"""A sequence, and the start and the stop of its positions that are to be computed."""


class TreeDecoder:
    """Computes each distinct prefix once, so samples that still agree are one row.

    Only a row that joins costs the host time in proportion to its length.
    """

    def __init__(self, model: Model, cache_tokens: int, graphs: Graphs | None = None) -> None:
        self._model, self._capacity, self._slot_bytes = model, cache_tokens, slot_bytes(model)
        self._tree_hidden = (graphs or model).tree_hidden
        self._cache = PrefixCache(cache_tokens)
        self._sequences: dict[Row, _Sequence] = {}
        self._order: list[_Sequence] = []
        """Sorted by prompt, so that those with the most in common are neighbours."""
        self._table = torch.empty((0, 0), dtype=torch.int64)
        """On the device: the slot of each position of each sequence."""
        self._free_rows: list[int] = []
        self._routes = RouteCache(model) if model.has_routers else None
        self._states: StateCache | None = None
        if model.state_bytes:  # As many as would fill the cache, if every layer had keys.
            layers = Dimensions.of(model.network.config).layers
            self._states = StateCache(cache_tokens * layers * self._slot_bytes // model.state_bytes)

    @property
    def takes_drafts(self) -> bool:
        """Recurrent states cannot be taken back, and more tokens would read more experts.

        On an accelerator, the changing shapes have not been measured.
        """
        return self._model.device.type == "cpu" and not (self._states or self._routes)

    def admit(self, waiting: Sequence[Row], running: Sequence[Row]) -> int:
        """How many of the first waiting rows fit beside the running ones. One always fits alone."""
        if self._states:
            waiting = waiting[: self._states.most_rows - len(running)]
        if not waiting:
            return 0
        needed, previous = self._cache.held, list[int]()
        for row in running:
            sequence = self._sequences.get(row)
            needed += row.limit - (sequence.node.end if sequence else 0)
        for count, row in enumerate(waiting):
            shared = max(self._cache.held_length(row.tokens), common_length(previous, row.tokens))
            needed, previous = needed + row.limit - shared, row.tokens
            if needed > self._capacity and (running or count):
                return count
        return len(waiting)

    def logits(self, rows: Sequence[Row]) -> tuple[Tensor, list[int]]:
        """Logits for each distinct sequence among all the running rows, and each row's index.

        Those after each token of a row's draft come next.
        """
        # New rows hold their cached prefixes first, or making room for one could evict another's.
        joined = {self._join(row) for row in rows if row not in self._sequences}
        spans, first_logits = self._extend(joined)
        self._update_table()
        most = PREFILL_TOKENS * (1 if self._table.is_cpu else _MORE_ON_ACCELERATOR)
        hidden_ND = torch.cat([self._forward(own) for own in _passes(spans, most)])
        if self._states:
            self._states.end_step()
        for drafted in filter(None, (sequence.drafted for sequence in self._order)):
            self._cache.release(drafted)
        return self._model.head(hidden_ND), [first_logits[self._sequences[row]] for row in rows]

    def experts_of(self, row: Row, first: int) -> np.ndarray | None:
        node = self._sequences[row].node
        return self._routes.of(path_to(node)[first:]) if self._routes else None

    def retire(self, row: Row) -> None:
        sequence = self._sequences.pop(row)
        self._order.remove(sequence)
        self._cache.release(sequence.node)
        if self._states:  # The episode's next turn goes on from here.
            self._states.save(sequence.node.slots[-1])
        sequence.neighbour = None  # Or a chain of finished sequences would stay in memory.
        self._free_rows.append(sequence.table_row)

    def _join(self, row: Row) -> _Sequence:
        self._cache.capacity = max(self._cache.capacity, row.limit)
        rotary = np.empty(0, np.int64)
        if self._model.images:
            rotary = self._model.positions(np.pad(row.tokens, (0, row.limit - len(row.tokens))))
        node, key = self._cache.follow(self._cache.root, row.tokens), sort_key(row.tokens)
        table_row = self._free_rows.pop() if self._free_rows else len(self._sequences)
        sequence = self._sequences[row] = _Sequence(row, key, node, table_row, rotary)
        insort(self._order, sequence, key=attrgetter("key"))
        return sequence

    def _extend(self, joined: set[_Sequence]) -> tuple[list[_Span], dict[_Sequence, int]]:
        """Give every token a slot. Returns what to compute, and where each one's logits begin."""
        cache, step = self._cache, block_size(self._model.device)
        spans: list[_Span] = []
        distinct: dict[tuple[int, ...], int] = {}
        first_logits, logits = {}, 0
        for sequence in self._order:
            tokens, node, draft = sequence.row.tokens, sequence.node, sequence.row.draft
            before = node.slots[-1:]
            if node.children:
                node = cache.follow(node, tokens)
            start, stop = node.end, len(tokens)
            if start < stop:
                node = cache.append(node, tokens[start:])
                if self._states:
                    self._states.forget(node.slots[start - stop :])
            else:  # The cache holds no logits, so a prompt found whole runs its last token again.
                start -= 1
            sequence.node, last_slot = node, node.slots[-1]
            sequence.drafted = self._with_draft(node, tokens + draft) if draft else None
            if (key := (last_slot, *draft)) not in distinct:
                distinct[key], logits, stop = logits, logits + 1 + len(draft), stop + len(draft)
                if self._states and sequence in joined:
                    start = self._states.plan_prompt(path_to(node), start)
                elif self._states:
                    self._states.plan_token(before[0], last_slot)
                for first in range(start, stop, step):
                    spans.append((sequence, first, min(first + step, stop)))
            first_logits[sequence] = distinct[key]
        return spans, first_logits

    def _with_draft(self, node: Node, tokens: list[int]) -> Node:
        """A draft is a sequence of its own for one step. What was right is then found cached."""
        self._cache.hold(node)
        node = self._cache.follow(node, tokens)
        return self._cache.append(node, tokens[node.end :]) if node.end < len(tokens) else node

    def _update_table(self) -> None:
        ends = [sequence.drafted or sequence.node for sequence in self._order]
        rows = max(sequence.table_row for sequence in self._order) + 1
        old, needed = self._table, (rows, max(node.end for node in ends))
        if needed[0] > old.shape[0] or needed[1] > old.shape[1]:
            shape = [1 << (size - 1).bit_length() for size in map(max, needed, old.shape)]
            self._table = torch.empty(shape, dtype=old.dtype, device=self._model.device)
            self._table[: old.shape[0], : old.shape[1]] = old
        places: list[int] = []
        slots: list[int] = []
        for sequence, node in zip(self._order, ends, strict=True):
            offset = sequence.table_row * self._table.shape[1]
            places += range(offset + sequence.in_table, offset + node.end)
            slots += path_to(node, sequence.in_table)
            sequence.in_table = sequence.node.end
        self._table.view(-1).index_copy_(0, *self._model.tensor(np.array([places, slots])))

    def _forward(self, spans: Sequence[_Span]) -> Tensor:
        """The hidden states of this pass that predict a next token."""
        if self._table.is_cpu:
            heap.trim_if_grown()  # Or sampling would in time touch every hole that an update left.
        tokens: list[int] = []
        described: list[int] = []
        last: list[int] = []
        before = spans[0][0]
        for sequence, start, stop in spans:
            row, length = sequence.row, len(sequence.row.tokens)
            tokens += row.tokens[start:stop]
            if stop >= length:
                tokens += row.draft[max(0, start - length) : stop - length]
                last += range(len(tokens) - stop + max(start, length - 1), len(tokens))
            if sequence.neighbour is not before and sequence is not before:
                sequence.neighbour = before
                sequence.shared = branch_point(before.node, sequence.node)
            shared = start if sequence is before else min(sequence.shared, stop)
            described += sequence.table_row, start, stop, shared
            before = sequence
        columns = np.array(described, np.int64).reshape(len(spans), -1).T
        attention = PagedAttention(self._table, Spans(*columns), self._slot_bytes)
        layout = Layout(attention, partial(self._cache.store, slots_N := attention.own_slots()))
        if self._routes:
            layout.route = self._routes.recorder(slots_N, self._cache.issued)
        if self._states:
            layout.recur = self._states.next_pass(len(tokens), self._model.device)
        positions = attention.positions_N
        if self._model.images:
            positions = np.concatenate([own.rotary[..., a:b] for own, a, b in spans], -1)
        hidden_ND = self._tree_hidden(np.array(tokens, np.int64), positions, layout)
        if len(last) == len(tokens):
            return hidden_ND
        return hidden_ND[self._model.tensor(np.array(last, np.int64))]


def _passes(spans: Sequence[_Span], most: int) -> Iterator[Sequence[_Span]]:
    first = tokens = 0
    for index, (_, start, stop) in enumerate(spans):
        tokens += stop - start
        if tokens > most and index > first:
            yield spans[first:index]
            first, tokens = index, stop - start
    yield spans[first:]
