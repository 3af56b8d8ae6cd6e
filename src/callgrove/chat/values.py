"""Values as files hold them: JSON inside strings, and nesting that must have an end."""

import json
from collections.abc import Mapping
from typing import Any

from callgrove.chat.pythonic import literal
from callgrove.errors import InputError

MAX_DEPTH = 100
TOO_DEEP = f"lists and objects are nested over {MAX_DEPTH} deep, which is the limit"


def decoded(value: Any, *, python: bool = False) -> Any:
    """A list or object that was stored as text, once or more. Other values stay.

    With `python`, the text may also be in Python's spelling, as pandas writes it to a CSV file.
    """
    inner = value
    while isinstance(inner, str) and inner.lstrip()[:1] in ("[", "{", '"'):
        text = inner
        try:
            inner = json.loads(text)
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        except ValueError:
            try:
                inner = literal(text) if python else None
            except ValueError:
                return value
        if text.count("[") + text.count("{") > MAX_DEPTH:
            check_depth(inner)
    return inner if isinstance(inner, list | dict) else value


def check_depth(value: Any) -> None:
    """Without recursion, so that it is safe on anything, cycles and YAML's aliases included."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = {id(v): v for v in level if isinstance(v, dict | list | tuple)}.values()
        if not holders:
            return
        level = [item for v in holders for item in (v.values() if isinstance(v, dict) else v)]
    raise InputError(TOO_DEEP)


def as_list(value: Any, name: str) -> list[Any]:
    """The items, each decoded. One object is a list of one."""
    value = decoded(value, python=True)
    if isinstance(value, Mapping):
        return [value]
    if not isinstance(value, list | tuple):
        raise InputError(f"`{name}` must be a list, not {brief(value)}")
    return [decoded(item, python=True) for item in value]


def lowered(value: Mapping[str, Any]) -> dict[str, Any]:
    """With lower-case keys, and without nulls."""
    return {str(key).strip().lower(): item for key, item in value.items() if item is not None}


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
