"""OpenAI's Chat Completions."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from callgrove.chat.apis.parts import Json, Parameters, Part, Words, compact, text_of
from callgrove.records import ToolCall
from callgrove.serving.endpoint.dialects import parts
from callgrove.serving.endpoint.dialects.parts import Function, Off, event
from callgrove.serving.endpoint.forms import Answer, AnswerStream, ChatRequest, Refused


class _Called(Part):
    name: str
    arguments: str | Json = ""


class _Call(Part):
    id: str | None = None
    function: _Called


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Words] = ""
    reasoning_content: str = ""
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None
    function_call: None = None
    """The old form of a call, which must not be dropped in silence."""


class _Tool(Part):
    type: Literal["function"]
    function: Function


class _Name(Parameters):
    name: str


class _Named(Parameters):
    type: Literal["function"]
    function: _Name


class _Among(Parameters):
    mode: Literal["auto", "required"]
    tools: list[_Named] = Field(min_length=1)


class _Allowed(Parameters):
    type: Literal["allowed_tools"]
    allowed_tools: _Among


class _Format(Parameters):
    type: parts.FormatType = "text"
    json_schema: parts.NamedSchema | None = None


class _StreamOptions(Parameters):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class OpenAiBody(parts.WithMedia):
    """What this API and Responses both take."""

    model: str = ""
    parallel_tool_calls: bool = True
    thinking_token_budget: parts.Budget | None = None
    """OpenAI has no such field. This is vLLM's."""
    temperature: parts.Temperature | None = None
    top_p: parts.TopP | None = None
    stream: bool = False
    # These have no bearing on the reply.
    user: Any = None
    metadata: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None


class Body(OpenAiBody):
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Named | _Allowed = "auto"
    max_tokens: parts.Tokens | None = None
    max_completion_tokens: parts.Tokens | None = None
    top_k: parts.TopK | None = None
    seed: int | None = None
    stop: Annotated[
        parts.Stops, BeforeValidator(lambda one: [one] if isinstance(one, str) else one)
    ] = Field(default_factory=list)
    stream_options: _StreamOptions = _StreamOptions()
    n: Literal[1] = 1
    presence_penalty: Off = 0
    frequency_penalty: Off = 0
    logprobs: Literal[False] = False
    logit_bias: Json = Field(default_factory=dict, max_length=0)
    response_format: _Format = _Format()
    continue_final_message: bool = False
    """The last message is the reply's start. This field and the next are vLLM's."""
    add_generation_prompt: bool | None = None
    verbosity: Literal["low", "medium"] = "medium"
    reasoning_effort: Literal["none", "low"] | None = None
    store: Any = None  # This has no bearing on the reply.

    def ask(self) -> ChatRequest:
        sampling = self.model_dump(include={"temperature", "top_p", "top_k", "seed"})
        entries = (m.model_dump() | {"content": text_of(m.content)} for m in self.messages)
        messages, prefill = parts.conversation(entries), ""
        if self.add_generation_prompt == self.continue_final_message:
            raise Refused(
                400, "`add_generation_prompt` is false with `continue_final_message` only."
            )
        if self.continue_final_message:
            messages, prefill = parts.without_prefill(messages)
        return ChatRequest(
            model=self.model,
            messages=messages,
            **parts.offered(
                [tool.function for tool in self.tools],
                *self._choice(),
                one_call=not self.parallel_tool_calls or isinstance(self.tool_choice, _Named),
                response_format=parts.schema_of(
                    self.response_format.type, self.response_format.json_schema
                ),
                prefill=prefill,
                thinking_budget=self.thinking_token_budget,
            ),
            sampling=sampling | {"max_tokens": self.max_completion_tokens or self.max_tokens},
            stop=self.stop,
            brevity=self.verbosity == "low" or bool(self.reasoning_effort),
        )

    def _choice(self) -> tuple[str, list[str]]:
        if isinstance(choice := self.tool_choice, _Allowed):
            among = choice.allowed_tools
            return among.mode, [tool.function.name for tool in among.tools]
        return (choice, []) if isinstance(choice, str) else ("required", [choice.function.name])


def whole(body: Body, answer: Answer) -> Json:
    reply = answer.reply
    message: Json = {"role": "assistant", "content": reply.content, "refusal": None}
    finish = "length" if answer.cut_off else "stop"
    if reply.tool_calls:
        message["content"] = reply.content or None
        message["tool_calls"] = list(map(_call, reply.tool_calls))
        finish = "tool_calls"
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish}
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.reply_tokens}
    usage["total_tokens"] = sum(usage.values())
    return _head(body, answer.id, "chat.completion") | {"choices": [choice], "usage": usage}


async def events(body: Body, stream: AnswerStream) -> AsyncIterator[str]:
    head = _head(body, stream.id, "chat.completion.chunk")

    def chunk(delta: Json, finish: str | None = None) -> str:
        return event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    yield chunk({"role": "assistant", "content": ""})
    if stream.known and stream.known.reply.reasoning:
        yield chunk({"reasoning_content": stream.known.reply.reasoning})
    async for piece in stream.pieces():
        yield chunk({"content": piece})
    for index, call in enumerate(stream.answer.reply.tool_calls):
        yield chunk({"tool_calls": [{"index": index, **_call(call)}]})
    response = whole(body, stream.answer)
    yield chunk({}, response["choices"][0]["finish_reason"])
    if body.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": response["usage"]})
    yield "data: [DONE]\n\n"


def _head(body: Body, id: str, kind: str) -> Json:
    created = int(time.time())
    return {"id": f"chatcmpl-{id}", "object": kind, "created": created, "model": body.model}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": compact(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}
