"""Tasks whose right reply makes no call, and asks the user for arguments.

Their answer is `[]`, and a column names the arguments that are missing or have an invalid value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from callgrove.chat.schemas import Schema, arguments_of
from callgrove.chat.tools import tool_name
from callgrove.data.task_columns import column
from callgrove.data.words import spelled
from callgrove.errors import InputError, suggest
from callgrove.records import Task, Tool

MISSING, INVALID = "missing_arguments", "invalid_arguments"
_Column = str | list[str] | dict[str, str | int | float | list[Any] | None]


@dataclass(frozen=True)
class Needed:
    """An argument to ask for."""

    name: str
    tools: Sequence[Tool]
    """The tools that it may be for: the one that the row names, or else all that take it."""
    invalid_values: Sequence[str] = ()


def needed_arguments(task: Task) -> list[Needed]:
    """What the right reply asks for, which for most tasks is nothing."""
    needed = []
    for tool, names in _entries(task, MISSING):
        needed += [Needed(name, _tools_taking(task, name, tool)) for name in names]
    for name, values in _entries(task, INVALID):
        if name is None:
            needed += [Needed(one, _tools_taking(task, one)) for one in values]
        else:
            needed.append(Needed(name, _tools_taking(task, name), values))
    if needed and task.answer != []:
        raise InputError(
            f"Task {task.id!r} has `{MISSING}` or `{INVALID}`, so its right reply asks and makes "
            'no call. Give the row "answer": [], or empty that column.'
        )
    return needed


def question_for(needed: Sequence[Needed]) -> str:
    *others, last = dict.fromkeys(
        f"{'a valid' if one.invalid_values else 'the'} {spelled(one.name)}" for one in needed
    )
    listing = f"{', '.join(others)} and {last}" if others else last
    return f"Could you give me {listing}?"


def declared(tool: Tool) -> dict[str, Schema]:
    """The schema of each of a tool's arguments, and of each field inside one."""
    arguments = arguments_of(tool["function"].get("parameters") or {})
    return dict(field for one in arguments.values() for field in fields_in(one)) | arguments


def fields_in(schema: Any) -> Iterator[tuple[str, Schema]]:
    if isinstance(schema, dict):
        yield from fields_in(schema.get("items"))
        fields = schema.get("properties")
        for name, inner in fields.items() if isinstance(fields, dict) else ():
            yield name, inner if isinstance(inner, dict) else {}
            yield from fields_in(inner)


def _entries(task: Task, name: str) -> Iterator[tuple[str | None, list[str]]]:
    """Each key of the column's object with its list. A plain list has no key."""
    given = column(task, name, _Column, [])
    if isinstance(given, str):  # As a person types it in a spreadsheet's cell.
        given = given.replace(";", ",").split(",")
    for key, value in given.items() if isinstance(given, dict) else [(None, given)]:
        if value is not None:  # A table pads each object with the keys of other rows.
            texts = (str(one).strip() for one in (value if isinstance(value, list) else [value]))
            yield key, list(filter(None, texts))


def _tools_taking(task: Task, argument: str, named: str | None = None) -> list[Tool]:
    tools = [tool for tool in task.tools if named in (None, tool_name(tool))]
    if named is not None and not tools:
        raise InputError(
            f"In task {task.id!r}, `{MISSING}` names the tool {named!r}, which is not among the "
            f"row's tools. {suggest(named, map(tool_name, task.tools))}"
        )
    taking = [tool for tool in tools if argument in declared(tool)]
    if tools and not taking:
        known = {name for tool in tools for name in declared(tool)}
        raise InputError(
            f"Task {task.id!r} is to ask for {argument!r}, which is not an argument of "
            f"{named or 'any of its tools'}. {suggest(argument, sorted(known))}"
        )
    return taking
