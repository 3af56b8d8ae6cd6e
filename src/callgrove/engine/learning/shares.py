"""Share a batch among the data-parallel ranks, by the tokens that each would compute."""

from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from callgrove.models.tree.trie import (
    Ids,
    TokenTree,
    along_chains,
    common_prefix_length,
    tree_by_unit,
)
from callgrove.records import Example, Turn

_WORTH_SPLITTING = 0.8
"""A prompt's episodes are spread over ranks only if that cuts the longest wait to this share."""


@dataclass
class _Share:
    places: list[int] = field(default_factory=list)
    tokens: int = 0
    paths: list[Ids] = field(default_factory=list)
    """The paths that no other continues, in the tree's order."""

    def add(self, path: Ids, *, on_tree: bool) -> None:
        place = bisect(self.paths, path[-1], key=_last_node)
        neighbours = self.paths[max(0, place - 1) : place + 1] if on_tree else []
        shared = max((common_prefix_length(path, other) for other in neighbours), default=0)
        self.tokens += len(path) - shared
        insort(self.paths, path, key=_last_node)


def share_examples(
    examples: Sequence[Example], count: int, *, on_tree: bool
) -> list[list[Example]]:
    """Split examples into `count` shares, with the fullest first. Some may be empty."""
    result = []
    for places in shares([example.turns for example in examples], count, on_tree=on_tree):
        own = [examples[place] for place in places]
        turns = iter(_stripped([turn for example in own for turn in example.turns]))
        result.append([replace(e, turns=tuple(islice(turns, len(e.turns)))) for e in own])
    return result


def share_turns(
    turns: Sequence[Turn], count: int, *, on_tree: bool
) -> tuple[list[list[int]], list[list[Turn]]]:
    """Each share's places among `turns`, and its turns."""
    places = shares([[turn] for turn in turns], count, on_tree=on_tree)
    return places, [_stripped([turns[place] for place in own]) for own in places]


def shares(units: Sequence[Sequence[Turn]], ranks: int, *, on_tree: bool) -> list[list[int]]:
    """Indices of `units` for each rank, with the fullest first.

    A turn stays with the turns that continue it. On the tree, so do all that begin with one prompt,
    unless that leaves a few ranks with most of the work.
    """
    if ranks == 1:
        return [list(range(len(units)))]
    tree, paths = tree_by_unit(units)
    chains = tree.leaves_below([max(own, key=len) for own in paths])
    dealt = _deal(tree, paths, chains, ranks, on_tree=on_tree)
    if on_tree:
        ends = [own[0][-len(unit[0].sampled_ids)] for unit, own in zip(units, paths, strict=True)]
        whole = _deal(tree, paths, _first_prompts(tree, ends), ranks, on_tree=True)
        if dealt[0].tokens > _WORTH_SPLITTING * whole[0].tokens:
            dealt = whole
    return [share.places for share in dealt]


def _first_prompts(tree: TokenTree, ends: list[int]) -> list[int]:
    """For the last node of each prompt, that of the shortest of these prompts that begins it."""
    found: dict[int, int] = {}
    first = None
    for node in sorted(set(ends)):
        if first is None or node >= tree.ends[first]:
            first = node
        found[node] = first
    return [found[node] for node in ends]


def _deal(
    tree: TokenTree, paths: list[list[Ids]], keys: list[int], ranks: int, *, on_tree: bool
) -> list[_Share]:
    """Units with one key stay together. Each such group, largest first, goes to the least busy."""
    groups: dict[int, list[int]] = defaultdict(list)
    for place, key in enumerate(keys):
        groups[key].append(place)
    longest = {
        key: tree.longest([path for place in places for path in paths[place]])
        for key, places in groups.items()
    }

    def tokens(key: int) -> int:
        return tree.size(longest[key]) if on_tree else sum(map(len, longest[key]))

    dealt = [_Share() for _ in range(ranks)]
    for key in sorted(groups, key=tokens, reverse=True):
        share = min(dealt, key=lambda share: share.tokens)
        share.places += groups[key]
        for path in longest[key]:
            share.add(path, on_tree=on_tree)
    return sorted(dealt, key=lambda share: share.tokens, reverse=True)


def _last_node(path: Ids) -> int:
    return int(path[-1])


def _stripped(turns: Sequence[Turn]) -> list[Turn]:
    """Copies without the messages, tools and replies, which are the larger part of a turn."""

    def copy(parent: Turn | None, turn: Turn) -> Turn:
        return Turn(
            added_ids=turn.added_ids,
            sampled_ids=turn.sampled_ids,
            logprobs=turn.logprobs,
            versions=turn.versions,
            temperature=turn.temperature,
            constraint=turn.constraint,
            images=turn.images,
            parent=parent,
            index=turn.index,
            given=turn.given,
            old_logprobs=turn.old_logprobs,
            reference_logprobs=turn.reference_logprobs,
            values=turn.values,
            teacher_logprobs=turn.teacher_logprobs,
            top=turn.top,
            experts=turn.experts,
        )

    return [turn for turn in along_chains(turns, None, copy) if turn is not None]
