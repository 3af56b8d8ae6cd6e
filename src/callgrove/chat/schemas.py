"""What a JSON Schema says of a value, wherever it says it.

`root` is the whole of a tool's parameters, in which a `$ref` is looked up.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import regex

from callgrove.errors import InputError
from callgrove.util.values import check_json, decoded

Schema = Mapping[str, Any]
_DEFINITIONS = ("$defs", "definitions")
_MOST_INLINED = 200
"""References that each lead to several others would grow without bound."""
JSON_TYPES: dict[type, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


def types_of(schema: Schema, root: Schema) -> set[str]:
    """The JSON types that a schema allows; empty if it does not say."""
    types: set[str] = set()
    for part in _parts(schema, root, ("allOf", "anyOf", "oneOf")):
        if named := part.get("type"):
            types |= set(map(str, named if isinstance(named, list) else [named]))
        else:
            types |= {JSON_TYPES.get(type(value), "string") for value in _constants(part)}
        if part.get("nullable"):
            types.add("null")
    return types


def choices_of(schema: Schema, root: Schema) -> list[Any]:
    """The values that a schema names with `enum` or `const`."""
    parts = _parts(schema, root, ("allOf", "anyOf", "oneOf"))
    return [value for part in parts for value in _constants(part)]


def followed(schema: Schema, root: Schema) -> Schema:
    """The schema merged with those that its `$ref` and `allOf` lead to."""
    if "$ref" not in schema and "allOf" not in schema:
        return schema
    merged: dict[str, Any] = {}
    properties: dict[str, Any] = {}
    required: list[Any] = []
    for part in _parts(schema, root, ("allOf",)):
        merged = {**part, **merged}
        if isinstance(part.get("properties"), Mapping):
            properties = {**part["properties"], **properties}
        if isinstance(part.get("required"), list):
            required += part["required"]
    return merged | {"properties": properties, "required": required}


def inlined(root: Schema) -> Schema:
    """Each `$ref` replaced by its target. One that leads back to itself keeps only its type."""
    left = _MOST_INLINED

    def whole(part: Any, within: tuple[int, ...]) -> Any:
        nonlocal left
        if isinstance(part, list):
            return [whole(inner, within) for inner in part]
        if not isinstance(part, Mapping):
            return part
        if isinstance(target := target_of(part.get("$ref"), root), Mapping):
            own, left = {k: v for k, v in part.items() if k != "$ref"}, left - 1
            if id(target) in within or left < 0:
                return {"type": target.get("type", "object"), **own}
            return whole({**target, **own}, (*within, id(target)))
        return {key: whole(inner, within) for key, inner in part.items()}

    result: Schema = whole({k: v for k, v in root.items() if k not in _DEFINITIONS}, (id(root),))
    return result if left < _MOST_INLINED else root


def arguments_of(parameters: Schema) -> dict[str, Schema]:
    """The schema of each argument that a tool declares."""
    declared = followed(parameters, parameters).get("properties") or {}
    return {
        name: followed(about, parameters) if isinstance(about, Mapping) else {}
        for name, about in declared.items()
    }


def conformed(value: Any, schema: Any, root: Schema) -> Any:
    """The value in the schema's type, where only its spelling differs, as with "2" for 2."""
    if not isinstance(schema, Mapping):
        return value
    schema, types = followed(schema, root), types_of(schema, root)
    if types and not _has_one_of(value, types):
        value = next((other for other in _spellings(value) if _has_one_of(other, types)), value)
    if isinstance(value, list):
        return [conformed(item, schema.get("items"), root) for item in value]
    if isinstance(value, dict) and isinstance(declared := schema.get("properties"), Mapping):
        return {key: conformed(item, declared.get(key), root) for key, item in value.items()}
    return value


def misfit(value: Any, schema: Schema) -> str | None:
    """How the value breaks the schema, if it does. Raises InputError for a broken schema."""
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(dict(schema))
    except SchemaError as error:
        raise InputError(f"A schema is not valid at {error.json_path}: {error.message}") from None
    return first_flaw(value, schema)


def misfit_of_call(arguments: Mapping[str, Any], parameters: Schema) -> str | None:
    """Like `misfit`, but an argument that the tool does not declare is an error too."""
    # Unlike `additionalProperties`, this keyword sees those declared behind `$ref` and `allOf`.
    schema = {"unevaluatedProperties": False, **parameters}
    # Checking the schema itself takes ten times as long, and matters only if the call fails.
    with suppress(Exception):
        if first_flaw(arguments, schema) is None:
            return None
    return misfit(arguments, schema)


def first_flaw(value: Any, schema: Schema) -> str | None:
    """Like `misfit`, without the slow check of the schema itself."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        # With an empty registry, a `$ref` is never fetched from the network.
        flaw = next(_validator()(schema, registry=Registry()).iter_errors(value), None)
    except (Unresolvable, RecursionError, TimeoutError, regex.error) as error:
        raise InputError(f"A schema cannot be checked: {error!r:.200}") from None
    if flaw is None:
        return None
    place = flaw.json_path.removeprefix("$").removeprefix(".")
    return f"`{place}`: {flaw.message:.200}" if place else f"{flaw.message:.200}"


@cache
def _validator() -> Any:
    from jsonschema import Draft202012Validator, validators

    return validators.extend(Draft202012Validator, {"pattern": _pattern})  # type: ignore[no-untyped-call]


def _pattern(checker: Any, pattern: str, value: Any, schema: Any) -> Iterator[Exception]:
    """The `pattern` keyword with a timeout, since some patterns never finish on some texts."""
    from jsonschema import ValidationError

    if isinstance(value, str) and not regex.search(pattern, value, timeout=1):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _has_one_of(value: Any, types: set[str]) -> bool:
    kind = JSON_TYPES.get(type(value))
    return kind in types or (kind == "integer" and "number" in types)


def _spellings(value: Any) -> Iterator[Any]:
    if isinstance(value, str):
        with suppress(ValueError):
            read = decoded(value, python=True)
            read = json.loads(value.lower()) if read is value else read
            check_json(read)
            yield read
            value = read
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # A table widens a column of numbers that has a fraction or a gap.
        yield value
    if isinstance(value, int | float):
        yield json.dumps(value)


def _constants(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else []


def _parts(schema: Schema, root: Schema, keywords: tuple[str, ...]) -> Iterator[Schema]:
    """The schema and those that it is made of. Each comes once, since a `$ref` can loop."""
    pending: list[Any] = [schema]
    seen: set[int] = set()
    while pending:
        if not isinstance(part := pending.pop(), Mapping) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        pending.append(target_of(part.get("$ref"), root))
        for keyword in keywords:
            if isinstance(part.get(keyword), list | tuple):
                pending += part[keyword]


def target_of(reference: Any, root: Schema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(place): item for place, item in enumerate(found)}
        found = found.get(name) if isinstance(found, Mapping) else None
    return found
