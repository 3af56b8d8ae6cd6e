"""Stream the tasks of any source, and account for every row."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from callgrove.chat.media import looks_like_media
from callgrove.chat.messages import assistant_message
from callgrove.chat.parsing import auto
from callgrove.config import Data, Rows, Source
from callgrove.data.catalogue import Catalogue
from callgrove.data.columns import canonical
from callgrove.data.grounding import is_grounded
from callgrove.data.layouts.content import Content
from callgrove.data.layouts.conversations import USED
from callgrove.data.layouts.detection import KNOWN_COLUMNS
from callgrove.data.matching import Expected
from callgrove.data.neighbours import ToolPool
from callgrove.data.overlap import BFCL, Requests, bfcl_conversations
from callgrove.data.recordings import Recording, tasks_in
from callgrove.data.sources import describe_source, entries, origins
from callgrove.data.tasks import RowReader, TaskWithReply
from callgrove.errors import InputError, LeftOut, UnreadableFile
from callgrove.protocols import Parser
from callgrove.records import Message, Task, ToolCall, images_in
from callgrove.util.files import Row
from callgrove.util.values import TOO_DEEP

PROBLEMS_KEPT = 1000
UNRELATED = "unrelated"
_PROMPT_PARTS = set("body context document history input instruction passage story".split())
_ROW_ERRORS = (InputError, RecursionError, ValueError, TypeError, AttributeError, LookupError)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    row: int
    """The row's number from 0, which is also the id of a task that has none."""
    message: str


@dataclass
class RowCounts:
    """What a reader has met so far."""

    rows: int = 0
    tasks: int = 0
    broken: int = 0
    without_calls: int = 0
    """Recorded conversations that gave no task."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Valid rows that are not to be trained on, counted by reason."""
    first_left_out: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    layouts: Counter[str] = field(default_factory=Counter)
    unshown: set[str] = field(default_factory=set)
    """Columns that look like part of the prompt, and are not in it."""
    unshown_images: set[str] = field(default_factory=set)
    message_keys: set[str] = field(default_factory=set)
    """Keys of messages that only a custom chat template could show."""
    rewards: set[str | None] = field(default_factory=set)
    ends: list[int] = field(default_factory=list)
    """How many tasks there were after each entry of the source."""

    @property
    def reward(self) -> str | None:
        """The built-in reward that every row's layout calls for."""
        return next(iter(self.rewards)) if len(self.rewards) == 1 else None

    def add_row(self, row: Task, content: Content, tasks: int) -> None:
        self.tasks += tasks
        if not tasks:
            self.without_calls += 1
        self.layouts[content.layout] += 1
        self.rewards.add(content.reward)
        self.message_keys.update(key for message in row.messages for key in message.keys() - USED)
        for key, value in row.extra.items():
            is_prompt_part = canonical(key) in _PROMPT_PARTS and value
            if is_prompt_part and all(str(value).strip() not in m["content"] for m in row.messages):
                self.unshown.add(key)
            is_named_image = canonical(key) == "image" and str(value or "").strip()
            if (looks_like_media(value) or is_named_image) and not images_in(row.messages):
                self.unshown_images.add(key)

    def add_problem(self, row: int, message: str) -> None:
        self.broken += 1
        if len(self.problems) < PROBLEMS_KEPT:
            self.problems.append(Problem(row, message))

    def listing(self, most: int) -> str:
        lines = [problem.message for problem in self.problems[:most]]
        if self.broken > most:
            lines.append(f"... and {self.broken - most} more")
        return "\n".join(lines)


@dataclass(frozen=True)
class Purpose:
    """What an algorithm asks of its rows."""

    recordings: bool = False
    """Keep each recorded conversation whole."""
    check: Callable[[Task], object] = lambda task: None
    """Raises InputError for a row that cannot be trained on."""
    parser: Parser = auto
    """Reads the calls that rows hold as text."""


