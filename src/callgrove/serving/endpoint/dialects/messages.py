"""Anthropic's Messages."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import Field

from callgrove.chat.apis.anthropic import Message
from callgrove.chat.apis.parts import Json, Parameters, Words, compact, text_of
from callgrove.serving.endpoint.dialects import parts
from callgrove.serving.endpoint.dialects.tools import Function, by_type, offered
from callgrove.serving.endpoint.forms import Answer, AnswerStream, ChatRequest, Refused

_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first block. It differs with the task, so it would end the shared prefix there."""


class _Function(Function):
    parameters: Json = Field(alias="input_schema")


_Tool: Any = by_type(custom=_Function)


class _Choice(Parameters):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Parameters):
    type: str = "disabled"
    budget_tokens: parts.Budget | None = None
    inert = "display"


class _Format(Parameters):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _Output(Parameters):
    format: _Format | None = None
    effort: str | None = None


class Body(parts.RequestBody):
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
    output_format: _Format | None = None
    """The name that `output_config.format` had in beta."""
    chat_template_kwargs: Json = Field(default_factory=dict, max_length=64)
    inert = "metadata service_tier cache_control inference_geo speed"
    refused = "mcp_servers container thread resumption"

    def ask(self) -> ChatRequest:
        choice, thinking = self.tool_choice, self.thinking
        form = self.output_config.format or self.output_format
        if (choice.type == "tool") != (choice.name is not None):
            raise Refused(400, "`tool_choice` has a `name` if its type is tool, and only then.")
        if (thinking.type == "enabled") != (thinking.budget_tokens is not None):
            raise Refused(400, "`thinking` has `budget_tokens` if it is enabled, and only then.")
        messages = parts.conversation(e for message in self.messages for e in message.entries())
        prefill = ""
        if self.messages[-1].role == "assistant":
            messages, prefill = parts.without_prefill(messages)
        system = self.system
        if isinstance(system, list):
            system = [block for block in system if not block.text.startswith(_BILLING)]
        return ChatRequest(
            model=self.model,
            messages=messages,
            instructions=text_of(system),
            **offered(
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
            template_options=self.chat_template_kwargs,
            sets_effort=bool(self.output_config.effort),
        )


def whole(body: Body, answer: Answer) -> Json:
    said = [{"type": "text", "text": answer.reply.content}] if answer.reply.content else []
    calls: list[Json] = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in answer.reply.tool_calls
    ]
    reasons = {"tool_use": calls, "stop_sequence": answer.stopped_by, "max_tokens": answer.cut_off}
    return _head(body, answer.id) | {
        "content": [*_thinking(body, answer), *said, *calls],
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
    at, spoke = 0, False
    for block in _thinking(body, stream.known) if stream.known else ():
        empty = block | {"thinking": "", "signature": ""}
        yield event("content_block_start", index=at, content_block=empty)
        for key in ("thinking", "signature"):
            delta = {"type": f"{key}_delta", key: block[key]}
            yield event("content_block_delta", index=at, delta=delta)
        yield event("content_block_stop", index=at)
        at += 1
    async for piece in stream.pieces():
        if not spoke:
            yield event("content_block_start", index=at, content_block={"type": "text", "text": ""})
        spoke = True
        yield event("content_block_delta", index=at, delta={"type": "text_delta", "text": piece})
    if spoke:
        yield event("content_block_stop", index=at)
    message = whole(body, stream.answer)
    calls = [block for block in message["content"] if block["type"] == "tool_use"]
    for index, call in enumerate(calls, at + 1 if spoke else at):
        delta = {"type": "input_json_delta", "partial_json": compact(call["input"])}
        yield event("content_block_start", index=index, content_block=call | {"input": {}})
        yield event("content_block_delta", index=index, delta=delta)
        yield event("content_block_stop", index=index)
    end = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    yield event("message_delta", delta=end, usage=message["usage"])
    yield event("message_stop")


def _thinking(body: Body, answer: Answer) -> list[Json]:
    """A client that asked for none may take the first block for the text."""
    if body.thinking.type == "disabled" or not answer.reply.reasoning:
        return []
    return [{"type": "thinking", "thinking": answer.reply.reasoning, "signature": answer.id}]


def _head(body: Body, id: str) -> Json:
    head = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": body.model}
    return head | {"content": [], "stop_reason": None, "stop_sequence": None}
