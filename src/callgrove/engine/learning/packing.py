"""Cut a batch into micro-batches under a token budget, for a model on the token tree.

A unit is the turns that must stay together, such as an example's. Its place is its index.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from callgrove.models.tree.trie import Ids, TokenTree, common_prefix_length, tree_by_unit, tree_of
from callgrove.records import Turn

_PASS = 32
"""What a pass costs by itself, in tokens: it reads all weights and adds to all gradients."""
PASS_FACTORS = {"cpu": 1, "mps": 1, "cuda": 64, "meta": 64}
"""On a GPU it costs so many times more, since Python takes as long for few tokens as for many."""
_FORWARD = 1 / 3
"""What a token's forward pass costs, as a share of forward and backward."""

Sharing = tuple[int, list[int]]
"""The length of a prefix, and the places of the units that begin with it."""


class _Unit(NamedTuple):
    place: int
    alone: int
    """How many tokens its own tree has."""
    shared: int
    """How many it shares with just the unit before it, so that sums never underestimate."""


def pack(
    units: Sequence[Sequence[Turn]], budget: int, *, kept: int = 0, prefix: int = 0
) -> list[list[int]]:
    """Indices of `units`, which are never split, with those that share tokens side by side.

    Past `kept` tokens, activations are recomputed, so a batch ends there if little is shared.
    The first `prefix` tokens, which all of them share, are computed elsewhere.
    """
    batches = _batches(_after(prefix, _in_order(*tree_by_unit(units))), budget, kept)
    return [[unit.place for unit in batch] for batch in batches]


def pack_turns(turns: Sequence[Turn], budget: int) -> list[list[int]]:
    """Indices of `turns`, in which each goes with a later turn that reads all of its ids."""
    tree, chains = tree_of(turns), defaultdict(list)
    for place, leaf in enumerate(tree.leaves_below(tree.paths)):
        chains[leaf].append(place)
    places = list(chains.values())
    longest = [tree.longest([tree.paths[place] for place in chain]) for chain in places]
    batches = _batches(_in_order(tree, longest), budget, kept=0)
    return [[place for unit in batch for place in places[unit.place]] for batch in batches]


def cut(turns: list[Turn], budget: int, prefix: int = 0) -> list[list[Turn]]:
    """Runs of turns that fit the budget, or that add little to their longest turn."""
    tree = tree_of(turns)
    if len(tree.tokens) - prefix <= budget:
        return [turns]
    starts, used, longest = [0], 0, 0
    in_run_N = np.zeros(len(tree.tokens), bool)
    for place, path in enumerate(tree.paths):
        held = bisect(path, False, key=lambda node: not in_run_N[node])
        used, longest = used + len(path) - held, max(longest, len(path))
        if used - prefix > _room(budget, longest - prefix):
            starts.append(place)
            in_run_N[:], held, used, longest = False, 0, len(path), len(path)
        in_run_N[path[held:]] = True
    return [turns[start:stop] for start, stop in pairwise([*starts, len(turns)])]


def by_shared_prefix(
    units: Sequence[Sequence[Turn]], budget: int, kept: int, pass_factor: int = 1
) -> list[Sharing]:
    """The prefixes that repay passes of their own, and then the units that have none."""
    tree, paths = tree_by_unit(units)
    # A prompt's last id predicts a sampled one, and so cannot be in the prefix.
    prompts = [
        [path[: -len(turn.sampled_ids)] for turn, path in zip(unit, own, strict=True)]
        for unit, own in zip(units, paths, strict=True)
    ]
    heads = [own[0][: common_prefix_length(*own)] for own in prompts]
    cuts = [
        len(cut(list(unit), budget)) - 1 if len(own) > 1 and tree.size(own) > budget else 0
        for unit, own in zip(units, paths, strict=True)
    ]

    def cost(tokens: int) -> float:
        return _PASS * pass_factor + tokens + _FORWARD * max(0, tokens - kept)

    def packed(family: list[_Unit], prefix: int) -> float:
        batches = _batches(_after(prefix, family), budget, kept)
        # Each piece of a unit that is cut begins with the unit's head again.
        again = sum(cuts[unit.place] * (len(heads[unit.place]) - prefix) for unit in family)
        return again + sum(cost(batch[0].shared + _added(batch)) for batch in batches)

    def cheapest(family: list[_Unit], least: int) -> tuple[float, list[Sharing]]:
        """Choose no prefix, one for all, or one for each run that shares more, such as a task."""
        places = [unit.place for unit in family]
        prefix = common_prefix_length(*(heads[place] for place in places))
        with_prefix = cost(0) + _FORWARD * prefix + cost(prefix) + packed(family, prefix)
        ways = [(packed(family, 0), []), (with_prefix, [(prefix, places)])]
        if len(family) > 1 and _added(family) > kept:
            parts = [cheapest(part, 2 * least) for part in _families(family, 2 * least)]
            ways.append((sum(work for work, _ in parts), [b for _, own in parts for b in own]))
        return min(ways, key=lambda way: way[0])

    least = _worth_sharing(kept)
    families = _families(_in_order(tree, paths), least)
    found = [sharing for family in families for sharing in cheapest(family, least)[1]]
    rest = set(range(len(units))).difference(*(places for _, places in found))
    return [*found, (0, sorted(rest))] if rest else found


def _in_order(tree: TokenTree, paths: list[list[Ids]]) -> list[_Unit]:
    found: list[_Unit] = []
    previous: list[Ids] = []
    for place in sorted(range(len(paths)), key=lambda place: paths[place][0][-1]):
        shared = max((common_prefix_length(paths[place][0], path) for path in previous), default=0)
        previous = tree.longest(paths[place])
        found.append(_Unit(place, tree.size(previous), shared))
    return found


def _after(prefix: int, units: list[_Unit]) -> list[_Unit]:
    return [_Unit(place, alone - prefix, max(0, shared - prefix)) for place, alone, shared in units]


def _worth_sharing(kept: int) -> int:
    """A shorter prefix is cheaper to repeat than to take a batch past `kept` for."""
    return max(1, kept // 4)


def _families(units: list[_Unit], least: int) -> list[list[_Unit]]:
    """Runs in which each shares at least so many tokens with the one before."""
    starts = [at for at, unit in enumerate(units) if at == 0 or unit.shared < least]
    return [units[start:stop] for start, stop in pairwise([*starts, len(units)])]


def _batches(units: list[_Unit], budget: int, kept: int) -> list[list[_Unit]]:
    batches: list[list[_Unit]] = []
    used = limit = 0
    for family in _families(units, _worth_sharing(kept)):
        if kept and used + _added(family) > kept:
            limit = 0
        for unit in family:
            # A unit that holds the whole batch, as an episode's next turn does, needs no more room.
            if batches and used + unit.alone - unit.shared <= max(limit, unit.alone):
                batches[-1].append(unit)
                used += unit.alone - unit.shared
            else:
                batches.append([unit])
                used, limit = unit.alone, _room(budget, unit.alone)
    return batches


def _room(budget: int, needed: int) -> int:
    """A long prompt must not be computed again for each sample or turn that branches from it."""
    return max(budget, needed + budget // 4)


def _added(units: list[_Unit]) -> int:
    return sum(unit.alone - unit.shared for unit in units)
