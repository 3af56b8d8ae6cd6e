"""Turn one row into a task, or into a recorded conversation."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from callgrove.chat.image_places import loaded
from callgrove.chat.messages import as_message
from callgrove.chat.parsing import split_thinking
from callgrove.config import Data
from callgrove.data.catalogue import Catalogue
from callgrove.data.columns import Columns, DataFile
from callgrove.data.expected import read_answer, whole_reply
from callgrove.data.layouts.api_logs import as_plain_row
from callgrove.data.layouts.choices import with_choices
from callgrove.data.layouts.content import Content
from callgrove.data.layouts.detection import read_content, with_system
from callgrove.data.layouts.image_columns import with_images
from callgrove.data.missing_arguments import MISSING, needed_arguments
from callgrove.data.prompt_keys import SPLIT_KEY
from callgrove.data.questions import arguments_asked_for
from callgrove.data.recordings import as_recording, with_history_read
from callgrove.errors import InputError
from callgrove.protocols import Parser
from callgrove.records import Message, Task

ABSTENTIONS, CLARIFICATIONS = "abstentions", "clarifications"
"""Columns that do for one recording what the `data.*` settings of these names do for all."""


class TaskWithNamedAnswer(Task):
    """A task whose answer column the user named, so SFT learns that and not its `solution`."""


@dataclass(frozen=True)
class TaskWithReply(Task):
    """A task whose answer was read from a whole reply. SFT learns its text and thinking too."""

    reply: Message = field(default_factory=dict)


class RowReader:
    """Reads the rows of one file."""

    def __init__(self, data: Data, catalogue: Catalogue, file: Path | None, parser: Parser) -> None:
        self._data, self._catalogue, self._parser = data, catalogue, parser
        self._file = DataFile(file, has_catalogue=bool(catalogue.all))
        self._folder = file.parent if file else Path()

    def read(self, value: Any, number: int) -> tuple[Content, Task]:
        recorded = value.recorded if isinstance(value, Task) else ()
        if is_task := isinstance(value, Task):
            row = {"id": value.id, "messages": value.messages, "tools": value.tools}
            answer = [value.reply] if isinstance(value, TaskWithReply) else value.answer
            value = {**value.extra, **row, "answer": answer}
        if not isinstance(value, Mapping):
            raise InputError("a row must be a JSON object")
        mapping = self._data.columns
        columns = Columns(
            value if "prompt" in mapping else as_plain_row(value), mapping, self._file
        )
        content = read_content(columns)
        self._file.last_layout = content.layout
        if not is_task:
            content = with_choices(content, columns)
        messages = with_images(content.messages, columns, self._folder)
        if not any(m["role"] != "system" and m["content"].strip() for m in messages):
            raise InputError("its prompt is empty")
        sides = {
            key: [loaded(message, self._folder) for message in content.extra[key]]
            for key in ("chosen", "rejected")
            if key in content.extra
        }
        tools, identifier = self._catalogue.tools(content.tools), columns.take("id")
        messages = with_history_read(with_system(messages, self._data.system), tools, self._parser)
        ours = {k: v for k in ("category", SPLIT_KEY) if (v := columns.take(k)) is not None}
        abstains = content.recorded and str(columns.take(ABSTENTIONS)).lower() == "true"
        clarifies = content.recorded and str(columns.peek(CLARIFICATIONS)).lower() == "true"
        if clarifies:
            columns.take(CLARIFICATIONS)
        task = Task(
            id=as_id(number if identifier in (None, "") else identifier),
            messages=tuple(messages),
            tools=tools,
            answer=read_answer(content.answer, tools, self._parser),
            extra=columns.others() | content.extra | sides | ours,
            row=value,
            recorded=tuple(map(as_message, recorded)),
        )
        if content.recorded:
            has_tools = content.tools is not None or bool(tools)
            task = as_recording(
                task,
                self._parser,
                has_tools=has_tools,
                abstentions=abstains or self._data.abstentions,
                clarifications=clarifies or self._data.clarifications,
            )
        elif not sides and (reply := whole_reply(content.answer, task, self._parser)):
            task = TaskWithReply(**vars(task), reply=reply)
            if self._data.clarifications and task.answer == []:
                task = _with_missing_arguments(task)
        elif columns.is_mapped("answer") and columns.has("solution"):
            task = TaskWithNamedAnswer(**vars(task))
        return content, task


def _with_missing_arguments(task: TaskWithReply) -> Task:
    """Read them from the row's reply, unless a column names them already."""
    text = split_thinking(task.reply["content"])[1] or ""
    if needed_arguments(task) or not (
        asked := arguments_asked_for(text, task.tools, task.messages)
    ):
        return task
    return replace(task, extra={**task.extra, MISSING: asked})


def as_id(value: object) -> str:
    # A spreadsheet, or a column with gaps, turns 7 into 7.0.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
