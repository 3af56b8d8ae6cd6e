"""OpenAI's Responses."""

import time
from collections.abc import AsyncIterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from callgrove.chat.apis.parts import Json, Parameters, compact
from callgrove.chat.apis.responses import Item
from callgrove.serving.endpoint.dialects import chat, parts
from callgrove.serving.endpoint.dialects.parts import Function
from callgrove.serving.endpoint.forms import Answer, AnswerStream, ChatRequest


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Tool(Function):
    type: Literal["function"]


class _Named(Parameters):
    type: Literal["function"]
    name: str


class _Allowed(Parameters):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_Named] = Field(min_length=1)


class _Format(parts.NamedSchema):
    type: parts.FormatType = "text"


class _Text(Parameters):
    format: _Format = _Format()
    verbosity: Literal["low", "medium"] = "medium"


class _Reasoning(Parameters):
    effort: Literal["none", "low"] | None = None


class Body(chat.OpenAiBody):
    input: Annotated[list[Item], BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Named | _Allowed = "auto"
    max_output_tokens: parts.Tokens | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    include: list[Literal["reasoning.encrypted_content"]] = Field(default_factory=list)
    """An answer has no item of reasoning, so this asks for nothing."""

    def ask(self) -> ChatRequest:
        sampling = self.model_dump(include={"temperature", "top_p"})
        return ChatRequest(
            model=self.model,
            messages=parts.conversation(e for item in self.input for e in item.entries()),
            **parts.offered(
                self.tools,
                *self._choice(),
                one_call=not self.parallel_tool_calls or isinstance(self.tool_choice, _Named),
                response_format=parts.schema_of(self.text.format.type, self.text.format),
                thinking_budget=self.thinking_token_budget,
            ),
            sampling=sampling | {"max_tokens": self.max_output_tokens},
            brevity=self.text.verbosity == "low" or bool(self.reasoning.effort),
            previous=self.previous_response_id and self.previous_response_id.removeprefix("resp_"),
            instructions=self.instructions,
            keep=self.store,
        )

    def _choice(self) -> tuple[str, list[str]]:
        if isinstance(choice := self.tool_choice, _Allowed):
            return choice.mode, [tool.name for tool in choice.tools]
        return (choice, []) if isinstance(choice, str) else ("required", [choice.name])


def whole(body: Body, answer: Answer) -> Json:
    output = _calls(answer)
    cut_off = answer.cut_off and not output
    if _has_message(answer):
        output.insert(0, _message(answer.id, answer.reply.content))
    usage = {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.reply_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": answer.prompt_tokens + answer.reply_tokens,
    }
    return _head(body, answer.id) | {
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "output": output,
        "usage": usage,
    }


async def events(body: Body, stream: AnswerStream) -> AsyncIterator[str]:
    numbers = count()

    def event(kind: str, **data: Any) -> str:
        head = {"type": f"response.{kind}", "sequence_number": next(numbers)}
        return parts.event(head | data, named=True)

    for kind in ("created", "in_progress"):
        yield event(kind, response=_head(body, stream.id))
    if has_message := not stream.known or _has_message(stream.known):
        empty = _message(stream.id, "")
        at: Json = {"item_id": empty["id"], "output_index": 0, "content_index": 0}
        opened = empty | {"content": [], "status": "in_progress"}
        yield event("output_item.added", output_index=0, item=opened)
        yield event("content_part.added", **at, part=empty["content"][0])
        async for piece in stream.pieces():
            yield event("output_text.delta", **at, delta=piece, logprobs=[])
        item = _message(stream.id, stream.answer.reply.content)
        yield event("output_text.done", **at, text=stream.answer.reply.content, logprobs=[])
        yield event("content_part.done", **at, part=item["content"][0])
        yield event("output_item.done", output_index=0, item=item)
    for index, call in enumerate(_calls(stream.answer), 1 if has_message else 0):
        at = {"item_id": call["id"], "output_index": index}
        opened = call | {"arguments": "", "status": "in_progress"}
        yield event("output_item.added", output_index=index, item=opened)
        yield event("function_call_arguments.delta", **at, delta=call["arguments"])
        made = {"name": call["name"], "arguments": call["arguments"]}
        yield event("function_call_arguments.done", **at, **made)
        yield event("output_item.done", output_index=index, item=call)
    response = whole(body, stream.answer)
    yield event(response["status"], response=response)


def _head(body: Body, id: str) -> Json:
    echoed = {"model", "instructions", "previous_response_id", "tools", "tool_choice"}
    return body.model_dump(include=echoed | {"parallel_tool_calls"}) | {
        "id": f"resp_{id}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "error": None,
        "output": [],
    }


def _has_message(answer: Answer) -> bool:
    return bool(answer.reply.content or not answer.reply.tool_calls)


def _message(id: str, text: str) -> Json:
    head = {"id": f"msg_{id}", "type": "message", "role": "assistant", "status": "completed"}
    return head | {"content": [{"type": "output_text", "text": text, "annotations": []}]}


def _calls(answer: Answer) -> list[Json]:
    return [
        {
            "id": f"fc_{call.id}",
            "type": "function_call",
            "status": "completed",
            "call_id": call.id,
            "name": call.name,
            "arguments": compact(call.arguments),
        }
        for call in answer.reply.tool_calls
    ]
