"""Share a batch among the data-parallel ranks, by the tokens that each would compute."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from callgrove.learning.packing import size
from callgrove.learning.scoring import input_ids
from callgrove.records import Turn
from callgrove.tree.trie import Ids, shared_prefix


def shares(units: Sequence[Sequence[Turn]], ranks: int, *, on_tree: bool) -> list[list[int]]:
    """Indices of `units` for each rank. Those that begin with one prompt stay together."""
    groups: dict[object, list[int]] = defaultdict(list)
    for index, unit in enumerate(units):
        groups[unit[0].prompt_ids if on_tree else index].append(index)
    sized = [
        (size([input_ids(turn) for i in group for turn in units[i]], on_tree=on_tree), group)
        for group in groups.values()
    ]
    result: list[list[int]] = [[] for _ in range(ranks)]
    prompts: list[list[Ids]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for tokens, group in sorted(sized, reverse=True):
        prompt = np.array(units[group[0]][0].prompt_ids, np.int64)
        after = [
            load + tokens - _held(prompt, held) * on_tree
            for load, held in zip(loads, prompts, strict=True)
        ]
        # The least loaded rank, and not the least after: that one would attract every long prefix.
        rank = min(range(ranks), key=lambda r: (loads[r], after[r]))
        loads[rank] = after[rank]
        prompts[rank].insert(_place(prompt, prompts[rank]), prompt)
        result[rank] += group
    return result


def _held(prompt: Ids, prompts: Sequence[Ids]) -> int:
    """How much of a prompt is already among these, which are sorted."""
    place = _place(prompt, prompts)
    neighbours = prompts[max(0, place - 1) : place + 1]
    return max((shared_prefix(prompt, other) for other in neighbours), default=0)


def _place(prompt: Ids, prompts: Sequence[Ids]) -> int:
    return bisect(prompts, prompt.tobytes(), key=lambda ids: ids.tobytes())
