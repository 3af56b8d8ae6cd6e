"""What `train` and `evaluate` give back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from callgrove.errors import InputError
from callgrove.records import Evaluation, Group
from callgrove.runs import display
from callgrove.runs.episodes import rows_of
from callgrove.runs.folder import RunFolder
from callgrove.runs.outcomes import outcomes
from callgrove.util.storage import plain


@dataclass(frozen=True)
class Result:
    out: Path
    steps: int
    eval_before: float | None
    """Held-out accuracy, from 0 to 1."""
    eval_after: float | None

    def table(self) -> display.TaskTable:
        """Each held-out task, with its replies in the first and the last evaluation."""
        folder = RunFolder(self.out)
        if not (steps := [s for s in folder.steps_with_episodes("eval") if s <= self.steps]):
            raise InputError(
                f"{self.out} has no held-out replies. Sample some with callgrove.evaluate()."
            )
        before = outcomes(folder.each_episode("eval", steps[0])) if len(steps) > 1 else {}
        return display.TaskTable(outcomes(folder.each_episode("eval", steps[-1])), before)

    def _repr_html_(self) -> str:
        found = RunFolder(self.out).evaluations() if RunFolder(self.out).exists else {}
        shown = {f"step {step}": found[step] for step in (0, self.steps) if step in found}
        heading = display.table([f"{self.out}, after {self.steps} steps"], [])
        return heading + display.evaluations(shown)


class EvaluationWithEpisodes(Evaluation):
    # A slot and not a field, so that `vars` and `asdict` give only the figures.
    __slots__ = ("groups",)
    groups: list[Group]
    """Each task, with its episodes."""

    @classmethod
    def of(cls, evaluation: Evaluation, groups: list[Group]) -> Self:
        made = cls(**vars(evaluation))
        made.groups = groups
        return made

    def table(self) -> display.TaskTable:
        """Each task, with its reply."""
        return display.TaskTable(outcomes(map(plain, rows_of(self.groups))), {})
