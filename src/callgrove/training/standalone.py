"""Read tasks and evaluate a model from Python, with no `Run`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from callgrove.config import Config, long_form, merge
from callgrove.data.splits import read_tasks
from callgrove.errors import InputError
from callgrove.records import Task
from callgrove.training.measuring import Measurement
from callgrove.training.results import EvaluationWithEpisodes, Result

Tasks = str | Path | Iterable[Any]


class _TaskList(list[Task]):
    def __repr__(self) -> str:  # A notebook would print every tool of every task.
        return f"<{len(self)} tasks, beginning with {[task.id for task in self[:5]]}>"


def load_tasks(source: Tasks, **settings: Any) -> list[Task]:
    """Read whatever `data.train` takes. `settings` are those of `data`, such as `tools`."""
    data = Config(data={**settings, "train": source}).data
    if not data.train:
        raise InputError("There are no tasks to read. Name a file, or give some rows.")
    return _TaskList(read_tasks(data.train, data)[0])


def evaluate(
    model: str | Path | Result, tasks: Tasks | None = None, *, trust: bool = False, **settings: Any
) -> EvaluationWithEpisodes:
    """Evaluate a model or a run on `tasks`, or else on the tasks that it would hold out."""
    name = str(model.out if isinstance(model, Result) else model)
    given = long_form(settings) if tasks is None else merge(settings, {"data.eval": tasks})
    return EvaluationWithEpisodes.of(*Measurement.of(name, given, trust=trust).take())
