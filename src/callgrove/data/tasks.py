"""One row to a task, or to a recorded conversation, which has a task for each of its calls."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from callgrove.chat.image_places import loaded
from callgrove.config import Data
from callgrove.data.bfcl import AnswerFile
from callgrove.data.catalogue import Catalogue
from callgrove.data.columns import Columns
from callgrove.data.expected import read_answer, with_calls_read
from callgrove.data.image_columns import with_images
from callgrove.data.layouts import Content, read_content
from callgrove.errors import InputError
from callgrove.records import Message, Task

SPLIT_KEY = "split_key"
"""Tasks with the same value in this column stay on one side of a held-out split."""


def content_key(messages: Sequence[Message]) -> str:
    """The same for prompts that differ only in system message, letter case or spacing."""
    said = (
        f"{m['content']} {[c['function'] for c in m.get('tool_calls', ())]}"
        + "".join(image.digest for image in m.get("images", ()))
        for m in messages
        if m["role"] != "system"
    )
    words = " ".join(" ".join(said).casefold().split())
    return hashlib.sha256(words.encode(errors="replace")).hexdigest()[:16]


@dataclass(frozen=True)
class Recording(Task):
    """A whole conversation, whose assistant messages are what to learn."""

    replies: tuple[int, ...] = ()
    """Their places among the messages."""
    asked: tuple[int, ...] = ()
    """Those that are also the answer to a task."""
    as_calls: bool = True

    @cached_property
    def tasks(self) -> list[Task]:
        messages, extra = self.messages, self.extra
        if self.as_calls and self.asked:
            extra = {SPLIT_KEY: content_key(messages[: self.asked[0]]), **extra}
        return [
            Task(
                f"{self.id}/{count}" if count > 1 else self.id,
                messages[:at],
                self.tools,
                read_answer(messages[at].get("tool_calls", []), self.tools)
                if self.as_calls
                else messages[at]["content"],
                extra,
                self.row,
            )
            for count, at in enumerate(self.asked, 1)
        ]


class NamedAnswer(Task):
    """The user named its answer's column, so SFT learns that and not the row's `solution`."""


def tasks_in(task: Task) -> list[Task]:
    """Those that a model can be asked."""
    return task.tasks if isinstance(task, Recording) else [task]


class RowReader:
    """Reads the rows of one file."""

    def __init__(self, data: Data, catalogue: Catalogue, file: Path | None) -> None:
        self._data, self._catalogue, self._answers = data, catalogue, AnswerFile(file)
        self._folder = file.parent if file else Path()
        self._layout: str | None = None

    def read(self, value: Any, number: int) -> tuple[Content, Task]:
        if isinstance(value, Task):
            row = {"id": value.id, "messages": value.messages, "tools": value.tools}
            value = {**value.extra, **row, "answer": value.answer}
        if not isinstance(value, Mapping):
            raise InputError("a row must be a JSON object")
        columns = Columns(value, self._data.columns)
        content = read_content(columns, self._answers, self._layout)
        self._layout = content.layout
        messages = with_images(content.messages, columns, self._folder)
        if not any(m["role"] != "system" and m["content"].strip() for m in messages):
            raise InputError("its prompt is empty")
        sides = {
            key: [loaded(message, self._folder) for message in content.extra[key]]
            for key in ("chosen", "rejected")
            if key in content.extra
        }
        if self._data.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._data.system}, *messages]
        tools, identifier = self._catalogue.tools(content.tools), columns.take("id")
        ours = {
            key: found
            for key in ("category", SPLIT_KEY)
            if (found := columns.take(key)) is not None
        }
        named = columns.is_mapped("answer") and columns.has("solution")
        task = (NamedAnswer if named else Task)(
            id=as_id(number if identifier in (None, "") else identifier),
            messages=tuple(messages),
            tools=tools,
            answer=read_answer(content.answer, tools),
            extra=columns.others() | content.extra | sides | ours,
            row=value,
        )
        has_tools = content.tools is not None or bool(tools)
        return content, self._recorded(task, has_tools) if content.recorded else task

    def _recorded(self, whole: Task, has_tools: bool) -> Recording:
        if whole.answer is not None:
            raise InputError(
                "with an `answer`, the messages must end with what the model is to answer, not "
                "with an assistant message"
            )
        messages = tuple(with_calls_read(message, whole.tools) for message in whole.messages)
        replies = [at for at, m in enumerate(messages) if m["role"] == "assistant" and _counts(m)]
        first = next((at for at, m in enumerate(messages) if m["role"] == "user"), len(messages))
        replies = [at for at in replies if at > first]
        if not replies:
            raise InputError("no assistant message follows one from the user")
        calling = [at for at in replies if "tool_calls" in messages[at]]
        as_calls = has_tools or bool(calling)
        if self._data.abstentions and whole.tools:
            calling = [
                at
                for at in replies
                if "tool_calls" in messages[at] or messages[at - 1]["role"] == "user"
            ]
        asked = tuple(calling if as_calls else replies[-1:])
        fields = vars(replace(whole, messages=messages))
        return Recording(**fields, replies=tuple(replies), asked=asked, as_calls=as_calls)


def _counts(reply: Message) -> bool:
    """OpenAI's `weight` is 0 on a reply that is not to be learned."""
    weight = reply.get("weight")
    if weight is None or (text := as_id(weight).strip().lower()) in ("1", "1.0", "true"):
        return True
    if text not in ("0", "0.0", "false"):
        raise InputError(f"an assistant message has the weight {weight!r}. Give 0 or 1")
    return False


def as_id(value: object) -> str:
    """A spreadsheet or a column with gaps turns 7 into 7.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
