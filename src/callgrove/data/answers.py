"""Expected calls, and whether an argument matches one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from callgrove.records import ToolCall

OPTIONAL = ""
"""Among an argument's accepted values, this means that it may be left out."""


@dataclass(frozen=True, eq=False)
class AcceptedCall:
    """BFCL's kind of answer: a list of accepted values for each argument.

    It is equal to any `ToolCall` that it accepts.
    """

    name: str
    arguments: Mapping[str, Sequence[Any]]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ToolCall):
            return other.name == self.name and all(check_arguments(self, other))
        return isinstance(other, AcceptedCall) and vars(self) == vars(other)


def check_arguments(expected: ToolCall | AcceptedCall, call: ToolCall) -> list[bool]:
    """Whether each argument that is required or given is right."""
    wanted, given = expected.arguments, call.arguments
    if isinstance(expected, AcceptedCall):
        return _check_accepted(wanted, given)
    return [k in wanted and k in given and _same(wanted[k], given[k]) for k in {**wanted, **given}]


def _check_accepted(accepted: Mapping[str, Any], given: Mapping[str, Any]) -> list[bool]:
    listed = {key: v if isinstance(v, list) else [v] for key, v in accepted.items()}
    missing = [False for key in listed if key not in given and OPTIONAL not in listed[key]]
    return missing + [any(_accepts(v, given[key]) for v in listed.get(key, ())) for key in given]


def _same(expected: Any, value: Any) -> bool:
    if isinstance(expected, Mapping) and isinstance(value, Mapping):
        return set(expected) == set(value) and all(_same(expected[k], value[k]) for k in value)
    if isinstance(expected, list) and isinstance(value, list):
        return len(expected) == len(value) and all(map(_same, expected, value))
    return isinstance(expected, bool) == isinstance(value, bool) and bool(expected == value)


def _accepts(option: Any, value: Any) -> bool:
    if isinstance(option, Mapping) and isinstance(value, Mapping):
        return all(_check_accepted(option, value))
    if isinstance(option, list) and isinstance(value, list):
        return len(option) == len(value) and all(map(_accepts, option, value))
    if isinstance(option, str) and isinstance(value, str):
        return _loose(option) == _loose(value)
    return _same(option, value)


def _loose(text: str) -> str:
    """BFCL compares text without case, spaces or common punctuation."""
    return re.sub(r"[\s,./\-_*^]", "", text).lower().replace("'", '"')
