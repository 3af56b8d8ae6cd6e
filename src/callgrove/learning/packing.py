"""Cut a batch into micro-batches under a token budget."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from callgrove.learning.scoring import input_ids
from callgrove.records import Turn
from callgrove.tree.trie import Ids, build_tree, shared_prefix

_PASS = 32
"""What a pass costs by itself, in tokens: it reads all weights and adds to all gradients."""
_FORWARD = 1 / 3
"""What a token's forward pass costs, as a share of forward and backward."""


class Branches(NamedTuple):
    trunk_tokens: int
    places: list[int]


class _Unit(NamedTuple):
    place: int
    alone: int
    shared: int
    """With the unit before it alone, so that sums never underestimate the tree."""


def pack(
    units: Sequence[Sequence[Turn]], budget: int, *, on_tree: bool, kept: int = 0, trunk: int = 0
) -> list[list[int]]:
    """Indices of `units`, which are never split, with those that share tokens side by side.

    Past `kept` tokens, each costs a third more, so a batch ends there if little is shared.
    The first `trunk` tokens, which all of them share, are computed elsewhere.
    """
    batches = _batches(_after(trunk, _in_order(units, on_tree)), budget, kept, on_tree)
    return [[unit.place for unit in batch] for batch in batches]


def by_trunk(units: Sequence[Sequence[Turn]], budget: int, kept: int) -> list[Branches]:
    """The prefixes that repay passes of their own, and then the units that have none."""

    def cost(tokens: int) -> float:
        return _PASS + tokens + _FORWARD * max(0, tokens - kept)

    def packed(family: list[_Unit]) -> float:
        batches = _batches(family, budget, kept, on_tree=True)
        return sum(cost(batch[0].shared + _added(batch)) for batch in batches)

    def cheapest(family: list[_Unit], least: int) -> tuple[float, list[Branches]]:
        """No trunk, one, or those of the runs that share more, as tasks under a system prompt."""
        places = [unit.place for unit in family]
        trunk = _common([turn for place in places for turn in units[place]])
        on_trunk = _PASS + _FORWARD * trunk + cost(trunk) + packed(_after(trunk, family))
        ways = [(packed(family), []), (on_trunk, [Branches(trunk, places)])]
        if len(family) > 1 and _added(family) > kept:
            parts = [cheapest(part, 2 * least) for part in _families(family, 2 * least)]
            ways.append((sum(work for work, _ in parts), [b for _, own in parts for b in own]))
        return min(ways, key=lambda way: way[0])

    least = _worth_sharing(kept)
    families = _families(_in_order(units, on_tree=True), least)
    found = [branches for family in families for branches in cheapest(family, least)[1]]
    rest = set(range(len(units))).difference(*(branches.places for branches in found))
    return [*found, Branches(0, sorted(rest))] if rest else found


def _in_order(units: Sequence[Sequence[Turn]], on_tree: bool) -> list[_Unit]:
    sequences = [[input_ids(turn) for turn in unit] for unit in units]
    found: list[_Unit] = []
    previous: list[Ids] = []
    for place in sorted(range(len(units)), key=lambda i: sequences[i][0].tobytes()):
        unit = sequences[place]
        shared = max((shared_prefix(unit[0], ids) for ids in previous), default=0) * on_tree
        found.append(_Unit(place, size(unit, on_tree=on_tree), shared))
        previous = unit
    return found


def _after(trunk: int, units: list[_Unit]) -> list[_Unit]:
    return [_Unit(place, alone - trunk, max(0, shared - trunk)) for place, alone, shared in units]


def _worth_sharing(kept: int) -> int:
    """A shorter prefix is cheaper to repeat than to take a batch past `kept` for."""
    return max(1, kept // 4)


def _families(units: list[_Unit], least: int) -> list[list[_Unit]]:
    """Runs in which each shares at least so many tokens with the one before."""
    starts = [at for at, unit in enumerate(units) if at == 0 or unit.shared < least]
    return [units[start:stop] for start, stop in pairwise([*starts, len(units)])]


def _batches(units: list[_Unit], budget: int, kept: int, on_tree: bool) -> list[list[_Unit]]:
    batches: list[list[_Unit]] = []
    used = limit = 0
    for family in _families(units, _worth_sharing(kept)):
        if kept and used + _added(family) > kept:
            limit = 0
        for unit in family:
            if batches and used + unit.alone - unit.shared <= limit:
                batches[-1].append(unit)
                used += unit.alone - unit.shared
            else:
                batches.append([unit])
                # A long prompt must not be computed again for each of its samples.
                used, limit = unit.alone, max(budget, unit.alone + budget // 4 * on_tree)
    return batches


def _added(units: list[_Unit]) -> int:
    return sum(unit.alone - unit.shared for unit in units)


def _common(turns: list[Turn]) -> int:
    """The prefix of all their prompts, short of any prompt's last id, which is scored."""
    first = input_ids(turns[0])
    return min(min(shared_prefix(first, input_ids(t)), len(t.prompt_ids) - 1) for t in turns)


def size(sequences: Sequence[Ids], *, on_tree: bool) -> int:
    """How many tokens the model computes for these sequences."""
    return len(build_tree(sequences).tokens) if on_tree else sum(map(len, sequences))


def cut(turns: list[Turn], budget: int, *, on_tree: bool) -> list[list[Turn]]:
    """Runs of turns that fit the budget, or that add nothing to their longest turn."""
    sequences = [input_ids(turn) for turn in turns]
    if size(sequences, on_tree=on_tree) <= budget:
        return [turns]
    starts = [0]
    for stop in range(2, len(turns) + 1):
        run = sequences[starts[-1] : stop]
        if size(run, on_tree=on_tree) > max(budget, *map(len, run)):
            starts.append(stop - 1)
    return [turns[start:stop] for start, stop in pairwise([*starts, len(turns)])]
