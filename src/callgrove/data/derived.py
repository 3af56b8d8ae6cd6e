"""Add derived tasks to one side of a split. Each is made again whenever it is asked for."""

import hashlib
import logging
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from callgrove.config import Data
from callgrove.data.derivations import DERIVATIONS
from callgrove.data.missing_arguments import MISSING
from callgrove.data.neighbours import ToolPool
from callgrove.data.prompt_keys import DERIVED_FROM, content_key
from callgrove.data.recordings import Recording, prompt_keys, tasks_in
from callgrove.data.store import LazyTasks, TaskStore
from callgrove.errors import InputError
from callgrove.records import Task

ORIGINAL = "original"
"""The category of a task that has none, so that it is reported apart from derived ones."""
_KINDS = list(DERIVATIONS)
_AS_IT_IS = -1
_OLD_ANSWERS = ("reward_model", "solution", "chosen", "rejected")
_log = logging.getLogger(__name__)


def with_derived(
    sources: TaskStore,
    data: Data,
    check: Callable[[Task], object] = lambda task: None,
    taken: set[str] | None = None,
) -> "TaskStore | WithDerived":
    """A derived task is left out if `check` raises InputError for it. See also `derived_from`."""
    taken = set() if taken is None else taken
    return WithDerived(sources, data, check, taken) if shares_of(data) else sources


def shares_of(data: Data) -> dict[str, float]:
    return {kind: share for kind in DERIVATIONS if (share := getattr(data, kind))}


def derived_from(
    row: Task, data: Data, taken: set[str], pool: ToolPool
) -> Iterator[tuple[int, Task]]:
    """The tasks that are derived from a row, each with its source's place among the row's tasks.

    Cutting the city from any request for the weather leaves one prompt. So a task with a new
    prompt is made only if its key is not among the `taken`, which it then joins.
    """
    for place, (task, key) in enumerate(zip(tasks_in(row), prompt_keys(row), strict=True)):
        # From such a task, SFT would learn a declining sentence in place of the recorded reply.
        if isinstance(row, Recording) and task.answer == [] and MISSING not in task.extra:
            continue
        for kind, share in shares_of(data).items():
            if _chance(kind, key) < share and (made := _derive(task, kind, key, pool)):
                own = content_key(made.messages)
                if own == content_key(task.messages):
                    yield place, made
                elif own not in taken:
                    taken.add(own)
                    yield place, made


def _derive(task: Task, kind: str, key: str, pool: ToolPool) -> Task | None:
    """`key` is that of the task's prompt. A task that was itself derived gives no other."""
    if DERIVED_FROM in task.extra or not (made := DERIVATIONS[kind].derive(task, pool)):
        return None
    extra = {name: value for name, value in made.extra.items() if name not in _OLD_ANSWERS}
    extra |= {"category": kind, DERIVED_FROM: key}
    # The source's row holds its own answer, which a reward must not find there.
    row = {"messages": list(made.messages), "tools": list(made.tools), **extra}
    return replace(made, id=f"{task.id}/{kind}", extra=extra, row=row)


class WithDerived(LazyTasks):
    """Each source, followed by the tasks that are derived from it."""

    def __init__(
        self, sources: TaskStore, data: Data, check: Callable[[Task], object], taken: set[str]
    ) -> None:
        self.sources, self.counts = sources, Counter[str]()
        # For each task: its source, its place among a recording's tasks, and its kind.
        self._source, self._subtask, self._kind = array("q"), array("q"), array("b")
        written = {task.id: task.extra["category"] for task in sources if _is_derived(task)}
        self.counts.update(written.values())
        self._pool = ToolPool()
        for row in sources if data.borrowed_tools else ():
            self._pool.add(row.tools)
        for at, row in enumerate(sources):
            self._add(at, 0, _AS_IT_IS)
            for place, made in derived_from(row, data, taken, self._pool):
                if made.id not in written and _passes(made, check):
                    self._add(at, place, _KINDS.index(kind := made.extra["category"]))
                    self.counts[kind] += 1

    def end_of(self, sources: int) -> int:
        """How many tasks the first `sources` sources give."""
        return bisect_left(self._source, sources)

    def rows(self) -> Iterator[Task]:
        yield from map(_with_category, self.sources.rows())
        yield from (self[at] for at, kind in enumerate(self._kind) if kind != _AS_IT_IS)

    def __len__(self) -> int:
        return len(self._source)

    def _load(self, index: int) -> Task:
        row, place = self.sources[self._source[index]], self._subtask[index]
        if self._kind[index] == _AS_IT_IS:
            return _with_category(row)
        task = row.task(row.subtasks[place]) if isinstance(row, Recording) else row
        made = _derive(task, _KINDS[self._kind[index]], prompt_keys(task)[0], self._pool)
        assert made
        return made

    def _add(self, source: int, subtask: int, kind: int) -> None:
        self._source.append(source)
        self._subtask.append(subtask)
        self._kind.append(kind)


def warn_of_none_derived(data: Data, *sides: Sequence[Task]) -> None:
    """It is no error, since a recipe sets several kinds, and few files suit them all."""
    counts = sum((side.counts for side in sides if isinstance(side, WithDerived)), Counter[str]())
    for kind, share in shares_of(data).items():
        if not counts[kind]:
            needs = DERIVATIONS[kind].needs
            _log.warning("data.%s=%g gives no task. It needs %s.", kind, share, needs)


def _is_derived(task: Task) -> bool:
    return DERIVED_FROM in task.extra and "category" in task.extra


def _chance(kind: str, key: str) -> float:
    """It goes by the prompt, so neither the seed nor the order of the rows matters."""
    return int.from_bytes(hashlib.sha256(f"{kind}/{key}".encode()).digest()[:4]) / 2**32


def _passes(task: Task, check: Callable[[Task], object]) -> bool:
    try:
        check(task)
    except InputError:
        return False
    return True


def _with_category(task: Task) -> Task:
    return replace(task, extra={"category": ORIGINAL, **task.extra})
