"""The flat path, for a model that cannot run on the token tree: right-padded batches.

A turn whose ids begin another's is read from that one's row. B: rows, T: their padded length,
E: entries (one per sampled id), V: vocabulary.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from callgrove.engine.learning.logprobs import Outputs, apply_head, temperatures_and_targets
from callgrove.engine.learning.masks import Masks
from callgrove.engine.learning.top_k import whole_with_top
from callgrove.models.model import Model
from callgrove.models.probe import rope_limits
from callgrove.models.tree.trie import Ids, TokenTree, tree_of
from callgrove.records import Turn

_MOST_PADDING = 1 / 4
"""The share of the budget that may be padding. More would cost more than a further pass."""


class _Row(NamedTuple):
    """One turn's ids, as a path in the tree of all turns, which shows what is a prefix of what."""

    kind: tuple[int, ...]
    """Only rows of one kind give, in one pass, what each gives alone."""
    node: int
    """The last node of its path."""
    end: int
    """One past the last node of the rows that continue it."""
    length: int


def pack(model: Model, units: Sequence[Sequence[Turn]], budget: int) -> list[list[int]]:
    """Indices of `units`, which are never split, with those of like length side by side."""
    turns = [turn for unit in units for turn in unit]
    rows = _rows(model, turns, tree_of(turns))
    hosts, remaining = _hosts(rows), iter(rows)
    by_unit = [[next(remaining) for _ in unit] for unit in units]

    def order(place: int) -> tuple[object, ...]:
        """Long rows come first, and each is followed by the turns that it holds."""
        row = max(by_unit[place], key=lambda row: row.length)
        return row.kind, -hosts[row].length, hosts[row].node, -row.length

    batches: list[list[int]] = []
    held: set[_Row] = set()
    for place in sorted(range(len(units)), key=order):
        joined = _needed([*held, *by_unit[place]])
        if batches and _fit(joined, budget):
            batches[-1].append(place)
            held = joined
        else:
            batches.append([place])
            held = _needed(by_unit[place])
    return batches


def cut(model: Model, turns: list[Turn], budget: int) -> list[list[Turn]]:
    """Runs of turns that each take one pass."""
    rows = _rows(model, turns, tree_of(turns))
    if _fit(_needed(rows), budget):
        return [turns]
    starts = [0]
    held: set[_Row] = set()
    for place, row in enumerate(rows):
        held = _needed([*held, row])
        if not _fit(held, budget):
            starts.append(place)
            held = {row}
    return [turns[start:stop] for start, stop in pairwise([*starts, len(turns)])]


def outputs(model: Model, turns: Sequence[Turn], entropy_gradient: bool) -> Outputs:
    batches = _lay_out(model, turns)
    return Outputs.joined([_forward(model, *batch, entropy_gradient) for batch in batches])


def _forward(
    model: Model, turns: list[Turn], tokens_BT: Ids, places_E: Ids, entropy_gradient: bool
) -> Outputs:
    """`places_E` gives, for each sampled id, the place among all B x T that predicts it."""

    def hidden() -> Tensor:
        return model.batch_hidden(tokens_BT).flatten(0, 1)

    if model.scalar or model.has_plain_head:
        values = model.with_root_weights(
            lambda: apply_head(model, hidden(), places_E, turns, entropy_gradient)
        )
        return Outputs(*values, tokens_BT.size)
    if (tokens_BT < 0).any():  # The model's own forward cannot take images that are encoded.
        logits_EV = model.with_root_weights(lambda: model.head(hidden()[model.tensor(places_E)]))
    else:
        logits_EV = model.batch_logits(tokens_BT, places_E)
    temperatures_E, targets_E = temperatures_and_targets(turns)
    logits_EV = logits_EV / model.tensor(temperatures_E.astype(np.float32))[:, None]
    if any(turn.constraint for turn in turns):
        logits_EV = Masks(model, turns).of_rows(slice(None), 0)(logits_EV, 0)
    logprobs_EV = logits_EV.log_softmax(-1)
    source_EV = logprobs_EV if entropy_gradient else logprobs_EV.detach()
    logprobs_E = logprobs_EV.gather(1, model.tensor(targets_E)[:, None])[:, 0]
    if turns[0].top:
        logprobs_E = whole_with_top(logprobs_EV, logprobs_E, turns)
    return Outputs(logprobs_E, -(source_EV.exp() * source_EV).sum(-1), tokens_BT.size)


def _lay_out(model: Model, turns: Sequence[Turn]) -> Iterator[tuple[list[Turn], Ids, Ids]]:
    """A batch for each run of one kind, so only one for turns that `pack` or `cut` put together."""
    tree = tree_of(turns)
    rows = _rows(model, turns, tree)
    hosts, paths = _hosts(rows), dict(zip(rows, tree.paths, strict=True))
    for _, run in groupby(zip(rows, turns, strict=True), key=lambda pair: pair[0].kind):
        pairs = list(run)
        needed = sorted({hosts[row] for row, _ in pairs})
        tokens_BT = np.zeros((len(needed), max(row.length for row in needed)), np.int64)
        for tokens_T, row in zip(tokens_BT, needed, strict=True):
            tokens_T[: row.length] = tree.tokens[paths[row]]
        places = dict(zip(needed, np.arange(tokens_BT.size).reshape(tokens_BT.shape), strict=True))
        wanted = [places[hosts[row]][: row.length][-len(t.sampled_ids) :] for row, t in pairs]
        yield [turn for _, turn in pairs], tokens_BT, np.concatenate(wanted)


def _rows(model: Model, turns: Sequence[Turn], tree: TokenTree) -> list[_Row]:
    limits = rope_limits(model.network.config)

    def row(turn: Turn, path: Ids) -> _Row:
        node = int(path[-1])
        # Where the head is not plain, rows with images get their logits in another way.
        apart = bool(turn.images) and not model.has_plain_head
        kind = (apart, *limits.regime(len(path))) if model.pads_exactly else (node,)
        return _Row(kind, node, int(tree.ends[node]), len(path))

    return [row(turn, path) for turn, path in zip(turns, tree.paths, strict=True)]


def _hosts(rows: Iterable[_Row]) -> dict[_Row, _Row]:
    """For each, the row that is computed for it: one of its kind that continues it, or itself."""
    hosts: dict[_Row, _Row] = {}
    host = None
    for row in sorted(rows, reverse=True):
        if host is None or host.kind != row.kind or host.node >= row.end:
            host = row
        hosts[row] = host
    return hosts


def _needed(rows: Iterable[_Row]) -> set[_Row]:
    return set(_hosts(rows).values())


def _fit(rows: set[_Row], budget: int) -> bool:
    """Whether these should be one pass. Padding counts, and a single row cannot be made smaller."""
    if len(rows) == 1:
        return True
    padded = len(rows) * max(row.length for row in rows)
    padding = padded - sum(row.length for row in rows)
    is_one_kind = len({row.kind for row in rows}) == 1
    return is_one_kind and padded <= budget and padding <= _MOST_PADDING * budget
