"""Tools for a model whose chat template has none: they are listed, and called, as in Python.

That form takes about half the tokens of JSON, and small models already know it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from callgrove.chat.messages import as_call
from callgrove.records import Message, Tool

_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
}
# A small model never tries the form, and so cannot be rewarded for it, until it has seen it.
_EXAMPLE: list[Message] = [
    {"role": "user", "content": "Set a timer called tea for 4 minutes."},
    {"role": "assistant", "content": 'set_timer(label="tea", minutes=4)'},
]


def with_tool_prompt(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation in system, user and assistant text alone."""
    plain = [_plain(message) for message in messages]
    if not tools:
        return plain
    system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    listing = "\n".join(_describe(tool["function"]) for tool in tools)
    system.append(f"Functions:\n{listing}\nReply with a function call if one fits.")
    return [{"role": "system", "content": "\n\n".join(system)}, *_EXAMPLE, *plain]


def result_as_text(message: Message) -> Message:
    return {"role": "user", "content": f"Result: {message['content']}"}


def _plain(message: Message) -> Message:
    if message["role"] == "tool":
        return result_as_text(message)
    lines = [message["content"]] if message["content"] else []
    for call in map(as_call, message.get("tool_calls", ())):
        arguments = ", ".join(f"{key}={_json(value)}" for key, value in call.arguments.items())
        lines.append(f"{call.name}({arguments})")
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": "\n".join(lines)}


def _describe(function: Mapping[str, Any]) -> str:
    schema = function["parameters"]
    arguments, notes = [], []
    for key, details in (schema.get("properties") or {}).items():
        kind = _TYPES.get(str(details.get("type")))
        arguments.append(f"{key}: {kind or 'any'}")
        # Whatever the signature cannot say (choices, items, defaults) is kept as JSON.
        said = {"description", "title", *["type"] * bool(kind)}
        rest = {name: value for name, value in details.items() if name not in said}
        note = [details.get("description"), _json(rest) if rest else None]
        note.append(None if key in (schema.get("required") or ()) else "Optional.")
        if any(note):
            notes.append(f"  {key}: {' '.join(str(part) for part in note if part)}")
    implied = ["type", "properties", "required", "title"]
    implied += ["additionalProperties"] * (schema.get("additionalProperties") is False)
    if rest := {key: value for key, value in schema.items() if key not in implied}:
        notes.append(f"  {_json(rest)}")
    comment = f"  # {function['description']}" if function.get("description") else ""
    return "\n".join([f"{function['name']}({', '.join(arguments)}){comment}", *notes])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
