"""What the dialects' requests have in common."""

import asyncio
import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby, islice
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from callgrove.chat.apis.media_tags import with_tags, without_tags
from callgrove.chat.apis.parts import Json, Parameters, one_reply, unread
from callgrove.chat.media import as_sent
from callgrove.chat.messages import as_message
from callgrove.records import Message, images_in
from callgrove.serving.endpoint.forms import ChatRequest, Refused

MAX_MESSAGES = 10_000
Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=-1, le=2**31), AfterValidator(lambda k: max(k, 0))]
"""vLLM turns it off with -1."""
Tokens = Annotated[int, Field(ge=1)]
Samples = Annotated[int, Field(ge=1, le=128)]
Budget = Annotated[int, Field(ge=0, le=2**20)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]
PENALTIES = "presence_penalty frequency_penalty"
"""The samplers have none."""


class RequestBody(Parameters):
    """A request's body, whose messages may hold images and sounds."""

    _sources: list[Any] = PrivateAttr()
    _sent: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _tagged(cls, given: Any, validate: Any) -> Any:
        sources: list[Any] = []
        body = validate(with_tags(given, sources) if isinstance(given, dict) else given)
        body._sources, body._sent = sources, given
        return body

    def sent(self, key: str) -> Any:
        """A field just as the client wrote it."""
        return self._sent.get(key)

    def ask(self) -> ChatRequest:
        """Each dialect's own translation."""
        raise NotImplementedError

    async def translated(self) -> ChatRequest:
        """The request, with each file decoded and in its place."""
        keys = dict(unread(self))
        if refused := [f"`{key}`" for key, is_refused in keys.items() if is_refused]:
            raise Refused(400, f"{', '.join(refused[:4])} cannot be honoured here. Leave it out.")
        request = self.ask()
        unknown = (f"The field `{key}` of a request has no effect here." for key in keys)
        request = replace(request, notices=[*request.notices, *islice(unknown, 32)])
        if not self._sources:
            return request
        media = await asyncio.to_thread(list, map(as_sent, self._sources))
        messages = [without_tags(message, media) for message in request.messages]
        if len(images_in(m for m in messages if m["role"] != "assistant")) != len(media):
            raise Refused(400, "Send an image or a sound in a user's message or a tool's result.")
        return replace(request, messages=messages)


class NamedSchema(Parameters):
    json_schema: Json = Field(alias="schema", default_factory=dict)
    inert = "name description strict"  # The schema is always enforced, and is not shown.


FormatType = Literal["text", "json_object", "json_schema"]


def schema_of(kind: FormatType, named: NamedSchema | None) -> Json | None:
    """What one of OpenAI's formats holds a reply to."""
    if (kind == "json_schema") != bool(named and "json_schema" in named.model_fields_set):
        raise Refused(400, "A format has a `schema` if its type is json_schema, and only then.")
    if named and kind == "json_schema":
        return named.json_schema
    return {"type": "object"} if kind == "json_object" else None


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
