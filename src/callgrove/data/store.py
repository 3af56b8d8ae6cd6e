"""Tasks in a memory-mapped temporary file, so that a data set need not fit in memory."""

import copy
import mmap
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, cast, overload

from callgrove.chat.tools import tool_name
from callgrove.data.catalogue import Catalogue
from callgrove.records import Task


class TaskStore(Sequence[Task]):
    def __init__(self, tasks: Iterable[Task], catalogue: Catalogue) -> None:
        self._catalogue, self._ends = catalogue, array("q", [0])
        self._unpicklable: dict[int, Task] = {}
        with tempfile.TemporaryFile() as file:  # Nameless, so only our own pickles are ever read.
            for index, task in enumerate(tasks):
                try:
                    packed = pickle.dumps((replace(task, tools=()), self._shortened(task)))
                except Exception:  # A row from Python can hold anything.
                    self._unpicklable[index], packed = task, b""
                self._ends.append(self._ends[-1] + file.write(packed))
            file.write(b"\0")  # An empty file cannot be mapped.
            file.flush()
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._indices: Sequence[int] = range(len(self._ends) - 1)

    def select(self, indices: Iterable[int]) -> "TaskStore":
        view = copy.copy(self)
        view._indices = array("q", (self._indices[index] for index in indices))
        return view

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> list[Task]: ...
    def __getitem__(self, index: int | slice) -> Task | list[Task]:
        if isinstance(index, slice):
            return list(map(self._load, self._indices[index]))
        return self._load(self._indices[index])

    def _shortened(self, task: Task) -> list[Any] | None:
        """A catalogue's tools by name, and the whole of it as None."""
        known = self._catalogue.by_name
        if task.tools is self._catalogue.all:
            return None
        return [tool_name(t) if known.get(tool_name(t)) is t else t for t in task.tools]

    def _load(self, at: int) -> Task:
        if at in self._unpicklable:
            return self._unpicklable[at]
        packed = self._bytes[self._ends[at] : self._ends[at + 1]]
        task, tools = cast(tuple[Task, list[Any] | None], pickle.loads(packed))
        if tools is None:
            return replace(task, tools=self._catalogue.all)
        known = self._catalogue.by_name
        return replace(task, tools=tuple(known[t] if isinstance(t, str) else t for t in tools))
