"""Rank a run's steps by how they evaluated, for `RUN@best` and early stopping."""

from collections.abc import Iterable, Mapping
from typing import Any

from callgrove.config import Eval
from callgrove.runs.metrics import numbers_in

Line = Mapping[str, Any]
Merit = tuple[float, ...]


def merits(lines: Iterable[Line], settings: Eval) -> dict[int, Merit]:
    """A key for each trained step that has been measured. The largest is the best."""
    lines = list(lines)
    evaluations = [line for line in lines if "eval/tasks" in line]
    if not (metric := settings.metric):
        return {line["step"]: _usual_merit(line) for line in evaluations if line["step"]}
    metric, sign = metric.removeprefix("eval/"), 1 if settings.maximises else -1
    measured = [(line["step"], figures_of(line).get(metric)) for line in evaluations]
    if all(value is None for _, value in measured):  # Then it is one of `run.log`'s.
        measured = [(line["step"], numbers_in(line).get(settings.metric)) for line in lines]
    return {step: (sign * value,) for step, value in measured if step and value is not None}


def figures_of(evaluation: Line) -> dict[str, float]:
    """Every number in an evaluation's line, by a name such as `categories/live/accuracy`."""
    found = numbers_in(evaluation)
    for key, inner in evaluation.items():
        if isinstance(inner, Mapping):
            found |= {f"{key}/{name}": value for name, value in figures_of(inner).items()}
    return {name.removeprefix("eval/"): value for name, value in found.items()}


def _usual_merit(line: Line) -> Merit:
    """Rank by the number of right answers, so that unscored hard tasks are no advantage."""
    judged = 0 if line["eval/accuracy"] is None else line["eval/tasks"]
    right = round((line["eval/accuracy"] or 0) * judged, 9)
    return right, judged, line["eval/reward"] or 0, -(line.get("eval/loss") or 0)
