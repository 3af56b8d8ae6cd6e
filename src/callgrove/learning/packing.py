"""Cut a batch into micro-batches under a token budget."""

from collections.abc import Sequence
from itertools import pairwise

from callgrove.learning.scoring import input_ids
from callgrove.records import Turn
from callgrove.tree.trie import Ids, build_tree, shared_prefix


def pack(
    units: Sequence[Sequence[Turn]], budget: int, *, on_tree: bool, kept: int = 0
) -> list[list[int]]:
    """Indices of `units`, which are never split, with those that share tokens side by side.

    Past `kept` tokens, each costs a third more, so a batch ends there if little is shared.
    """
    batches: list[list[int]] = []
    used = limit = 0
    for family in _families(units, kept, on_tree=on_tree):
        if kept and used + sum(alone - shared for _, alone, shared in family) > kept:
            limit = 0
        for index, alone, shared in family:
            if batches and used + alone - shared <= limit:
                batches[-1].append(index)
                used += alone - shared
            else:
                batches.append([index])
                # A long prompt must not be computed again for each of its samples.
                used, limit = alone, max(budget, alone + budget // 4 * on_tree)
    return batches


def _families(
    units: Sequence[Sequence[Turn]], kept: int, *, on_tree: bool
) -> list[list[tuple[int, int, int]]]:
    """Each unit's index, size and shared tokens, in runs that are cheaper together than apart."""
    sequences = [[input_ids(turn) for turn in unit] for unit in units]
    families: list[list[tuple[int, int, int]]] = []
    previous: list[Ids] = []
    for index in sorted(range(len(units)), key=lambda i: sequences[i][0].tobytes()):
        unit = sequences[index]
        # What it shares with its neighbour alone, so this never underestimates the tree.
        shared = max((shared_prefix(unit[0], ids) for ids in previous), default=0) * on_tree
        if shared <= kept // 4:
            families.append([])
        families[-1].append((index, size(unit, on_tree=on_tree), shared))
        previous = unit
    return families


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
