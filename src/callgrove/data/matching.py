"""Whether a call's arguments are the expected ones, by the rules of BFCL's checker."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from callgrove.chat.schemas import JSON_TYPES, Schema, arguments_of, followed, types_of
from callgrove.records import ToolCall

OPTIONAL = ""
"""Among an argument's accepted values, this means that it may be left out."""
_KINDS = {name: kind for kind, name in JSON_TYPES.items() if name != "null"}


@dataclass(frozen=True, eq=False)
class AcceptedCall:
    """BFCL's kind of answer: a list of accepted values for each argument.

    It is equal to any `ToolCall` that it accepts.
    """

    name: str
    arguments: Mapping[str, Sequence[Any]]
    schema: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The tool's parameters, which say what is required and of which type."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ToolCall):
            same_name = other.name == self.name
            return same_name and all(check_arguments(self, other, self.schema).values())
        return isinstance(other, AcceptedCall) and vars(self) == vars(other)

    def first(self) -> ToolCall:
        """The call with each argument's first accepted value."""
        return ToolCall(self.name, _first_accepted(dict(self.arguments)))


def _first_accepted(value: Any) -> Any:
    """The values inside an accepted object are lists of accepted values too."""
    if isinstance(value, dict):
        given = {k: [v for v in listed if v != OPTIONAL] for k, listed in _listed(value).items()}
        return {key: _first_accepted(listed[0]) for key, listed in given.items() if listed}
    return list(map(_first_accepted, value)) if isinstance(value, list) else value


Expected = ToolCall | AcceptedCall


def check_arguments(
    expected: Expected, call: ToolCall, schema: Mapping[str, Any], *, exact_text: bool = False
) -> dict[str, bool]:
    """Whether each argument that is needed or given is right."""
    match = _Matcher(str if exact_text else _loose)
    declared, given = arguments_of(schema), call.arguments
    required = followed(schema, schema).get("required", ())
    if isinstance(expected, ToolCall):
        # Leaving an argument out is the same as giving its default.
        defaults = {
            k: about["default"]
            for k, about in declared.items()
            if "default" in about and k not in required
        }
        wanted, got = {**defaults, **expected.arguments}, {**defaults, **given}
        return {
            key: key in wanted
            and key in got
            and match.same(wanted[key], got[key])
            and _has_type(got[key], declared.get(key, {}), schema, [wanted[key]])
            for key in {**expected.arguments, **given}
        }

    options = _listed(expected.arguments)
    needed = {*required, *(k for k in options if OPTIONAL not in options[k])}
    return dict.fromkeys(sorted(needed - given.keys()), False) | {
        key: key in options
        and (key in declared or not declared)
        and _has_type(value, declared.get(key, {}), schema, options[key])
        and _items_have_type(value, declared.get(key, {}), schema, options[key])
        and any(
            match.accepts(option, value) or (option == OPTIONAL and value == [])
            for option in options[key]
        )
        for key, value in given.items()
    }


@dataclass(frozen=True)
class _Matcher:
    text: Callable[[str], str]

    def same(self, expected: Any, value: Any) -> bool:
        if isinstance(expected, Mapping) and isinstance(value, Mapping):
            return set(expected) == set(value) and all(
                self.same(expected[k], value[k]) for k in value
            )
        return self._equal(expected, value, self.same)

    def accepts(self, option: Any, value: Any) -> bool:
        """An object among the options lists accepted values again, for each of its keys."""
        if not isinstance(option, Mapping) or not isinstance(value, Mapping):
            return self._equal(option, value, self.accepts)
        listed = _listed(option)
        return all(key in value or OPTIONAL in listed[key] for key in listed) and all(
            any(self.accepts(inner, value[key]) for inner in listed.get(key, ())) for key in value
        )

    def _equal(self, expected: Any, value: Any, items: Callable[[Any, Any], bool]) -> bool:
        if isinstance(expected, list) and isinstance(value, list):
            return len(expected) == len(value) and all(map(items, expected, value))
        if isinstance(expected, str) and isinstance(value, str):
            return self.text(expected) == self.text(value)
        return isinstance(expected, bool) == isinstance(value, bool) and bool(expected == value)


def _has_type(
    value: Any, schema: Schema, root: Schema, options: Sequence[Any], *, widen: bool = True
) -> bool:
    """Whether the value has the schema's type or the answer's, as a variable's name may in BFCL."""
    kinds: set[type] = {_KINDS[name] for name in types_of(schema, root) if name in _KINDS}
    if not kinds or (widen and float in kinds and type(value) is int):
        return True
    return type(value) in kinds | {
        type(option) for option in options if option != OPTIONAL or len(options) == 1
    }


def _items_have_type(value: Any, schema: Schema, root: Schema, options: Sequence[Any]) -> bool:
    """Inside a list, BFCL does not take 1 for 1.0, unless the argument is optional."""
    items = schema.get("items")
    if not isinstance(value, list) or not isinstance(items, Mapping):
        return True
    return any(
        not isinstance(option, list)
        or all(_has_type(v, items, root, option, widen=False) for v in value)
        for option in options
    )


def _listed(arguments: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {key: v if isinstance(v, list) else [v] for key, v in arguments.items()}


def _loose(text: str) -> str:
    """BFCL compares text without case, spaces or common punctuation."""
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')
