"""OpenAI's Chat Completions."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from callgrove.chat.apis.parts import Json, Parameters, Part, Words, compact, marked, text_of
from callgrove.records import ToolCall
from callgrove.serving.endpoint.dialects import parts
from callgrove.serving.endpoint.dialects.parts import event
from callgrove.serving.endpoint.dialects.tools import BuiltIn, Custom, Function, by_type, offered
from callgrove.serving.endpoint.forms import Answer, AnswerStream, ChatRequest, Refused


class _Called(Part):
    name: str
    arguments: str | Json = ""
    input: None = None


class _Written(Part):
    name: str
    input: str


class _Call(Part):
    id: str | None = None
    function: _Called | _Written = Field(validation_alias=AliasChoices("function", "custom"))

    def entry(self) -> Json:
        made = self.function
        arguments = {"input": made.input} if isinstance(made, _Written) else made.arguments
        return {"id": self.id, "name": made.name, "arguments": arguments}


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Words] = ""
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[_Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None
    is_error: bool = False
    function_call: None = None
    """The old form of a call, which must not be dropped in silence."""

    def entry(self) -> Json:
        content = marked(text_of(self.content), is_error=self.is_error)
        calls = [call.entry() for call in self.tool_calls]
        return self.model_dump(exclude={"is_error"}) | {"content": content, "tool_calls": calls}


class _Function(Part):
    tool: Function = Field(alias="function")


class _Custom(Part):
    tool: Custom = Field(alias="custom")


_Tool: Any = by_type(function=_Function, custom=_Custom)


class _Name(Parameters):
    name: str


class _Named(Parameters):
    type: Literal["function", "custom"]
    function: _Name = Field(validation_alias=AliasChoices("function", "custom"))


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
    inert = "include_obfuscation"


class OpenAiBody(parts.RequestBody):
    """What this API and Responses both take."""

    model: str = ""
    parallel_tool_calls: bool = True
    thinking_token_budget: parts.Budget | None = None
    """OpenAI has no such field. This one and the next two are vLLM's."""
    chat_template_kwargs: Json = Field(default_factory=dict, max_length=64)
    repetition_penalty: Annotated[float, Field(ge=1, le=1)] = 1
    temperature: parts.Temperature | None = None
    top_p: parts.TopP | None = None
    stream: bool = False
    inert = """user metadata client_metadata store service_tier safety_identifier stream_options
    prompt_cache_key prompt_cache_options prompt_cache_retention prediction"""
    refused = f"""{parts.PENALTIES} logit_bias top_logprobs functions function_call audio
    web_search_options background conversation prompt min_p min_tokens ignore_eos best_of
    use_beam_search bad_words allowed_token_ids stop_token_ids chat_template documents grammar
    structured_outputs guided_json guided_regex guided_choice guided_grammar"""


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
    n: parts.Samples = 1
    logprobs: bool = False
    modalities: list[Literal["text"]] = Field(default_factory=list)
    response_format: _Format = _Format()
    continue_final_message: bool = False
    """The last message is the reply's start. This field and the next are vLLM's."""
    add_generation_prompt: bool | None = None
    verbosity: str = "medium"
    reasoning_effort: str | None = None

    def definitions(self) -> list[Function | Custom | BuiltIn]:
        return [one if isinstance(one, BuiltIn) else one.tool for one in self.tools]

    def ask(self) -> ChatRequest:
        sampling = self.model_dump(include={"temperature", "top_p", "top_k", "seed"})
        messages, prefill = parts.conversation(one.entry() for one in self.messages), ""
        if self.add_generation_prompt == self.continue_final_message:
            raise Refused(
                400, "`add_generation_prompt` is false with `continue_final_message` only."
            )
        if self.continue_final_message:
            messages, prefill = parts.without_prefill(messages)
        return ChatRequest(
            model=self.model,
            messages=messages,
            **offered(
                self.definitions(),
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
            n=self.n,
            logprobs=self.logprobs,
            template_options=self.chat_template_kwargs,
            sets_effort=self.verbosity != "medium" or bool(self.reasoning_effort),
        )

    def _choice(self) -> tuple[str, list[str]]:
        if isinstance(choice := self.tool_choice, _Allowed):
            among = choice.allowed_tools
            return among.mode, [tool.function.name for tool in among.tools]
        return (choice, []) if isinstance(choice, str) else ("required", [choice.function.name])


def whole(body: Body, answer: Answer) -> Json:
    choices = [_choice(body, one) | {"index": at} for at, one in enumerate(answer.choices)]
    sampled = sum(one.reply_tokens for one in answer.choices)
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": sampled}
    usage["total_tokens"] = sum(usage.values())
    return _head(body, answer.id, "chat.completion") | {"choices": choices, "usage": usage}


async def events(body: Body, stream: AnswerStream) -> AsyncIterator[str]:
    head = _head(body, stream.id, "chat.completion.chunk")

    def chunk(index: int, delta: Json, **end: Any) -> str:
        choice = {"index": index, "delta": delta, "finish_reason": None, **end}
        return event(head | {"choices": [choice]})

    for index in range(body.n):
        yield chunk(index, {"role": "assistant", "content": ""})
    for index, one in enumerate(stream.known.choices if stream.known else ()):
        if one.reply.reasoning:
            yield chunk(index, _reasoning(one))
    async for piece in stream.pieces():
        yield chunk(0, {"content": piece})
    response = whole(body, stream.answer)
    for index, choice in enumerate(response["choices"]):
        if index and (content := choice["message"]["content"]):
            yield chunk(index, {"content": content})
        for place, call in enumerate(choice["message"].get("tool_calls", ())):
            yield chunk(index, {"tool_calls": [{"index": place, **call}]})
        yield chunk(index, {}, finish_reason=choice["finish_reason"], logprobs=choice["logprobs"])
    if body.stream_options.include_usage:
        yield event(head | {"choices": [], "usage": response["usage"]})
    yield "data: [DONE]\n\n"


def logprobs(answer: Answer) -> list[Json]:
    return [
        {"token": one.text, "bytes": list(one.spelling), "logprob": one.logprob, "top_logprobs": []}
        for one in answer.tokens
    ]


def _choice(body: Body, answer: Answer) -> Json:
    reply = answer.reply
    message: Json = {"role": "assistant", "content": reply.content, "refusal": None}
    finish = "length" if answer.cut_off else "stop"
    if reply.tool_calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [_call(body, call) for call in reply.tool_calls]
        finish = "tool_calls"
    scored = {"content": logprobs(answer), "refusal": None} if body.logprobs else None
    return {"message": message | _reasoning(answer), "logprobs": scored, "finish_reason": finish}


def _reasoning(answer: Answer) -> Json:
    """Clients read it under DeepSeek's name or under vLLM's."""
    thought = answer.reply.reasoning
    return {"reasoning_content": thought, "reasoning": thought} if thought else {}


def _head(body: Body, id: str, kind: str) -> Json:
    created = int(time.time())
    return {"id": f"chatcmpl-{id}", "object": kind, "created": created, "model": body.model}


def _call(body: Body, call: ToolCall) -> Json:
    if any(isinstance(tool, Custom) and tool.name == call.name for tool in body.definitions()):
        written = {"name": call.name, "input": call.arguments["input"]}
        return {"id": call.id, "type": "custom", "custom": written}
    function = {"name": call.name, "arguments": compact(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}
