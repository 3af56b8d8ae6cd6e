"""Draw a task less often while the model solves it every time, since it then teaches nothing."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from callgrove.records import Group, Task

_MOST_DRAWS = 16
"""After so many, a solved task is taken: there may be no other kind."""


@dataclass
class Curriculum:
    """All that it knows is saved with each checkpoint, so a resumed run draws the same tasks."""

    solved: set[str] = field(default_factory=set)
    """The ids of the tasks whose last samples were all right."""
    draws: dict[int, int] = field(default_factory=dict)
    """For each place that was started ahead of its step: which of its draws was taken."""

    def draw(self, place: int, task_at: Callable[[int], Task], share: float, seed: int) -> Task:
        """The first of a place's draws that is unsolved, or is among the `share` that are kept."""
        for number in [self.draws[place]] if place in self.draws else range(_MOST_DRAWS):
            task = task_at(number)
            chance = random.Random(f"{seed}/{place}/{number}").random()
            if task.id not in self.solved or chance < share:
                break
        self.draws[place] = number
        return task

    def note(self, places: Sequence[int], groups: Sequence[Group], share: float) -> None:
        for place, group in zip(places, groups, strict=True):
            del self.draws[place]
            verdicts = [episode.reward and episode.reward.correct for episode in group.episodes]
            if share < 1 and verdicts and all(verdicts):
                self.solved.add(group.task.id)
            else:
                self.solved.discard(group.task.id)
