"""A key-value cache in which every distinct prefix has one slot."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

import torch
from torch import Tensor

_ISSUED_AT_ONCE = 256


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens with no branch inside it. It ends a prefix of length `end`."""

    parent: Node | None
    end: int
    tokens: list[int]
    slots: list[int]
    users: int = 0
    """How many sequences end with it or pass through it. No sequence ends inside it."""
    children: dict[int, Node] = field(default_factory=dict)  # Keyed by their first token.


class PrefixCache:
    """A radix tree from tokens to slots, and each layer's keys and values by slot.

    A sequence starts at `root`, moves down with `follow` and `append`, and holds every node above
    it until `release`. What no sequence holds is evicted when its slots are needed.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """The number of slots. It is exceeded only if the running sequences need more."""
        self.root = Node(None, 0, [], [])
        self.held = 0  # How many slots cannot be evicted.
        self._idle: OrderedDict[Node, None] = OrderedDict()
        """Evictable nodes, least recently used first. Children come before their parent."""
        self._free: list[int] = []  # Slots are taken from its end.
        self._issued = 0
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def issued(self) -> int:
        """Every slot is below this."""
        return self._issued

    def held_length(self, tokens: list[int]) -> int:
        """The length of the longest prefix of `tokens` that a sequence holds."""
        node = self.root
        while node.end < len(tokens) and (child := node.children.get(tokens[node.end])):
            if not child.users:
                break
            matched = node.end + common_length(child.tokens, tokens[node.end : child.end])
            if matched < child.end:
                return matched
            node = child
        return node.end

    def follow(self, node: Node, tokens: list[int]) -> Node:
        """Move the sequence `tokens` from `node` to the end of its longest cached prefix."""
        while node.end < len(tokens) and (child := node.children.get(tokens[node.end])):
            count = common_length(child.tokens, tokens[node.end : child.end])
            if count < len(child.tokens):
                child = _split(node, child, count)
            if not child.users:
                self._idle.pop(child, None)
                self.held += count
            child.users += 1
            # Samples that still agree would otherwise leave a node for each token.
            if child.users == node.users and len(node.children) == 1:
                _absorb(child, node)
            node = child
        return node

    def append(self, node: Node, tokens: list[int]) -> Node:
        """Give slots to the tokens that come after where `follow` ended."""
        if len(self._free) < len(tokens):
            self._make_room(len(tokens))
        if node.users != 1 or node.children:
            child = node.children[tokens[0]] = Node(node, node.end, [], [], users=1)
            node = child
        node.tokens += tokens
        node.slots += self._free[: -len(tokens) - 1 : -1]
        del self._free[-len(tokens) :]
        node.end += len(tokens)
        self.held += len(tokens)
        return node

    def hold(self, node: Node) -> None:
        """Start a further sequence at the end of one that is held."""
        while node.parent:
            node.users += 1
            node = node.parent

    def release(self, node: Node) -> None:
        """Let go of the nodes of a finished sequence, which ends at `node`."""
        while node.parent:
            node.users -= 1
            if not node.users:
                self._idle[node] = None
                self.held -= len(node.slots)
            node = node.parent

    def store(
        self, slots_N: Tensor, layer: int, key_NHD: Tensor, value_NHD: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Write one layer's new keys and values, and give all that the layer holds."""
        keys, values = self._layers.get(layer) or (key_NHD[:0], value_NHD[:0])
        if len(keys) < self._issued:
            room = max(self._issued, min(2 * self._issued, self.capacity))
            keys, values = self._layers[layer] = _grown(keys, room), _grown(values, room)
        return keys.index_copy_(0, slots_N, key_NHD), values.index_copy_(0, slots_N, value_NHD)

    def _make_room(self, count: int) -> None:
        while self._idle and len(self._free) + max(0, self.capacity - self._issued) < count:
            leaf, _ = self._idle.popitem(last=False)
            assert leaf.parent
            del leaf.parent.children[leaf.tokens[0]]
            self._free += reversed(leaf.slots)
        if (missing := count - len(self._free)) > 0:
            new = max(missing, min(_ISSUED_AT_ONCE, self.capacity - self._issued))
            self._free += reversed(range(self._issued, self._issued + new))
            self._issued += new


def common_length(ours: list[int], theirs: list[int]) -> int:
    """How many first tokens are the same. Slices are compared, as a loop over tokens is slow."""
    if ours == theirs:
        return len(ours)
    low, high = 0, min(len(ours), len(theirs))
    while low < high:
        middle = (low + high + 1) // 2
        if ours[low:middle] == theirs[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def branch_point(ours: Node, theirs: Node) -> int:
    """The length of the prefix that two nodes share."""
    while ours is not theirs:
        if ours.end < theirs.end:
            ours, theirs = theirs, ours
        assert ours.parent
        ours = ours.parent
    return ours.end


def path_to(node: Node, first: int = 0) -> list[int]:
    """The slots of the prefix that ends with `node`, from position `first` on."""
    slots = [0] * (node.end - first)
    while node.parent and node.end > first:
        start = max(node.parent.end, first)
        slots[start - first : node.end - first] = node.slots[start - node.end :]
        node = node.parent
    return slots


def _split(parent: Node, node: Node, count: int) -> Node:
    """A new node for the first `count` tokens. Sequences that end with `node` still do."""
    head = Node(parent, parent.end + count, node.tokens[:count], node.slots[:count], node.users)
    del node.tokens[:count], node.slots[:count]
    parent.children[head.tokens[0]] = node.parent = head
    head.children[node.tokens[0]] = node
    return head


def _absorb(node: Node, parent: Node) -> None:
    """Merge a node with its parent, which undoes a split."""
    assert parent.parent
    parent.tokens += node.tokens
    parent.slots += node.slots
    node.parent, node.tokens, node.slots = parent.parent, parent.tokens, parent.slots
    node.parent.children[node.tokens[0]] = node


def _grown(held: Tensor, room: int) -> Tensor:
    larger = torch.empty((room, *held.shape[1:]), dtype=held.dtype, device=held.device)
    larger[: len(held)] = held
    return larger
