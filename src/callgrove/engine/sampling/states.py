"""The recurrent states of a prefix cache. Each is known by the slot of the token before it.

A state is as large as the keys of hundreds of tokens, so one is kept only where a sequence now
ends, and where others are likely to go on: at a fork, at a prompt's end, and at a turn's end.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from callgrove.models.tree.recurrent import Recurrence, Run, States

_FEWEST = 4


class StateCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = max(capacity, _FEWEST)
        self.most_rows = self._capacity // 2
        """A step holds each row's state both before and after."""
        self._states: States = {}
        self._saved: OrderedDict[int, None] = OrderedDict()
        """Those that outlast their sequences, least recently used first."""
        self._queue: deque[tuple[int | None, int]] = deque()
        """Each token that this step has yet to compute, as the slot before it and its own."""
        self._planned, self._forks, self._ends = set[int](), set[int](), set[int]()
        self._carried, self._spent = set[int](), set[int]()

    def forget(self, slots: Iterable[int]) -> None:
        """These slots now stand for other tokens."""
        for slot in self._states.keys() & slots:
            del self._states[slot]
            self._saved.pop(slot, None)

    def plan_token(self, before: int, slot: int) -> None:
        """A running sequence goes on by one token."""
        self._plan(before, [slot])

    def plan_prompt(self, path: Sequence[int], cached: int) -> int:
        """Where a new sequence must start, though `cached` of its tokens have keys already."""
        start = cached
        while (
            start and path[start - 1] not in self._states and path[start - 1] not in self._planned
        ):
            start -= 1
        # The cache holds no logits, so another sample of this prompt will run its last token again.
        self._forks.update(path[end - 1] for end in (start, cached, len(path) - 1) if end)
        self._plan(path[start - 1] if start else None, path[start:])
        return start

    def next_pass(self, tokens: int, device: torch.device) -> Recurrence:
        """For so many of the tokens that were planned, in their order."""
        for slot in self._spent:
            del self._states[slot]
        runs, first, start = list[Run](), 0, None
        for place in range(tokens):
            before, slot = self._queue.popleft()
            start = before if place == first else start
            if slot in self._forks or slot in self._ends or place == tokens - 1:
                runs.append(Run(np.arange(first, place + 1), start, slot))
                first = place + 1
        # A long prompt's state at the end of a pass serves only the next.
        self._spent, self._carried = self._carried, {slot} - self._forks - self._ends
        self._carried -= self._states.keys()
        ends = {run.end for run in runs if run.end is not None}
        return Recurrence(runs, device, self._states, ends)

    def end_step(self) -> None:
        for slot in sorted(self._forks):
            self.save(slot)
        while self._saved and len(self._saved) + len(self._ends) > self._capacity:
            self._saved.popitem(last=False)
        for slot in self._states.keys() - self._saved.keys() - self._ends:
            del self._states[slot]
        for slots in (self._planned, self._forks, self._ends, self._carried, self._spent):
            slots.clear()

    def save(self, slot: int) -> None:
        if slot not in self._saved:  # As a view, it would keep its whole batch in memory.
            for state in self._states[slot].values():
                state.update({key: part.clone() for key, part in state.items()})
        self._saved[slot] = None
        self._saved.move_to_end(slot)

    def _plan(self, before: int | None, slots: Sequence[int]) -> None:
        self._queue += zip([before, *slots], slots, strict=False)
        self._planned.update(slots)
        self._ends.add(slots[-1])
