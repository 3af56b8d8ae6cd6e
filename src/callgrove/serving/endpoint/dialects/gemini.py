"""Gemini's generateContent. Its keys may be in camel case or in snake case."""

from collections.abc import AsyncIterator
from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic.alias_generators import to_camel

from callgrove.chat.apis.gemini import Content, Object, Tools
from callgrove.chat.apis.parts import Json
from callgrove.serving.endpoint.dialects import parts
from callgrove.serving.endpoint.dialects.tools import BuiltIn, Function, offered
from callgrove.serving.endpoint.forms import Answer, AnswerStream, ChatRequest, Refused

_ANY_CASE = BeforeValidator(lambda word: str(word).lower())


class _Calling(Object):
    mode: Annotated[Literal["auto", "none", "any", "validated"], _ANY_CASE] = "auto"
    allowed_function_names: list[str] = Field(default_factory=list)


class _ToolConfig(Object):
    function_calling_config: _Calling = _Calling()


class _Thinking(Object):
    thinking_budget: parts.Budget | Literal[-1] = -1
    """-1 leaves it to the model."""
    thinking_level: str | None = None
    include_thoughts: bool = False


class _Generation(Object):
    max_output_tokens: parts.Tokens | None = None
    temperature: parts.Temperature | None = None
    top_p: parts.TopP | None = None
    top_k: parts.TopK | None = None
    seed: int | None = None
    stop_sequences: parts.Stops = Field(default_factory=list)
    candidate_count: parts.Samples = 1
    response_logprobs: bool = False
    response_modalities: list[Annotated[Literal["text"], _ANY_CASE]] = Field(default_factory=list)
    response_mime_type: Literal["text/plain", "application/json"] = "text/plain"
    response_schema: Json | None = None
    response_json_schema: Json | None = None
    thinking_config: _Thinking = _Thinking()
    refused = f"{parts.PENALTIES} logprobs speech_config response_format"

    def format(self) -> Json | None:
        schema = self.response_json_schema
        if schema and str(schema.get("type")).isupper():  # Gemini CLI mixes the two dialects.
            schema = _from_openapi(schema)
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


class Body(parts.RequestBody, Object):
    model: str = ""
    contents: list[Content] = Field(min_length=1)
    system_instruction: Content = Content()
    tools: list[Tools] = Field(default_factory=list)
    tool_config: _ToolConfig = _ToolConfig()
    generation_config: _Generation = _Generation()
    inert = "labels"
    refused = "cached_content"

    def ask(self) -> ChatRequest:
        settings, calling = self.generation_config, self.tool_config.function_calling_config
        mode, budget = calling.mode, settings.thinking_config.thinking_budget
        declared = (one for tools in self.tools for one in tools.functions())
        functions = [Function(**one, strict=mode == "validated") for one in declared]
        built_in = [BuiltIn(type=key) for tools in self.tools for key in tools.model_extra or ()]
        sampling = settings.model_dump(include={"temperature", "top_p", "top_k", "seed"})
        return ChatRequest(
            model=self.model,
            messages=parts.conversation(e for content in self.contents for e in content.entries()),
            instructions=self.system_instruction.text(),
            **offered(
                [*functions, *built_in],
                {"any": "required", "validated": "auto"}.get(mode, mode),
                calling.allowed_function_names,
                response_format=settings.format(),
                thinking_budget=None if budget < 0 else budget,
            ),
            sampling=sampling | {"max_tokens": settings.max_output_tokens},
            stop=settings.stop_sequences,
            n=settings.candidate_count,
            logprobs=settings.response_logprobs,
            sets_effort=bool(settings.thinking_config.thinking_level),
        )


class CountBody(Body):
    @model_validator(mode="wrap")
    @classmethod
    def _unwrapped(cls, given: Any, validate: Any) -> Any:
        """It has either `contents` or a whole request."""
        for key in ("generateContentRequest", "generate_content_request"):
            if isinstance(given, dict) and given.get(key):
                return validate(given[key])
        return validate(given)


def whole(body: Body, answer: Answer) -> Json:
    return _last(body, answer, answer.reply.content)


async def events(body: Body, stream: AnswerStream) -> AsyncIterator[str]:
    held = ""  # Clients drop a reply from their history if one of its chunks is empty.
    async for piece in stream.pieces():
        if held:
            yield parts.event(_chunk(body, stream.id, [_candidate(0, [{"text": held}])]))
        held = piece
    yield parts.event(_last(body, stream.answer, held))


def _chunk(body: Body, id: str, candidates: list[Json]) -> Json:
    return {"candidates": candidates, "modelVersion": body.model, "responseId": id}


def _candidate(index: int, content: list[Json]) -> Json:
    return {"index": index, "content": {"role": "model", "parts": content}}


def _last(body: Body, answer: Answer, unsent: str) -> Json:
    candidates = [
        _finished(body, index, one, one.reply.content if index else unsent)
        for index, one in enumerate(answer.choices)
    ]
    sampled = sum(one.reply_tokens for one in answer.choices)
    usage = {"promptTokenCount": answer.prompt_tokens, "candidatesTokenCount": sampled}
    usage["totalTokenCount"] = sum(usage.values())
    return _chunk(body, answer.id, candidates) | {"usageMetadata": usage}


def _finished(body: Body, index: int, answer: Answer, text: str) -> Json:
    calls: list[Json] = [
        {"functionCall": {"id": call.id, "name": call.name, "args": call.arguments}}
        for call in answer.reply.tool_calls
    ]
    content = [{"text": text}, *calls] if text or not calls else calls
    if answer.reply.reasoning and body.generation_config.thinking_config.include_thoughts:
        content.insert(0, {"text": answer.reply.reasoning, "thought": True})
    end: Json = {"finishReason": "MAX_TOKENS" if answer.cut_off and not calls else "STOP"}
    if answer.tokens:
        chosen = [{"token": one.text, "logProbability": one.logprob} for one in answer.tokens]
        end["logprobsResult"] = {"chosenCandidates": chosen}
        end["avgLogprobs"] = fmean(one.logprob for one in answer.tokens)
    return _candidate(index, content) | end
