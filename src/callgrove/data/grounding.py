"""Whether the values of a task's expected calls can be known from its prompt.

A dataset that was written backwards, from calls to requests, has many that cannot. Training on
them teaches a model to invent arguments.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from callgrove.chat.tools import parameters_of
from callgrove.data.matching import OPTIONAL, AcceptedCall, Expected
from callgrove.data.words import keywords, stems
from callgrove.records import Task

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3})")
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()
_SCALES = (1, 100, 1e-3, 1e-6)
"""As written, as a percentage, in thousands and in millions."""
_CODE = re.compile(r"[a-z]{2}|[A-Z]{2,5}|(?i:true|false)")
"""Such as "fr", "EUR" and "AAPL", which a model knows without being told."""


def is_grounded(task: Task) -> bool:
    """The test is by words, so it also fails a value that needs knowledge, such as a capital."""
    calls = task.answer if isinstance(task.answer, list) else []
    said = " ".join(f"{m['content']} {m.get('tool_calls', '')}" for m in task.messages)
    words = stems(said)
    numbers = {float(digits) for digits in _NUMBER.findall(_THOUSANDS.sub("", said))}
    numbers.update(float(word) for word in words if word.isdecimal())
    numbers.update(at for at, name in enumerate(_SMALL_NUMBERS) if stems(name) <= words)

    def is_given(value: Any) -> bool:
        if isinstance(value, str):
            # Some languages have no spaces to tell words by.
            if _CODE.fullmatch(value) or (not value.isascii() and value in said):
                return True
            own = keywords(value)  # Half is enough, since a date or a place is often respelled.
            given = sum(
                float(word) in numbers if word.isdecimal() else word in words for word in own
            )
            return 2 * given >= len(own)
        return any(round(abs(value) * scale, 6) in numbers for scale in _SCALES)

    for call in filter(lambda one: isinstance(one, Expected), calls):
        if not all(
            map(is_given, _free_values(_needed(call), parameters_of(task.tools, call.name)))
        ):
            return False
    return True


def _needed(call: Expected) -> Mapping[str, Any]:
    if not isinstance(call, AcceptedCall):
        return call.arguments
    return {k: v for k, v in call.first().arguments.items() if OPTIONAL not in call.arguments[k]}


def _free_values(value: Any, schema: Any) -> Iterator[str | float]:
    """The texts and numbers that the schema does not offer itself."""
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _free_values(inner, (schema.get("properties") or {}).get(key))
    elif isinstance(value, list):
        for inner in value:
            yield from _free_values(inner, schema.get("items"))
    elif "enum" not in schema and value != schema.get("default"):
        yield from [value] if type(value) in (str, int, float) else ()
