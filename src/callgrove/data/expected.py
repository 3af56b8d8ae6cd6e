"""A row's answer as expected calls, when that is what it holds; and back to plain values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from callgrove.chat.messages import as_call, assistant_message
from callgrove.chat.parsing import auto
from callgrove.chat.tools import parameters_of, tool_name, types_of
from callgrove.chat.values import brief, check_json, decoded
from callgrove.data.conversations import as_messages, is_message
from callgrove.data.matching import AcceptedCall, Expected
from callgrove.errors import InputError, suggest
from callgrove.records import Message, Reply, Tool, ToolCall


def read_answer(value: Any, tools: Sequence[Tool]) -> Any:
    """A list of calls, an assistant message's text, or else the value as it is."""
    entries = decoded(value, python=True)
    if isinstance(entries, Mapping) and entries.get(
        "choices"
    ):  # A response, as OpenAI's API logs it.
        entries = next(
            (c["message"] for c in entries["choices"] if isinstance(c, Mapping) and "message" in c),
            entries,
        )
    entries = [entries] if isinstance(entries, Mapping | ToolCall) else entries
    if isinstance(entries, str) and tools:
        entries = _read(entries, tools).tool_calls or entries
    if not isinstance(entries, list | tuple):
        return value
    if len(entries) == 1 and _is_reply(entries[0]):
        message = with_calls_read(as_messages(entries, "answer")[0], tools)
        if not (entries := message.get("tool_calls")):
            return [] if tools else message["content"]
    entries = [decoded(entry) for entry in entries]
    if not entries:
        return [] if tools or not isinstance(value, str) else value
    if not any(_is_call(entry, tools) for entry in entries):
        return value
    return [_expected(entry, tools) for entry in entries]


def with_calls_read(message: Message, tools: Sequence[Tool]) -> Message:
    """An assistant's message whose text is calls, in any family's syntax, with those as calls."""
    if not tools or message["role"] != "assistant" or "tool_calls" in message:
        return message
    reply = _read(message["content"], tools)
    read = assistant_message(reply.content, reply.tool_calls, reply.reasoning)
    return {**message, **read} if reply.tool_calls else message


def plain_answer(answer: Any) -> Any:
    """As JSON holds it, in a form that `read_answer` reads back."""
    if isinstance(answer, AcceptedCall):
        return {"name": answer.name, "accepted": answer.arguments}
    if isinstance(answer, ToolCall):
        return {"name": answer.name, "arguments": answer.arguments}
    return list(map(plain_answer, answer)) if isinstance(answer, list) else answer


def _expected(entry: Any, tools: Sequence[Tool]) -> Expected:
    if isinstance(entry, Mapping) and isinstance(entry.get("accepted"), Mapping):
        entry = AcceptedCall(str(entry.get("name")), entry["accepted"])
    call = entry if isinstance(entry, AcceptedCall) else as_call(entry)
    schema = parameters_of(tools, call.name)
    if tools and not schema:
        raise InputError(
            f"the answer calls {call.name!r}, which is not among the row's tools. "
            + suggest(call.name, map(tool_name, tools))
        )
    if isinstance(call, AcceptedCall):
        return replace(call, schema=schema)
    # A table pads each call with other calls' arguments, as nulls.
    declared = schema.get("properties") or {}
    kept = {
        key: value
        for key, value in call.arguments.items()
        if value is not None
        or not tools
        or (key in declared and "null" in (types_of(declared[key]) or {"null"}))
    }
    check_json(kept)  # No reply could match NaN.
    return ToolCall(call.name, kept)


def _read(text: str, tools: Sequence[Tool]) -> Reply:
    """Code in an answer can look like a call, so an unmarked one must name one of the tools."""
    reply = auto(text, tools)
    marked = re.search(r"<tool_call>|\[TOOL_CALLS]|<function=|<\|tool_call>", text)
    named = re.match(r"""\s*+\[?\s*+\{\s*["']name["']:\s*["']([^"']*)""", text)
    if not reply.tool_calls and (marked or (named and parameters_of(tools, named[1]))):
        raise InputError(f"the answer looks like calls, but cannot be read: {brief(text)}")
    known = any(parameters_of(tools, call.name) for call in reply.tool_calls)
    return reply if marked or known else Reply(text, content=text)


def _is_reply(entry: object) -> bool:
    return is_message(entry) and isinstance(entry, Mapping) and entry.get("role") == "assistant"


def _is_call(entry: object, tools: Sequence[Tool]) -> bool:
    if not isinstance(entry, Mapping):
        return isinstance(entry, Expected)
    function = decoded(entry.get("function") or entry)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        return False
    shaped = not function.keys().isdisjoint(("arguments", "parameters", "accepted"))
    return shaped or bool(parameters_of(tools, function["name"]))
