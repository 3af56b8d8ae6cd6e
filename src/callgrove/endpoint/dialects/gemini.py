"""Gemini's generateContent. Its keys may be in camel case or in snake case."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from callgrove.endpoint.dialects import parts
from callgrove.endpoint.dialects.parts import Function, Json, Off, Parameters
from callgrove.endpoint.forms import Answer, Ask, Refused
from callgrove.endpoint.live import Live

_ERRORS = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
}


class _Object(Parameters):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class _Call(_Object):
    id: str | None = None
    name: str
    args: Json = Field(default_factory=dict)


class _Result(_Object):
    id: str | None = None
    name: str
    response: Json = Field(default_factory=dict)

    def text(self) -> str:
        """A result must be an object, so clients wrap any other."""
        wrapped = list(self.response) in (["result"], ["output"])
        value = next(iter(self.response.values())) if wrapped else self.response
        return value if isinstance(value, str) else parts.compact(value)


class _Part(_Object):
    text: str | None = None
    function_call: _Call | None = None
    function_response: _Result | None = None
    thought_signature: Any = None


class _Content(_Object):
    role: Literal["user", "model", "tool", "function", "system"] = "user"
    parts: list[_Part] = Field(default_factory=list)

    def text(self) -> str:
        gap = "" if self.role == "model" else "\n"
        return gap.join(part.text for part in self.parts if part.text)

    def entries(self) -> Iterator[Json]:
        for part in self.parts:
            if result := part.function_response:
                yield parts.result(result.text(), result.id, result.name)
            if call := part.function_call:
                yield parts.called(call.name, call.args, call.id)
        if any(part.text is not None for part in self.parts):
            yield {"role": "assistant" if self.role == "model" else "user", "content": self.text()}


class _Declaration(_Object):
    name: str
    description: str | None = None
    parameters: Json = Field(default_factory=dict)
    parameters_json_schema: Json = Field(default_factory=dict)
    response: Any = None
    response_json_schema: Any = None

    def function(self) -> Function:
        schema = self.parameters_json_schema or self.parameters
        return Function(name=self.name, description=self.description, parameters=schema)


class _Tools(_Object):
    function_declarations: list[_Declaration] = Field(default_factory=list)


class _Calling(_Object):
    mode: Literal["AUTO", "NONE", "auto", "none"] = "AUTO"


class _ToolConfig(_Object):
    function_calling_config: _Calling = _Calling()


class _Generation(_Object):
    max_output_tokens: parts.Tokens | None = None
    temperature: parts.Temperature | None = None
    top_p: parts.TopP | None = None
    top_k: parts.TopK | None = None
    seed: int | None = None
    stop_sequences: parts.Stops = Field(default_factory=list)
    candidate_count: Literal[1] = 1
    presence_penalty: Off = 0
    frequency_penalty: Off = 0
    response_mime_type: Literal["text/plain"] = "text/plain"


class Body(_Object):
    model: str = ""
    contents: list[_Content] = Field(min_length=1)
    system_instruction: _Content = _Content()
    tools: list[_Tools] = Field(default_factory=list)
    tool_config: _ToolConfig = _ToolConfig()
    generation_config: _Generation = _Generation()
    labels: Any = None

    def ask(self) -> Ask:
        settings, mode = self.generation_config, self.tool_config.function_calling_config.mode
        functions = [one.function() for tools in self.tools for one in tools.function_declarations]
        sampling = settings.model_dump(include={"temperature", "top_p", "top_k", "seed"})
        return Ask(
            model=self.model,
            messages=parts.conversation(e for content in self.contents for e in content.entries()),
            instructions=self.system_instruction.text(),
            **parts.offered(functions, allowed=mode.upper() == "AUTO"),
            sampling=sampling | {"max_tokens": settings.max_output_tokens},
            stop=settings.stop_sequences,
        )


def whole(body: Body, answer: Answer) -> Json:
    return _last(body, answer, answer.reply.content)


async def events(body: Body, live: Live) -> AsyncIterator[str]:
    id = live.id
    held = ""  # Clients drop a reply from their history if one of its chunks is empty.
    async for piece in live.pieces():
        if held:
            yield parts.event(_chunk(body, id, [{"text": held}]))
        held = piece
    yield parts.event(_last(body, live.answer, held))


def error(refusal: Refused) -> Json:
    usual = "UNAVAILABLE" if refusal.status >= 500 else "INVALID_ARGUMENT"
    status = _ERRORS.get(refusal.status, usual)
    return {"error": {"code": refusal.status, "message": str(refusal), "status": status}}


def _chunk(body: Body, id: str, said: list[Json], **end: str) -> Json:
    candidate = {"index": 0, "content": {"role": "model", "parts": said}, **end}
    return {"candidates": [candidate], "modelVersion": body.model, "responseId": id}


def _last(body: Body, answer: Answer, text: str) -> Json:
    calls: list[Json] = [
        {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}}
        for call in answer.reply.tool_calls
    ]
    said = [*[{"text": text}] * bool(text or not calls), *calls]
    reason = "MAX_TOKENS" if answer.cut_off and not calls else "STOP"
    usage = {"promptTokenCount": answer.prompt_tokens, "candidatesTokenCount": answer.reply_tokens}
    usage["totalTokenCount"] = sum(usage.values())
    return _chunk(body, answer.id, said, finishReason=reason) | {"usageMetadata": usage}
