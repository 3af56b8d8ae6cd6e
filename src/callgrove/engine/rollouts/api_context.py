"""Episodes with a model behind an API. With no ids, they can be scored and not trained on."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from callgrove.chat.api_model import ApiModel
from callgrove.chat.apis.parts import compact
from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.image_places import in_parts, loaded, tagged
from callgrove.chat.media import data_url
from callgrove.chat.messages import REASONING_KEYS, as_call, as_message, assistant_message
from callgrove.chat.parsing import split_thinking
from callgrove.chat.schemas import misfit
from callgrove.chat.tools import as_tool, tool_name
from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.engine.rollouts.requests import SamplingParams
from callgrove.errors import InputError
from callgrove.records import Media, Message, Reply, Tool, Turn


class ApiContext(EpisodeContext):
    def __init__(self, model: ApiModel, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._model = model

    async def sample(
        self,
        messages: Sequence[Message | Reply],
        tools: Sequence[Tool],
        policy: str,
        role: str | None,
        params: SamplingParams,
        on_text: Callable[[str], None] | None = None,
    ) -> tuple[Turn, str | None]:
        shown = tuple(
            assistant_message(m.content, m.tool_calls)
            if isinstance(m, Reply)
            else loaded(as_message(m))
            for m in messages
        )
        offered, index = tuple(map(as_tool, tools)), self._next_call()
        params = self._resolved(params, policy)
        optional: dict[str, Any] = {
            "tools": offered,
            "stop": params.stop,
            "top_p": params.top_p if params.top_p < 1 else None,
            # vLLM and llama.cpp take these.
            "chat_template_kwargs": {**self._config.chat.options, **params.template_options},
        }
        body: dict[str, Any] = {"messages": list(map(_api_message, shown))}
        body["temperature"] = params.temperature
        # Only the server knows what its context leaves, and with no limit it gives just that.
        optional["max_tokens"] = None if params.fit_context else params.max_tokens
        optional |= _output_fields(params.output, offered)
        body |= {key: value for key, value in optional.items() if value}
        with self._clock.stopped():
            choice = await self._model.complete(body)
        reply, is_cut_off = _reply(choice["message"]), choice.get("finish_reason") == "length"
        if not is_cut_off and (ignored := _ignored(params.output, offered, reply)):
            raise InputError(f"{self._model.model} at {self._model.url} does not honour {ignored}.")
        self._turns[index] = Turn(
            added_ids=(),
            sampled_ids=(),
            finish_reason="length" if is_cut_off else "stop",
            reply=reply,
            added_messages=shown,
            tools=offered,
            index=index,
            policy=policy,
            frozen=policy not in self._config.trained,
            role=role,
        )
        return self._turns[index], None


def _output_fields(options: OutputOptions, tools: Sequence[Tool]) -> dict[str, Any]:
    """In the spelling of OpenAI's Chat Completions."""
    if options.prefill or options.thinking_budget is not None:
        raise InputError(
            "OpenAI's API has no prefill or thinking_budget, so a model behind one cannot be given "
            "either. Leave it out."
        )
    names = map(tool_name, options.callable_among(tools))
    named = [{"type": "function", "function": {"name": name}} for name in names]
    choice: Any = options.tool_choice if tools else None
    if options.requires_call and choice != "required":
        some = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": named}}
        choice = named[0] if options.is_named else some
    fields = {"tool_choice": choice}
    if options.response_format is not None:
        schema = {"name": "reply", "schema": options.response_format}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def _ignored(options: OutputOptions, tools: Sequence[Tool], reply: Reply) -> str | None:
    """Some servers take these fields and do nothing with them."""
    allowed = set(map(tool_name, options.callable_among(tools)))
    called = {call.name for call in reply.tool_calls}
    if options.requires_call:
        return None if reply.parse_error or (called and called <= allowed) else "tool_choice"
    if called or options.response_format is None:
        return "tool_choice" if called and options.tool_choice == "none" else None
    try:
        flaw = misfit(json.loads(reply.content), options.response_format)
    except ValueError:
        flaw = "the reply is not JSON"
    return flaw and f"response_format: {flaw}"


def _api_message(message: Message) -> Message:
    calls = [
        {
            **call,
            "function": {**call["function"], "arguments": compact(call["function"]["arguments"])},
        }
        for call in message.get("tool_calls", ())
    ]
    kept = {key: message[key] for key in ("role", "content", "tool_call_id") if key in message}
    if "images" in message:
        media = iter(message["images"])
        kept["content"] = [
            part if part["type"] == "text" else _part_of(next(media))
            for part in in_parts(tagged(message), always=True)["content"]
        ]
    return kept | ({"tool_calls": calls} if calls else {})


def _part_of(media: Media) -> dict[str, Any]:
    if media.kind == "image":
        return {"type": "image_url", "image_url": {"url": data_url(media)}}
    sound = {"data": data_url(media).partition(",")[2], "format": media.format}
    return {"type": "input_audio", "input_audio": sound}


def _reply(message: Message) -> Reply:
    content = str(message.get("content") or "")
    thought, answer = split_thinking(content)  # Some servers leave it in.
    apart = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    reply = Reply(content, content=(answer or "").strip(), reasoning=thought or str(apart).strip())
    try:
        calls = list(map(as_call, message.get("tool_calls") or ()))
    except InputError as error:
        return replace(reply, parse_error=str(error))
    return replace(reply, tool_calls=calls)
