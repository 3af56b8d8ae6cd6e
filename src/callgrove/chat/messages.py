"""Bring messages, tools and calls, as people write them, to one shape."""

import json
from collections.abc import Mapping
from typing import Any

from callgrove.errors import InputError, suggest
from callgrove.records import Message, Reply, Tool, ToolCall

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")


def as_message(message: object) -> Message:
    """A copy with text for content, and each call's arguments as a mapping."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"a message must have a role and content, but one is {_brief(message)}")
    if (role := message["role"].lower()) not in _ROLES:
        raise InputError(f"a message has the role {message['role']!r}. {suggest(role, _ROLES)}")
    if "content" not in message and not message.get("tool_calls"):
        raise InputError(f"a message has no content: {_brief(message)}")
    result = {key: value for key, value in message.items() if value is not None}
    result |= {"role": role, "content": _text(message.get("content"))}
    if calls := result.pop("tool_calls", None):
        result["tool_calls"] = [_call_entry(as_call(call)) for call in as_list(calls, "tool_calls")]
    return result


def reply_message(reply: Reply, *, verbatim: bool) -> Message:
    if verbatim or not reply.tool_calls:
        return {"role": "assistant", "content": reply.text}
    calls = [_call_entry(call) for call in reply.tool_calls]
    return {"role": "assistant", "content": reply.content, "tool_calls": calls}


def as_tool(tool: object) -> Tool:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool must be an object with a name, but one is {_brief(tool)}")
    function = {k: v for k, v in function.items() if k != "type" and v is not None}
    keys = [key for key in _SCHEMA_KEYS if key in function]
    if not keys and (others := [k for k, v in function.items() if isinstance(decoded(v), Mapping)]):
        raise InputError(f"the tool {function['name']!r} has `{others[0]}` and no `parameters`")
    schema = _without_padding(decoded(function.pop(keys[0]))) if keys else None
    function["parameters"] = schema = schema or {"type": "object"}
    if not isinstance(schema, Mapping) or not _is_object_schema(schema):
        raise InputError(
            f"the parameters of the tool {function['name']!r} must be a JSON Schema such as "
            '{"type": "object", "properties": {"city": {"type": "string"}}}'
        )
    return {"type": "function", "function": function}


def tool_name(tool: Tool) -> str:
    return str(tool["function"]["name"])


def as_call(call: object) -> ToolCall:
    """From `{"name", "arguments"}`, alone or inside OpenAI's `function`."""
    if isinstance(call, ToolCall):
        return call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a call must have a name and arguments, but one is {_brief(call)}")
    key = next((key for key in ("arguments", "parameters") if key in function), None)
    if key is None and (others := set(function) - {"name", "id", "type"}):
        raise InputError(
            f"the call to {function['name']!r} has {', '.join(sorted(others))} and no `arguments`"
        )
    arguments = decoded(function.get(key))
    if not isinstance(arguments, Mapping) and arguments not in (None, ""):
        raise InputError(
            f"the arguments of {function['name']!r} must be a JSON object, not {_brief(arguments)}"
        )
    identifier = call.get("id") if isinstance(call, Mapping) else None
    return ToolCall(function["name"], dict(arguments or {}), identifier)


def decoded(value: Any) -> Any:
    """A list or object that was stored as JSON text, once or more. Other values stay."""
    inner = value
    while isinstance(inner, str) and inner.lstrip()[:1] in ("[", "{", '"'):
        try:
            inner = json.loads(inner)
        except (ValueError, RecursionError):
            return value
    return inner if isinstance(inner, list | dict) else value


def as_list(value: Any, name: str) -> list[Any]:
    value = decoded(value)
    if isinstance(value, Mapping):
        return [value]
    if not isinstance(value, list | tuple):
        raise InputError(f"`{name}` must be a list, not {_brief(value)}")
    return list(value)


def _without_padding(schema: Any) -> Any:
    """A copy without the nulls that a table fills in for other tools' keys."""
    if isinstance(schema, list):
        return list(map(_without_padding, schema))
    if not isinstance(schema, Mapping):
        return schema
    meant = ("default", "const") if schema.get("type") is not None else ()
    kept = (key for key, value in schema.items() if value is not None or key in meant)
    return {key: _without_padding(schema[key]) for key in kept}


def _is_object_schema(schema: Mapping[str, Any]) -> bool:
    properties = schema.get("properties") or {}
    return (
        ("properties" in schema or isinstance(schema.get("type"), str))
        and isinstance(properties, Mapping)
        and all(isinstance(inner, Mapping) for inner in properties.values())
    )


def _call_entry(call: ToolCall) -> dict[str, Any]:
    entry = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return entry if call.id is None else {"id": call.id, **entry}


def _text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise InputError(f"a message's content must be text, not {_brief(content)}")


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
