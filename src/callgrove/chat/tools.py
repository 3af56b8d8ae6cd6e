"""Bring tool schemas, as people write them, to one shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from callgrove.errors import InputError
from callgrove.records import Tool
from callgrove.util.values import MAX_DEPTH, TOO_DEEP, brief, decoded

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "arguments")
_BESIDE_THE_SCHEMA = ("required", "additionalProperties", "$defs", "definitions")
"""Keywords of the schema that some files put one level too far out."""
_ABOUT_ARGUMENTS = re.compile(r"(?i)param|arg(ument)?s?$|input|propert|^(required|optional)$")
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


class VerbatimTool(dict[str, Any]):
    """A tool in the usual shape, which a template that prints tools whole shows as it was written.

    A model's replies can depend on the spelling, such as `dict` for `object`, so a published score
    is repeated only with the published one.
    """

    def __init__(self, written: Mapping[str, Any]) -> None:
        super().__init__(as_tool(written))
        self.written = written

    def __repr__(self) -> str:  # Rendered prompts are cached by it.
        return f"VerbatimTool({self.written!r})"


def as_tool(tool: object) -> Tool:
    if isinstance(tool, VerbatimTool):
        return tool
    outer = tool if isinstance(tool, Mapping) else {}
    function = decoded(outer.get("function") or outer)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool must be an object with a name, but one is {brief(tool)}")
    name, kind = function["name"], outer.get("type") or "function"
    function = {k: v for k, v in function.items() if k != "type" and v is not None}
    for key in (*_BESIDE_THE_SCHEMA, *_SCHEMA_KEYS, "description"):
        if outer.get(key) is not None:
            function.setdefault(key, outer[key])
    if "description" not in function and (described := [key for key in function if "desc" in key]):
        function["description"] = function.pop(described[0])
    beside = {key: function.pop(key) for key in _BESIDE_THE_SCHEMA if key in function}
    schema_key = next((key for key in _SCHEMA_KEYS if function.get(key)), None)
    given = decoded(function.pop(schema_key), python=True) if schema_key else None
    declares = schema_key or function.keys() & set(_SCHEMA_KEYS)
    function = {k: v for k, v in function.items() if v or k not in _SCHEMA_KEYS}
    for key, value in function.items():
        if not declares and (isinstance(decoded(value), Mapping) or _ABOUT_ARGUMENTS.search(key)):
            raise InputError(f"the tool {name!r} has `{key}` and no `parameters`")
        is_schema = isinstance(value, list | Mapping) and value and "example" not in key
        if is_schema and _ABOUT_ARGUMENTS.search(key):
            raise InputError(f"the tool {name!r} has `{key}` beside its parameters. Merge them")
    if not declares and kind not in ("function", "custom"):
        raise InputError(f"the tool {name!r} is an API's own {kind!r}, and has no `parameters`")
    schema = _object_schema(given or {}, beside)
    if not isinstance(schema, Mapping) or not _is_object_schema(schema):
        raise InputError(
            f"the parameters of the tool {name!r} must be a JSON Schema such as "
            '{"type": "object", "properties": {"city": {"type": "string"}}}'
        )
    return {"type": "function", "function": function | {"parameters": schema}}


def in_python_terms(tool: Tool) -> VerbatimTool:
    """The tool with no wrapper, and with `dict` and `float` as types, as many datasets write it."""

    def respelled(schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        result = {key: respelled(v) if key in _INNER else v for key, v in schema.items()}
        if isinstance(named := schema.get("properties"), Mapping):
            result["properties"] = {name: respelled(inner) for name, inner in named.items()}
        if isinstance(kind := schema.get("type"), str):
            result["type"] = {"object": "dict", "number": "float"}.get(kind, kind)
        return result

    function = tool["function"]
    return VerbatimTool({**function, "parameters": respelled(function["parameters"])})


def tool_name(tool: Tool) -> str:
    return str(tool["function"]["name"])


def parameters_of(tools: Sequence[Tool], name: str) -> Mapping[str, Any]:
    """The schema of the tool with this name; empty if there is none."""
    functions = (tool["function"] for tool in tools)
    return next((f.get("parameters") or {} for f in functions if f["name"] == name), {})


def _object_schema(given: Any, beside: Mapping[str, Any]) -> Any:
    if not isinstance(given, Mapping):
        return given
    beside = _standard({key: decoded(value, python=True) for key, value in beside.items()})
    listed = beside.pop("required", None)
    schema = _from_bare_parameters(given, guess=listed is None) or _standard(given)
    schema = schema or {"type": "object"}
    if listed and isinstance(listed, list) and isinstance(schema.get("required", []), list):
        schema["required"] = list(dict.fromkeys([*schema.get("required", []), *map(str, listed)]))
    elif listed:
        schema["required"] = listed
    return schema | {key: value for key, value in beside.items() if key not in schema}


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


def _from_bare_parameters(given: Mapping[str, Any], *, guess: bool) -> dict[str, Any] | None:
    """xLAM's form: each parameter by name.

    With `guess`, no list names the required ones, so each is unless it is optional or has a default
    value.
    """
    named = {key: value for key, value in given.items() if value is not None}
    if not named or not all(isinstance(value, Mapping) for value in named.values()):
        return None
    if "properties" in named and not isinstance(named["properties"].get("type"), str):
        return None
    required = [
        name
        for name, about in named.items()
        if about.get("required", guess and not _is_optional(about)) is True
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
        (
            bool(schema.keys() & {"properties", "$ref", "allOf"})
            or isinstance(schema.get("type"), str)
        )
        and isinstance(properties, Mapping)
        and all(isinstance(inner, Mapping) for inner in properties.values())
        and isinstance(required := schema.get("required", []), list)
        and all(isinstance(name, str) for name in required)
    )
