"""Gemini's generateContent. Its keys may be in camel case or in snake case."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from callgrove.chat.apis.gemini import Content, Object, Tools
from callgrove.chat.apis.parts import Json
from callgrove.serving.endpoint.dialects import parts
from callgrove.serving.endpoint.dialects.parts import Function, Off
from callgrove.serving.endpoint.forms import Answer, AnswerStream, ChatRequest, Refused


class _Calling(Object):
    mode: Literal["AUTO", "NONE", "ANY", "auto", "none", "any"] = "AUTO"
    allowed_function_names: list[str] = Field(default_factory=list)


class _ToolConfig(Object):
    function_calling_config: _Calling = _Calling()


class _Thinking(Object):
    thinking_budget: parts.Budget | Literal[-1] = -1
    """-1 leaves it to the model."""
    include_thoughts: Literal[False] = False


class _Generation(Object):
    max_output_tokens: parts.Tokens | None = None
    temperature: parts.Temperature | None = None
    top_p: parts.TopP | None = None
    top_k: parts.TopK | None = None
    seed: int | None = None
    stop_sequences: parts.Stops = Field(default_factory=list)
    candidate_count: Literal[1] = 1
    presence_penalty: Off = 0
    frequency_penalty: Off = 0
    response_mime_type: Literal["text/plain", "application/json"] = "text/plain"
    response_schema: Json | None = None
    response_json_schema: Json | None = None
    thinking_config: _Thinking = _Thinking()

    def format(self) -> Json | None:
        schema = self.response_json_schema
        if self.response_schema is not None:
            schema = _from_openapi(self.response_schema)
        if self.response_mime_type == "application/json":
            return schema or {}
        if schema is not None:
            raise Refused(400, "A response's schema needs `responseMimeType` of application/json.")
        return None


def _from_openapi(schema: Any) -> Any:
    """Gemini's own dialect has types in capitals, counts as text, and keys in either case."""
    if not isinstance(schema, dict):
        return [_from_openapi(one) for one in schema] if isinstance(schema, list) else schema
    converted = {to_camel(key) if "_" in key else key: value for key, value in schema.items()}
    for key, value in converted.items():
        if key in ("items", "anyOf"):
            converted[key] = _from_openapi(value)
        elif key == "properties" and isinstance(value, dict):
            converted[key] = {name: _from_openapi(inner) for name, inner in value.items()}
        elif key == "type":
            converted[key] = str(value).lower()
        elif key.startswith(("min", "max")) and isinstance(value, str) and value.isdecimal():
            converted[key] = int(value)
    if converted.get("format") == "enum":
        del converted["format"]
    if "properties" in converted:  # It has no others.
        converted.setdefault("additionalProperties", False)
    return {"anyOf": [converted, {"type": "null"}]} if converted.pop("nullable", 0) else converted


class Body(parts.WithMedia, Object):
    model: str = ""
    contents: list[Content] = Field(min_length=1)
    system_instruction: Content = Content()
    tools: list[Tools] = Field(default_factory=list)
    tool_config: _ToolConfig = _ToolConfig()
    generation_config: _Generation = _Generation()
    labels: Any = None

    def ask(self) -> ChatRequest:
        settings, calling = self.generation_config, self.tool_config.function_calling_config
        mode, budget = calling.mode.lower(), settings.thinking_config.thinking_budget
        functions = [Function(**one) for tools in self.tools for one in tools.functions()]
        sampling = settings.model_dump(include={"temperature", "top_p", "top_k", "seed"})
        return ChatRequest(
            model=self.model,
            messages=parts.conversation(e for content in self.contents for e in content.entries()),
            instructions=self.system_instruction.text(),
            **parts.offered(
                functions,
                "required" if mode == "any" else mode,
                calling.allowed_function_names,
                response_format=settings.format(),
                thinking_budget=None if budget < 0 else budget,
            ),
            sampling=sampling | {"max_tokens": settings.max_output_tokens},
            stop=settings.stop_sequences,
        )


def whole(body: Body, answer: Answer) -> Json:
    return _last(body, answer, answer.reply.content)


async def events(body: Body, stream: AnswerStream) -> AsyncIterator[str]:
    held = ""  # Clients drop a reply from their history if one of its chunks is empty.
    async for piece in stream.pieces():
        if held:
            yield parts.event(_chunk(body, stream.id, [{"text": held}]))
        held = piece
    yield parts.event(_last(body, stream.answer, held))


def _chunk(body: Body, id: str, content: list[Json], **end: str) -> Json:
    candidate = {"index": 0, "content": {"role": "model", "parts": content}, **end}
    return {"candidates": [candidate], "modelVersion": body.model, "responseId": id}


def _last(body: Body, answer: Answer, text: str) -> Json:
    calls: list[Json] = [
        {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}}
        for call in answer.reply.tool_calls
    ]
    content = [{"text": text}, *calls] if text or not calls else calls
    reason = "MAX_TOKENS" if answer.cut_off and not calls else "STOP"
    usage = {"promptTokenCount": answer.prompt_tokens, "candidatesTokenCount": answer.reply_tokens}
    usage["totalTokenCount"] = sum(usage.values())
    return _chunk(body, answer.id, content, finishReason=reason) | {"usageMetadata": usage}
