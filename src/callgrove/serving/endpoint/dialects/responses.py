"""OpenAI's Responses."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from callgrove.chat.apis import responses as items
from callgrove.chat.apis.parts import Json, Parameters, Part, called, compact
from callgrove.serving.endpoint.dialects import chat, parts
from callgrove.serving.endpoint.dialects.tools import BuiltIn, Custom, Function, by_type, offered
from callgrove.serving.endpoint.forms import Answer, AnswerStream, ChatRequest

_WRITTEN = {"function_call": "arguments", "custom_tool_call": "input"}
"""Where each kind of call has what the model wrote."""


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_Member: Any = by_type(function=Function, custom=Custom)


class _Namespace(Part):
    name: str
    tools: list[_Member]


_Tool: Any = by_type(function=Function, custom=Custom, namespace=_Namespace)


class _MoreTools(Part):
    type: Literal["additional_tools"]
    tools: list[_Tool]

    def entries(self) -> Iterator[Json]:
        yield from ()


class _CustomCall(Part):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    input: str

    def entries(self) -> Iterator[Json]:
        name = items.flat_name(self.namespace, self.name)
        yield called(name, {"input": self.input}, self.call_id)


_Item = Annotated[
    items.Message | items.Call | items.Result | items.Reasoning | _CustomCall | _MoreTools,
    Field(discriminator="type"),
    BeforeValidator(items.typed),
]


class _Named(Parameters):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""

    @property
    def flat_name(self) -> str:
        return items.flat_name(self.namespace, self.name)


class _Allowed(Parameters):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[_Named] = Field(min_length=1)


class _Format(parts.NamedSchema):
    type: parts.FormatType = "text"


class _Text(Parameters):
    format: _Format = _Format()
    verbosity: str = "medium"


class _Reasoning(Parameters):
    effort: str | None = None
    summary: str = "none"
    """The model's whole thinking stands for its summary."""