class TaskReader:
    """Reads one source once. Each row becomes a `Task` or a whole `Recording`."""

    def __init__(
        self, source: Source, data: Data, split: str = "train", purpose: Purpose | None = None
    ) -> None:
        self.row_counts, self._purpose = RowCounts(), purpose or Purpose()
        self.catalogue = Catalogue(data.tools, data.encoding)
        self._pool = ToolPool()
        self._source, self._data, self._split = source, data, split
        self._grounded = split == "train" and data.grounded
        self._excluded = _excluded_by(data) if split == "train" and data.exclude else None
        self._ids: dict[str, int] = {}
        self._files = 0

    def checked(self, label: str = "") -> Iterator[Task]:
        """The rows. Broken ones raise at the end, or with `data.skip_broken` are reported."""
        row_counts, skip = self.row_counts, self._data.skip_broken
        yield from self.tolerant(most_broken=None if skip else PROBLEMS_KEPT)
        if row_counts.broken and not (skip and row_counts.tasks):
            hint = ", or leave them out with data.skip_broken=true" if row_counts.tasks else ""
            raise InputError(f"{row_counts.listing(5)}\nMend these rows{hint}.")
        if row_counts.broken:
            _log.warning("Skipped %d broken rows:\n%s", row_counts.broken, row_counts.listing(5))
        self.check_not_empty()
        for note in self.notes():
            _log.warning("%s%s", label, note)

    def tolerant(self, most_broken: int | None = None) -> Iterator[Task]:
        """The rows that can be read. The others are counted in `row_counts`."""
        counts, several = self.row_counts, len(entries(self._source)) > 1
        for reader, file, row in self._rows():
            counts.rows += 1
            try:
                task = self._task(reader, row, file)
            except UnreadableFile:
                raise
            except LeftOut as reason:
                counts.left_out[str(reason)] += 1
                counts.first_left_out.setdefault(str(reason), row.place)
            except _ROW_ERRORS as error:
                counts.add_problem(counts.rows - 1, f"{row.place}: {_cause(error)}")
                if counts.broken == most_broken:
                    return
            else:
                if several:  # Shards are one set, but files that were listed apart are not.
                    task = replace(task, extra={"category": file, **task.extra})
                if self._ids_in(task):
                    yield task

    def check_not_empty(self) -> None:
        if not self.row_counts.tasks and not self.row_counts.broken:
            fix = "Put one JSON object with `messages` on each line."
            why = " ".join(self.notes()) or fix
            raise InputError(f"{describe_source(self._source)} has no tasks. {why}")

    def notes(self) -> list[str]:
        """Warnings about what was left out of valid rows."""
        counts, notes = self.row_counts, []
        if count := counts.without_calls:
            hint = " With data.abstentions=true, a reply that uses none of its tools is a task too."
            hint = "" if self._data.abstentions else hint
            notes.append(f"{count} conversations make no call, and give no task.{hint}")
        for reason, count in counts.left_out.items():
            first = counts.first_left_out[reason]
            notes.append(f"{count} rows are left out, since {reason}. The first is {first}.")
        if counts.message_keys:
            names = ", ".join(sorted(counts.message_keys)[:20])
            notes.append(f"Messages have these other keys, which are not shown: {names}.")
        if counts.unshown:
            names = ", ".join(sorted(counts.unshown))
            notes.append(
                f"The prompt leaves out these columns: {names}. If the model needs them, join "
                "them to it, or show them from task.extra in your own rollout."
            )
        for name in sorted(counts.unshown_images):
            notes.append(
                f"The column `{name}` is not shown to the model. If it holds the images, set "
                f"data.columns.images={name}."
            )
        return notes

    def _rows(self) -> Iterator[tuple[RowReader, str, Row]]:
        """Each row of the source, with its file's reader and name."""
        mapped = {canonical(path.partition(".")[0]) for path in self._data.columns.values()}
        for entry in entries(self._source):
            for origin in origins(entry, KNOWN_COLUMNS | mapped, self._data.encoding, self._split):
                self._files += 1
                reader = RowReader(self._data, self.catalogue, origin.path, self._purpose.parser)
                yield from ((reader, origin.name, row) for row in origin.rows)
            self.row_counts.ends.append(self.row_counts.tasks)
        if self._split == "train" and self._data.unrelated:
            self._files += 1
            reader = RowReader(Data(system=self._data.system), self.catalogue, None, auto)
            yield from ((reader, UNRELATED, row) for row in self._unrelated(self._data.unrelated))
            self.row_counts.ends.append(self.row_counts.tasks)

    def _unrelated(self, source: Source) -> Iterator[Row]:
        """The first request of each row, with tools of the rows that were read before."""
        for other in _all_rows(source, self._data, "data.unrelated"):
            talk = [m for m in _whole_conversation(other) if m["role"] != "system"]
            if any(message.get("tool_calls") for message in talk) or talk[0]["role"] != "user":
                continue
            if not (tools := self._pool.near(talk[0]["content"])):
                raise InputError("data.unrelated needs tasks with tools in data.train.")
            task = Task(f"{UNRELATED}/{other.id}", (talk[0],), tools, [], {"category": UNRELATED})
            if talk[1:] and talk[1]["role"] == "assistant":
                task = TaskWithReply(**vars(task), reply=talk[1])
            yield Row(f"data.unrelated, id {other.id}", task)

    def _ids_in(self, row: Task) -> list[str]:
        """The ids of the tasks that a row gives."""
        if isinstance(row, Recording) and not self._purpose.recordings:
            return [subtask.id for subtask in row.subtasks]
        return [row.id]

    def _with_own_ids(self, row: Task, file: str) -> Task:
        """Files number their rows alike, so an id that another has taken gains this file's name."""

        def own(name: str) -> str:
            is_free = self._ids.get(name, self._files) == self._files
            return name if is_free else f"{file}#{self._files}/{name}"

        if isinstance(row, Recording):
            subtasks = tuple(replace(one, id=own(one.id)) for one in row.subtasks)
            return replace(row, id=own(row.id), subtasks=subtasks)
        return row if own(row.id) == row.id else replace(row, id=own(row.id))

    def _task(self, reader: RowReader, row: Row, file: str) -> Task:
        if row.problem:
            raise InputError(row.problem)
        content, whole = reader.read(row.value, self.row_counts.rows - 1)
        whole = self._with_own_ids(whole, file)
        ids = self._ids_in(whole)
        if self._excluded and self._excluded.overlap(whole.messages):
            raise LeftOut("they overlap a task of data.exclude")
        if self._grounded and not all(map(is_grounded, tasks_in(whole))):
            raise LeftOut("their answer has a value that the prompt does not give")
        for task in tasks_in(whole) if ids and not self._purpose.recordings else [whole]:
            self._purpose.check(task)
        for name in ids:
            if name in self._ids:
                raise InputError(f"an earlier row already has the id {name!r}")
        self._ids.update(dict.fromkeys(ids, self._files))
        if self._data.unrelated:
            self._pool.add(whole.tools)
        self.row_counts.add_row(whole, content, len(ids))
        return whole


