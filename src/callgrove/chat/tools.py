"""Bring tool schemas, as people write them, to one shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from callgrove.chat.values import MAX_DEPTH, TOO_DEEP, brief, decoded
from callgrove.errors import InputError
from callgrove.records import Tool

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_JSON_TYPES = {
    "string": ("str", "string"),
    "integer": ("int", "integer"),
    "number": ("float", "double", "number"),
    "boolean": ("bool", "boolean"),
    "array": ("list", "tuple", "set", "array"),
    "object": ("dict", "object"),
    "null": ("none", "null"),
}
_JSON_TYPE = {word: name for name, words in _JSON_TYPES.items() for word in words}
_INNER = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_NAMED_INNER = ("properties", "$defs", "definitions")


def as_tool(tool: object) -> Tool:
    function = decoded(tool.get("function") or tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool must be an object with a name, but one is {brief(tool)}")
    function = {k: v for k, v in function.items() if k != "type" and v is not None}
    keys = [key for key in _SCHEMA_KEYS if key in function]
    if not keys and (others := [k for k, v in function.items() if isinstance(decoded(v), Mapping)]):
        raise InputError(f"the tool {function['name']!r} has `{others[0]}` and no `parameters`")
    schema = (decoded(function.pop(keys[0]), python=True) if keys else None) or {"type": "object"}
    if isinstance(schema, Mapping):
        schema = _from_bare_parameters(schema) or _standard(schema) or {"type": "object"}
    if not isinstance(schema, Mapping) or not _is_object_schema(schema):
        raise InputError(
            f"the parameters of the tool {function['name']!r} must be a JSON Schema such as "
            '{"type": "object", "properties": {"city": {"type": "string"}}}'
        )
    return {"type": "function", "function": function | {"parameters": schema}}


def tool_name(tool: Tool) -> str:
    return str(tool["function"]["name"])


def parameters_of(tools: Sequence[Tool], name: str) -> Mapping[str, Any]:
    """The schema of the tool with this name; empty if there is none."""
    functions = (tool["function"] for tool in tools)
    return next((f.get("parameters") or {} for f in functions if f["name"] == name), {})


def types_of(schema: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema names."""
    named = schema.get("type") or []
    types = {str(name) for name in (named if isinstance(named, list) else [named])}
    for options in (schema.get("anyOf"), schema.get("oneOf")):
        for option in options if isinstance(options, list | tuple) else ():
            types |= types_of(option) if isinstance(option, Mapping) else set()
    return types | ({"null"} if schema.get("nullable") else set())


def _standard(schema: Any) -> Any:
    """A copy with JSON's names for types, and without the nulls that pad a table's rows."""
    if isinstance(schema, list):
        return list(map(_standard, schema))
    if not isinstance(schema, Mapping):
        return schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            result |= {k: v for k, v in _typed(value).items() if k == "type" or not schema.get(k)}
        elif key in _NAMED_INNER and isinstance(value, Mapping):
            result[key] = {name: _standard(v) for name, v in value.items() if v is not None}
        elif value is not None or (key in ("default", "const") and schema.get("type")):
            result[key] = _standard(value) if key in _INNER else value
    # An older draft marks each property as required, where JSON Schema lists them.
    properties, listed = result.get("properties"), result.get("required")
    listed = listed if isinstance(listed, list) else []
    if marked := [
        name
        for name, inner in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(inner, dict) and isinstance(inner.get("required"), bool)
        if inner.pop("required")
    ]:
        result["required"] = list(dict.fromkeys([*map(str, listed), *marked]))
    return result


def _typed(name: str) -> dict[str, Any]:
    """The schema of `integer`, and of Python's `int` or `List[int], optional`. `any` has none."""
    if name in _JSON_TYPES:
        return {"type": name}
    if name.count("[") > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    name = name.strip().lower()
    outer, inner = re.match(r"\w*", name), re.match(r"\w+\[(.*)\]", name)
    word = outer[0] if outer else ""
    if word == "optional" and inner:
        return _typed(inner[1])
    items = _typed(inner[1]) if inner and word in ("list", "set") else None
    schema: dict[str, Any] = {"type": _JSON_TYPE[word]} if word in _JSON_TYPE else {}
    return schema | ({"items": items} if items else {})


def _from_bare_parameters(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """xLAM's form: each parameter by name, optional if its type says so or it has a default."""
    named = {key: value for key, value in given.items() if value is not None}
    if not named or not all(isinstance(value, Mapping) for value in named.values()):
        return None
    if "properties" in named and not isinstance(named["properties"].get("type"), str):
        return None
    required = [
        name
        for name, about in named.items()
        if about.get("required", not _is_optional(about)) is True
    ]
    properties = {
        name: _standard({k: v for k, v in about.items() if not (k == "required" and v in (0, 1))})
        for name, about in named.items()
    }
    return {"type": "object", "properties": properties, "required": required}


def _is_optional(about: Mapping[str, Any]) -> bool:
    return "optional" in str(about.get("type")).lower() or about.get("default") not in (None, "")


def _is_object_schema(schema: Mapping[str, Any]) -> bool:
    properties = schema.get("properties") or {}
    return (
        ("properties" in schema or isinstance(schema.get("type"), str))
        and isinstance(properties, Mapping)
        and all(isinstance(inner, Mapping) for inner in properties.values())
        and isinstance(required := schema.get("required", []), list)
        and all(isinstance(name, str) for name in required)
    )
