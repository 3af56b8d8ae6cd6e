"""What the dialects' requests have in common."""

import asyncio
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, model_validator

from callgrove.chat.apis.media_tags import with_tags, without_tags
from callgrove.chat.apis.parts import Json, Parameters, Part, one_reply
from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.media import as_sent
from callgrove.chat.messages import as_message
from callgrove.chat.tools import as_tool
from callgrove.records import Message, images_in
from callgrove.serving.endpoint.forms import ChatRequest, Refused

MAX_MESSAGES = 10_000
Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=0, le=2**31)]
Tokens = Annotated[int, Field(ge=1)]
Budget = Annotated[int, Field(ge=0, le=2**20)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]
Off = Annotated[float, Field(ge=0, le=0)]
"""A penalty must be 0, since the samplers have none."""


class WithMedia(Parameters):
    """A request's body, whose messages may hold images and sounds."""

    _sources: list[Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _tagged(cls, given: Any, validate: Any) -> Any:
        sources: list[Any] = []
        body = validate(with_tags(given, sources) if isinstance(given, dict) else given)
        body._sources = sources
        return body

    async def with_media(self, request: ChatRequest) -> ChatRequest:
        """The translated request, with each file decoded and in its place."""
        if not self._sources:
            return request
        media = await asyncio.to_thread(list, map(as_sent, self._sources))
        messages = [without_tags(message, media) for message in request.messages]
        if len(images_in(m for m in messages if m["role"] != "assistant")) != len(media):
            raise Refused(400, "Send an image or a sound in a user's message or a tool's result.")
        return replace(request, messages=messages)


class NamedSchema(Parameters):
    json_schema: Json = Field(alias="schema", default_factory=dict)
    # The schema is always enforced, and the model is shown none of these.
    name: Any = None
    description: Any = None
    strict: Any = None


FormatType = Literal["text", "json_object", "json_schema"]


def schema_of(kind: FormatType, named: NamedSchema | None) -> Json | None:
    """What one of OpenAI's formats holds a reply to."""
    if (kind == "json_schema") != bool(named and "json_schema" in named.model_fields_set):
        raise Refused(400, "A format has a `schema` if its type is json_schema, and only then.")
    if named and kind == "json_schema":
        return named.json_schema
    return {"type": "object"} if kind == "json_object" else None


class Function(Part):
    name: str
    description: str | None = None
    parameters: Json = Field(default_factory=dict)
    strict: bool = False


def offered(
    functions: Sequence[Function], mode: str, names: Sequence[str] = (), **output: Any
) -> Json:
    """The fields of a `ChatRequest` for these tools, and for the other `OutputOptions`.

    `mode` is auto, none or required. If there are `names`, only those tools may be called. A model
    is not shown a tool that it can neither call nor be kept from calling.
    """
    if unknown := set(names) - {one.name for one in functions}:
        raise Refused(400, f"The tool choice names {min(unknown)!r:.100}, which is not offered.")
    is_forced = mode == "required"
    shown = [
        f for f in functions if is_forced or (mode == "auto" and f.name in (names or [f.name]))
    ]
    options = OutputOptions((list(names) or mode) if is_forced else None, **output)
    tools = [as_tool(one.model_dump(exclude={"strict"})) for one in shown]
    return {"tools": tools, "strict": [one.name for one in shown if one.strict], "output": options}


def without_prefill(messages: list[Message]) -> tuple[list[Message], str]:
    """Take the start of the reply from the last message."""
    *earlier, last = messages
    if (
        not earlier
        or last["role"] != "assistant"
        or last.keys() & {"tool_calls", "reasoning_content"}
    ):
        raise Refused(400, "To begin the reply, end with an assistant's message that is only text.")
    return earlier, last["content"]


def conversation(entries: Iterable[Json]) -> list[Message]:
    """Join each reply that a client keeps as several entries, such as its text and each call."""
    entries = list(entries)
    if not 0 < len(entries) <= MAX_MESSAGES:
        raise Refused(400, f"There are {len(entries):,} messages. Send 1 to {MAX_MESSAGES:,}.")
    joined: list[Json] = []
    for role, run in groupby(entries, key=lambda entry: entry["role"]):
        same = list(run)
        joined += [one_reply(same)] if role == "assistant" else same
    return list(map(as_message, joined))


def event(data: Json, *, named: bool = False) -> str:
    """A server-sent event. In ASCII, since some clients end a line at U+2028."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, default=str)}\n\n"