def _all_rows(source: Source, data: Data, setting: str) -> Iterator[Task]:
    alike = {key: getattr(data, key) for key in ("encoding", "skip_broken", "tools")}
    reader = TaskReader(source, Data(abstentions=True, **alike), "test", Purpose(recordings=True))
    try:
        yield from reader.checked(f"In {setting}: ")
    except InputError as error:
        raise InputError(f"In {setting}, to which data.columns does not apply: {error}") from None


def _whole_conversation(row: Task) -> list[Message]:
    """A row's messages with its reply, wherever its layout keeps that."""
    if isinstance(row, TaskWithReply):
        return [*row.messages, row.reply]
    if isinstance(row.answer, str):
        return [*row.messages, assistant_message(row.answer)]
    if isinstance(row.answer, list) and row.answer and isinstance(row.answer[0], Expected):
        return [*row.messages, assistant_message("", [ToolCall(row.answer[0].name, {})])]
    chosen = row.extra.get("chosen")
    return [*row.messages, *(chosen if isinstance(chosen, list) else ())]


def _excluded_by(data: Data) -> Requests:
    def conversations(entry: str | Rows) -> Iterator[Sequence[Message]]:
        if entry == BFCL:
            return bfcl_conversations()
        return (row.messages for row in _all_rows(entry, data, "data.exclude"))

    return Requests(chain.from_iterable(map(conversations, entries(data.exclude))))


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return str(error) if isinstance(error, InputError) else f"a value has the wrong shape ({error})"
