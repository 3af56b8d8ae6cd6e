"""Rows to tasks."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from callgrove.chat.messages import as_call, as_list, as_message, as_tool, decoded, tool_name
from callgrove.data import bfcl
from callgrove.data.answers import AcceptedCall
from callgrove.data.files import read_rows
from callgrove.errors import InputError, suggest
from callgrove.records import Task, Tool, ToolCall

_COLUMNS = ("id", "messages", "tools", "answer")
_log = logging.getLogger(__name__)


def read_catalogue(path: str) -> dict[str, Tool]:
    catalogue: dict[str, Tool] = {}
    for row in read_rows(path):
        try:
            if row.problem:
                raise InputError(row.problem)
            tool = as_tool(row.value)
            if catalogue.setdefault(tool_name(tool), tool) != tool:
                raise InputError(f"another tool is already called {tool_name(tool)!r}")
        except InputError as error:
            raise InputError(f"{row.place}: {error}. Mend that tool.") from None
    if not catalogue:
        raise InputError(f"{path} has no tools. Put a JSON list of tools in it.")
    return catalogue


def read_tasks(
    path: str, catalogue: Mapping[str, Tool] | None = None, *, skip_broken: bool = False
) -> tuple[list[Task], int]:
    """The file's tasks, and how many broken rows were skipped."""
    answers = cache(lambda: bfcl.read_answers(Path(path).expanduser()))
    tasks: dict[str, Task] = {}
    problems = []
    for number, row in enumerate(read_rows(path)):
        if isinstance(row.value, Mapping) and bfcl.is_bfcl(row.value):
            answers()  # A missing answer file is not one row's problem.
        try:
            if row.problem:
                raise InputError(row.problem)
            task = _task(row.value, number, catalogue or {}, answers)
            if tasks.setdefault(task.id, task) is not task:
                raise InputError(f"an earlier row already has the id {task.id!r}")
        except InputError as error:
            problems.append(f"{row.place}: {error}")

    shown = "\n".join(problems[:5]) + (f"\n... and {len(problems) - 5} more" * (len(problems) > 5))
    if problems and not (skip_broken and tasks):
        skip = ", or leave them out with data.skip_broken=true" if tasks else ""
        raise InputError(f"{shown}\nMend these rows{skip}.")
    if problems:
        _log.warning("Skipped %d broken rows:\n%s", len(problems), shown)
    if not tasks:
        raise InputError(f"{path} has no tasks. Put one JSON object with `messages` on each line.")
    return list(tasks.values()), len(problems)


def _task(
    value: Any, number: int, catalogue: Mapping[str, Tool], answers: Callable[[], dict[str, Any]]
) -> Task:
    if not isinstance(value, Mapping):
        raise InputError("a row must be a JSON object")
    row = {_column(key): item for key, item in value.items()}
    if bfcl.is_bfcl(row):
        row = bfcl.convert(row, answers())
    if not row.get("messages"):
        raise InputError(f"the row has no `messages`; its keys are {', '.join(row) or 'none'}")
    messages = tuple(map(as_message, as_list(row["messages"], "messages")))
    if not messages or messages[-1]["role"] == "assistant":
        raise InputError(
            "`messages` must end with what the model is to answer, not with an assistant message; "
            "put the expected calls in `answer`"
        )
    tools = _tools(row.get("tools"), catalogue)
    return Task(
        id=str(number if row.get("id") is None else row["id"]),
        messages=messages,
        tools=tools,
        answer=_answer(row.get("answer"), tools),
        extra={key: item for key, item in row.items() if key not in _COLUMNS},
    )


def _column(key: str) -> str:
    return key.strip().lower() if key.strip().lower() in _COLUMNS else key


def _tools(value: Any, catalogue: Mapping[str, Tool]) -> tuple[Tool, ...]:
    if value is None:
        return tuple(catalogue.values())
    tools = []
    for entry in map(decoded, as_list(value, "tools")):
        if isinstance(entry, str) and entry not in catalogue:
            hint = suggest(entry, catalogue) if catalogue else "Name one with data.tools=FILE."
            raise InputError(f"the tool {entry!r} is not in a catalogue. {hint}")
        tools.append(catalogue[entry] if isinstance(entry, str) else as_tool(entry))
    return tuple(tools)


def _answer(value: Any, tools: tuple[Tool, ...]) -> Any:
    """A list of calls if that is what the answer holds; otherwise as it is."""
    entries = decoded(value)
    entries = [entries] if isinstance(entries, Mapping) else entries
    schemas = {tool_name(tool): tool["function"]["parameters"] for tool in tools}
    if entries == []:
        return []
    if not isinstance(entries, list) or not any(_is_call(entry, schemas) for entry in entries):
        return value
    calls: list[ToolCall | AcceptedCall] = []
    for entry in entries:
        call = entry if isinstance(entry, AcceptedCall) else as_call(entry)
        if schemas and call.name not in schemas:
            raise InputError(
                f"the answer calls {call.name!r}, which is not among the row's tools. "
                + suggest(call.name, schemas)
            )
        if schemas and isinstance(call, ToolCall):
            # A table pads each call with the other tools' arguments, as nulls.
            declared = schemas[call.name].get("properties") or {}
            kept = {k: v for k, v in call.arguments.items() if v is not None or k in declared}
            call = replace(call, arguments=kept)
        calls.append(call)
    return calls


def _is_call(entry: object, tool_names: Collection[str]) -> bool:
    if not isinstance(entry, Mapping):
        return isinstance(entry, AcceptedCall)
    function = entry.get("function", entry)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        return False
    return "arguments" in function or "parameters" in function or function["name"] in tool_names
