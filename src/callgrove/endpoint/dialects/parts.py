"""What the dialects' requests have in common."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from callgrove.chat.messages import as_message
from callgrove.chat.tools import as_tool
from callgrove.endpoint.forms import Refused
from callgrove.records import Message

MAX_MESSAGES = 10_000
Json = dict[str, Any]
Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=0, le=2**31)]
Tokens = Annotated[int, Field(ge=1)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]
Off = Annotated[float, Field(ge=0, le=0)]
"""A penalty, which the samplers do not have."""


class Part(BaseModel):
    """Of a conversation. Clients add notes of their own, such as ids and hints for a cache."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, Mapping)
        return (
            {key: value for key, value in given.items() if value is not None}
            if is_object
            else given
        )


class Parameters(Part):
    """Any that is not listed would be ignored, and so is refused."""

    model_config = ConfigDict(extra="forbid")


class Words(Part):
    type: Literal["text", "input_text", "output_text"]
    text: str


class Plain(Parameters):
    type: Literal["text"] = "text"


class Function(Part):
    name: str
    description: str | None = None
    parameters: Json = Field(default_factory=dict)
    strict: bool = False


def text_of(content: str | Sequence[Words]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def offered(functions: Sequence[Function], *, allowed: bool) -> Json:
    """The fields of an `Ask` for these tools. A model that may call none is shown none."""
    shown = functions if allowed else ()
    tools = [as_tool(one.model_dump(exclude={"strict"})) for one in shown]
    return {"tools": tools, "strict": [one.name for one in shown if one.strict]}


def conversation(entries: Iterable[Json]) -> list[Message]:
    """Clients keep one reply as several entries: its text, each call, each streamed chunk."""
    entries = list(entries)
    if not 0 < len(entries) <= MAX_MESSAGES:
        raise Refused(400, f"There are {len(entries):,} messages. Send 1 to {MAX_MESSAGES:,}.")
    joined: list[Json] = []
    for role, run in groupby(entries, key=lambda entry: entry["role"]):
        same = list(run)
        if role == "assistant":
            content = "".join(entry.get("content", "") for entry in same)
            calls = [call for entry in same for call in entry.get("tool_calls", ())]
            same = [same[0] | {"content": content, "tool_calls": calls}]
        joined += same
    return list(map(as_message, joined))


def called(name: str, arguments: Any, id: str | None) -> Json:
    return {"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments, "id": id}]}


def result(content: str, id: str | None, name: str | None = None) -> Json:
    return {"role": "tool", "content": content, "tool_call_id": id, "name": name}


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def event(data: Json, *, named: bool = False) -> str:
    """A server-sent event. In ASCII, since some clients end a line at U+2028."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, default=str)}\n\n"
