"""Anthropic's Messages."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import Field

from callgrove.chat.apis.anthropic import Message
from callgrove.chat.apis.parts import Json, Parameters, Words, compact, text_of
from callgrove.serving.endpoint.dialects import parts
from callgrove.serving.endpoint.dialects.parts import Function
from callgrove.serving.endpoint.forms import Answer, AnswerStream, ChatRequest, Refused


class _Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: Json = Field(alias="input_schema")


class _Choice(Parameters):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Parameters):
    type: Literal["disabled", "enabled"] = "disabled"
    budget_tokens: parts.Budget | None = None


class _Format(Parameters):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _Output(Parameters):
    format: _Format | None = None


class Body(parts.WithMedia):
    model: str = ""
    messages: list[Message] = Field(min_length=1)
    system: str | list[Words] = ""
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _Choice = _Choice()
    max_tokens: parts.Tokens | None = None
    temperature: parts.Temperature | None = None
    top_p: parts.TopP | None = None
    top_k: parts.TopK | None = None
    stop_sequences: parts.Stops = Field(default_factory=list)
    stream: bool = False
    thinking: _Thinking = _Thinking()
    output_config: _Output = _Output()
    # These have no bearing on the reply.
    metadata: Any = None
    service_tier: Any = None
    cache_control: Any = None

    def ask(self) -> ChatRequest:
        choice, thinking, form = self.tool_choice, self.thinking, self.output_config.format
        if (choice.type == "tool") != (choice.name is not None):
            raise Refused(400, "`tool_choice` has a `name` if its type is tool, and only then.")
        if (thinking.type == "enabled") != (thinking.budget_tokens is not None):
            raise Refused(400, "`thinking` has `budget_tokens` if it is enabled, and only then.")
        messages = parts.conversation(e for message in self.messages for e in message.entries())
        prefill = ""
        if self.messages[-1].role == "assistant":
            messages, prefill = parts.without_prefill(messages)
        return ChatRequest(
            model=self.model,
            messages=messages,
            instructions=text_of(self.system),
            **parts.offered(
                self.tools,
                "required" if choice.type in ("any", "tool") else choice.type,
                [] if choice.name is None else [choice.name],
                one_call=choice.disable_parallel_tool_use or choice.type == "tool",
                response_format=form.json_schema if form else None,
                prefill=prefill,
                thinking_budget=thinking.budget_tokens,
            ),
            sampling=self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}),
            stop=self.stop_sequences,
        )


def whole(body: Body, answer: Answer) -> Json:
    text = answer.reply.content
    calls: list[Json] = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in answer.reply.tool_calls
    ]
    reasons = {"tool_use": calls, "stop_sequence": answer.stopped_by, "max_tokens": answer.cut_off}
    return _head(body, answer.id) | {
        "content": [{"type": "text", "text": text}, *calls] if text else calls,
        "stop_reason": next((name for name, holds in reasons.items() if holds), "end_turn"),
        "stop_sequence": answer.stopped_by,
        "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": answer.reply_tokens},
    }


async def events(body: Body, stream: AnswerStream) -> AsyncIterator[str]:
    def event(kind: str, **data: Any) -> str:
        return parts.event({"type": kind, **data}, named=True)

    # The last event has the counts in any case.
    usage = {"input_tokens": stream.known.prompt_tokens if stream.known else 0, "output_tokens": 0}
    yield event("message_start", message=_head(body, stream.id) | {"usage": usage})
    spoke = False
    async for piece in stream.pieces():
        if not spoke:
            yield event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        spoke = True
        yield event("content_block_delta", index=0, delta={"type": "text_delta", "text": piece})
    if spoke:
        yield event("content_block_stop", index=0)
    message = whole(body, stream.answer)
    calls = [block for block in message["content"] if block["type"] == "tool_use"]
    for index, call in enumerate(calls, 1 if spoke else 0):
        delta = {"type": "input_json_delta", "partial_json": compact(call["input"])}
        yield event("content_block_start", index=index, content_block=call | {"input": {}})
        yield event("content_block_delta", index=index, delta=delta)
        yield event("content_block_stop", index=index)
    end = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    yield event("message_delta", delta=end, usage=message["usage"])
    yield event("message_stop")


def _head(body: Body, id: str) -> Json:
    head = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": body.model}
    return head | {"content": [], "stop_reason": None, "stop_sequence": None}
