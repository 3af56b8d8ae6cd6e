"""What the APIs' conversations have in common."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_snake

Json = dict[str, Any]


class Part(BaseModel):
    """A part of a conversation. Unknown keys, such as ids and cache hints, are ignored."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {key: value for key, value in given.items() if value is not None}


class Parameters(Part):
    """An object that takes any key, since clients add some every month."""

    model_config = ConfigDict(extra="allow")
    refused: ClassVar[str] = ""
    """The keys that would change the result, and that cannot be honoured."""
    inert: ClassVar[str] = ""
    """The keys that are known to have no bearing on the reply."""


def unread(value: object, place: str = "") -> Iterator[tuple[str, bool]]:
    """The place of each key of a request that nothing reads, and whether it must be refused."""
    if isinstance(value, list):
        for item in value:
            yield from unread(item, place)
    elif isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            yield from unread(getattr(value, name), f"{place}{field.alias or name}.")
    if isinstance(value, Parameters):
        for key, given in (value.model_extra or {}).items():
            name = to_snake(key[:100])
            is_refused = name in value.refused.split()
            if given if is_refused else name not in value.inert.split():
                yield place + key[:100], is_refused


class Words(Part):
    type: Literal["text", "input_text", "output_text"]
    text: str


def text_of(content: str | Sequence[Any]) -> str:
    """Text, or parts that each have a `text`."""
    if isinstance(content, str):
        return content
    parts: Sequence[Any] = content
    return "\n".join(part.text for part in parts)


def called(name: str, arguments: Any, id: str | None) -> Json:
    return {"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments, "id": id}]}


def thought(text: str) -> Json:
    return {"role": "assistant", "content": "", "reasoning_content": text}


def marked(content: str, *, is_error: bool) -> str:
    """Chat templates have no mark for a failed call, so the text must say it."""
    return f"Error: {content}" if is_error and "error" not in content[:40].lower() else content


def result(content: str, id: str | None, name: str | None = None) -> Json:
    return {"role": "tool", "content": content, "tool_call_id": id, "name": name}


def one_reply(entries: Iterable[Mapping[str, Any]], gap: str = "") -> Json:
    """Join the entries that APIs and datasets split a reply into: thinking, text and each call."""
    entries = list(entries)
    thoughts = filter(None, (entry.get("reasoning_content") for entry in entries))
    joined = {
        "content": gap.join(filter(None, (entry.get("content") for entry in entries))),
        "reasoning_content": "\n".join(thoughts),
        "tool_calls": [call for entry in entries for call in entry.get("tool_calls", ())],
    }
    return {key: value for entry in entries[::-1] for key, value in entry.items()} | joined


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
