"""A key-value cache in which every distinct prefix has one slot."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

ROOT = -1


class PrefixCache:
    """A trie from (parent slot, token) to slot, and each layer's keys and values by slot."""

    def __init__(self) -> None:
        self._slots: dict[tuple[int, int], int] = {}
        self._last_used: list[int] = []
        self._free: list[int] = []
        self._clock = 0
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return len(self._slots)

    def match(self, tokens: Sequence[int]) -> list[int]:
        """The slots of the longest prefix of `tokens` that is present."""
        path, slot = [], ROOT
        for token in tokens:
            if (slot := self._slots.get((slot, token), ROOT)) == ROOT:
                break
            path.append(slot)
        return path

    def extend(self, path: list[int], token: int) -> bool:
        """Append the slot of `token` to `path`. True if it is new, and must be computed."""
        edge = (path[-1] if path else ROOT, token)
        new = edge not in self._slots
        if new:
            if not self._free:
                self._free.append(len(self._last_used))
                self._last_used.append(0)
            self._slots[edge] = self._free.pop()
        path.append(self._slots[edge])
        return new

    def touch(self, path: Iterable[int]) -> None:
        """Note that a request has finished with these slots."""
        self._clock += 1
        for slot in path:
            self._last_used[slot] = self._clock

    def shrink(self, size: int, live: set[int]) -> None:
        """Evict the least recently used slots that are not live, down to `size` if possible."""
        idle = sorted(self._last_used[slot] for slot in self._slots.values() if slot not in live)
        excess = min(len(self) - size, len(idle))
        if excess <= 0:
            return
        # A parent is used whenever its child is, so a cut by age leaves no orphan.
        for edge, slot in list(self._slots.items()):
            if slot not in live and self._last_used[slot] <= idle[excess - 1]:
                self._free.append(self._slots.pop(edge))

    def store(
        self, slots_N: Tensor, layer: int, key_NHD: Tensor, value_NHD: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Write one layer's new keys and values, and give all that the layer holds."""
        keys, values = self._layers.get(layer) or (key_NHD[:0], value_NHD[:0])
        if len(keys) < len(self._last_used):
            room = 2 * len(self._last_used)
            keys, values = self._layers[layer] = _grown(keys, room), _grown(values, room)
        return keys.index_copy_(0, slots_N, key_NHD), values.index_copy_(0, slots_N, value_NHD)


def _grown(held: Tensor, room: int) -> Tensor:
    larger = torch.empty((room, *held.shape[1:]), dtype=held.dtype, device=held.device)
    larger[: len(held)] = held
    return larger
