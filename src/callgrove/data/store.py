"""Tasks in a memory-mapped temporary file, so that a data set need not fit in memory."""

import copy
import mmap
import pickle
import tempfile
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast, overload

from callgrove.chat.tools import tool_name
from callgrove.data.catalogue import Catalogue
from callgrove.data.recordings import Recording
from callgrove.records import Task

_WHOLE = -1


class LazyTasks(Sequence[Task]):
    """Tasks that are made whenever they are asked for."""

    @abstractmethod
    def rows(self) -> Iterator[Task]:
        """The rows, in which a whole recording takes the place of its tasks."""

    @abstractmethod
    def _load(self, index: int) -> Task: ...

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return list(map(self._load, range(len(self))[index]))
        return self._load(index)


class TaskStore(LazyTasks):
    """A recording is stored once, and indexed as its several tasks unless `whole` is set."""

    def __init__(self, rows: Iterable[Task], catalogue: Catalogue, *, whole: bool = False) -> None:
        self._catalogue, self._ends = catalogue, array("q", [0])
        self._rows, self._subtasks = array("q"), array("q")
        self._unpicklable: dict[int, Task] = {}
        self._last_recording: tuple[int, Task] | None = None
        with tempfile.TemporaryFile() as file:  # Nameless, so only our own pickles are ever read.
            for index, row in enumerate(rows):
                try:
                    packed = pickle.dumps((replace(row, tools=()), self._shortened(row)))
                except Exception:  # A row from Python can hold anything.
                    self._unpicklable[index], packed = row, b""
                self._ends.append(self._ends[-1] + file.write(packed))
                subtasks: Sequence[int] = [_WHOLE]
                if isinstance(row, Recording) and not whole:
                    subtasks = range(len(row.subtasks))
                self._rows.extend([index] * len(subtasks))
                self._subtasks.extend(subtasks)
            file.write(b"\0")  # An empty file cannot be mapped.
            file.flush()
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._indices: Sequence[int] = range(len(self._rows))

    def select(self, indices: Iterable[int]) -> "TaskStore":
        view = copy.copy(self)
        view._indices = array("q", (self._indices[index] for index in indices))
        return view

    def rows(self) -> Iterator[Task]:
        return map(self._row, dict.fromkeys(self._rows[at] for at in self._indices))

    def __len__(self) -> int:
        return len(self._indices)

    def _shortened(self, task: Task) -> list[Any] | None:
        """The task's tools, with a catalogue's tools as names, or None for the whole catalogue."""
        known = self._catalogue.by_name
        if task.tools is self._catalogue.all:
            return None
        return [tool_name(t) if known.get(tool_name(t)) is t else t for t in task.tools]

    def _load(self, index: int) -> Task:
        at = self._indices[index]
        number, subtask = self._rows[at], self._subtasks[at]
        if subtask == _WHOLE:
            return self._row(number)
        if self._last_recording is None or self._last_recording[0] != number:
            self._last_recording = number, self._row(number)
        recording = cast(Recording, self._last_recording[1])
        return recording.task(recording.subtasks[subtask])

    def _row(self, at: int) -> Task:
        if at in self._unpicklable:
            return self._unpicklable[at]
        packed = self._bytes[self._ends[at] : self._ends[at + 1]]
        task, tools = cast(tuple[Task, list[Any] | None], pickle.loads(packed))
        if tools is None:
            return replace(task, tools=self._catalogue.all)
        known = self._catalogue.by_name
        return replace(task, tools=tuple(known[t] if isinstance(t, str) else t for t in tools))


def rows_of(tasks: Sequence[Task]) -> Iterable[Task]:
    return tasks.rows() if isinstance(tasks, LazyTasks) else tasks