class Body(chat.OpenAiBody):
    input: Annotated[list[_Item], BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Named | _Allowed = "auto"
    max_output_tokens: parts.Tokens | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = Field(default_factory=list)

    def definitions(self) -> Iterator[tuple[str, Any]]:
        """Each tool, wherever the request has it, after its namespace."""
        more = (tool for item in self.input if isinstance(item, _MoreTools) for tool in item.tools)
        for tool in (*self.tools, *more):
            if isinstance(tool, _Namespace):
                yield from ((tool.name, member) for member in tool.tools)
            else:
                yield "", tool

    def ask(self) -> ChatRequest:
        sampling = self.model_dump(include={"temperature", "top_p"})
        flat = [
            tool
            if isinstance(tool, BuiltIn)
            else tool.model_copy(update={"name": items.flat_name(namespace, tool.name)})
            for namespace, tool in self.definitions()
        ]
        return ChatRequest(
            model=self.model,
            messages=parts.conversation(e for item in self.input for e in item.entries()),
            **offered(
                flat,
                *self._choice(),
                one_call=not self.parallel_tool_calls or isinstance(self.tool_choice, _Named),
                response_format=parts.schema_of(self.text.format.type, self.text.format),
                thinking_budget=self.thinking_token_budget,
            ),
            sampling=sampling | {"max_tokens": self.max_output_tokens},
            logprobs="message.output_text.logprobs" in self.include,
            template_options=self.chat_template_kwargs,
            sets_effort=self.text.verbosity != "medium" or bool(self.reasoning.effort),
            previous=self.previous_response_id and self.previous_response_id.removeprefix("resp_"),
            instructions=self.instructions,
            # Only messages are kept, so a later request would lose these tools.
            keep=self.store and not any(isinstance(item, _MoreTools) for item in self.input),
        )

    def _choice(self) -> tuple[str, list[str]]:
        if isinstance(choice := self.tool_choice, _Allowed):
            return choice.mode, [tool.flat_name for tool in choice.tools]
        return (choice, []) if isinstance(choice, str) else ("required", [choice.flat_name])


def whole(body: Body, answer: Answer) -> Json:
    cut_off = answer.cut_off and not answer.reply.tool_calls
    said = [_message(answer.id, answer)] if _has_message(answer) else []
    output = [*_reasoning(body, answer), *said, *_calls(body, answer)]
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
    places = count()
    for item in _reasoning(body, stream.known) if stream.known else ():
        at: Json = {"item_id": item["id"], "output_index": (index := next(places))}
        opened: Json = item | {"summary": [], "content": []}
        yield event("output_item.added", output_index=index, item=opened)
        for part in item["summary"]:
            in_part = at | {"summary_index": 0}
            yield event("reasoning_summary_part.added", **in_part, part=part | {"text": ""})
            yield event("reasoning_summary_text.delta", **in_part, delta=part["text"])
            yield event("reasoning_summary_text.done", **in_part, text=part["text"])
            yield event("reasoning_summary_part.done", **in_part, part=part)
        yield event("output_item.done", output_index=index, item=item)
    if not stream.known or _has_message(stream.known):
        empty, index = _message(stream.id, None), next(places)
        at = {"item_id": empty["id"], "output_index": index, "content_index": 0}
        opened = empty | {"content": [], "status": "in_progress"}
        yield event("output_item.added", output_index=index, item=opened)
        yield event("content_part.added", **at, part=empty["content"][0])
        async for piece in stream.pieces():
            yield event("output_text.delta", **at, delta=piece, logprobs=[])
        item = _message(stream.id, stream.answer)
        (part,) = item["content"]
        yield event("output_text.done", **at, text=part["text"], logprobs=part["logprobs"])
        yield event("content_part.done", **at, part=part)
        yield event("output_item.done", output_index=index, item=item)
    for index, call in zip(places, _calls(body, stream.answer), strict=False):
        at, key = {"item_id": call["id"], "output_index": index}, _WRITTEN[call["type"]]
        opened = call | {key: "", "status": "in_progress"}
        yield event("output_item.added", output_index=index, item=opened)
        yield event(f"{call['type']}_{key}.delta", **at, delta=call[key])
        yield event(f"{call['type']}_{key}.done", **at, name=call["name"], **{key: call[key]})
        yield event("output_item.done", output_index=index, item=call)
    response = whole(body, stream.answer)
    yield event(response["status"], response=response)


def _head(body: Body, id: str) -> Json:
    echoed = {"model", "instructions", "previous_response_id", "tool_choice", "parallel_tool_calls"}
    return body.model_dump(include=echoed) | {
        "tools": body.sent("tools") or [],
        "id": f"resp_{id}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "error": None,
        "output": [],
    }


def _has_message(answer: Answer) -> bool:
    return bool(answer.reply.content or not answer.reply.tool_calls)


def _message(id: str, answer: Answer | None) -> Json:
    text, logprobs = (answer.reply.content, chat.logprobs(answer)) if answer else ("", [])
    part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
    head = {"id": f"msg_{id}", "type": "message", "role": "assistant", "status": "completed"}
    return head | {"content": [part]}


def _reasoning(body: Body, answer: Answer) -> list[Json]:
    if not (text := answer.reply.reasoning):
        return []
    summary = [] if body.reasoning.summary == "none" else [{"type": "summary_text", "text": text}]
    content = [{"type": "reasoning_text", "text": text}]
    return [{"id": f"rs_{answer.id}", "type": "reasoning", "summary": summary, "content": content}]


def _calls(body: Body, answer: Answer) -> Iterator[Json]:
    named = (pair for pair in body.definitions() if not isinstance(pair[1], BuiltIn))
    tools = {items.flat_name(namespace, tool.name): (namespace, tool) for namespace, tool in named}
    for call in answer.reply.tool_calls:
        namespace, tool = tools[call.name]
        item = {"status": "completed", "call_id": call.id, "name": tool.name}
        item |= {"namespace": namespace} if namespace else {}
        if isinstance(tool, Custom):
            item |= {"id": f"ctc_{call.id}", "type": "custom_tool_call"}
            yield item | {"input": call.arguments["input"]}
        else:
            item |= {"id": f"fc_{call.id}", "type": "function_call"}
            yield item | {"arguments": compact(call.arguments)}
