"""Reshape a conversation so that a template renders all of it."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from typing import Any

from callgrove.chat.abilities import Abilities
from callgrove.chat.messages import call_id
from callgrove.chat.parsing import split_thinking
from callgrove.chat.schemas import inlined
from callgrove.chat.tool_prompt import result_as_text, with_tool_prompt
from callgrove.chat.tools import VerbatimTool
from callgrove.errors import InputError
from callgrove.records import Message, Tool


def fit(
    messages: Sequence[Message],
    tools: Sequence[Tool],
    can: Abilities,
    *,
    short_ids: bool,
    omitted: int = 0,
) -> tuple[list[Message], list[Tool]]:
    """The messages and tools to give the template. What it can take as it is stays so.

    A call with no id gets one from its place, which counts the messages that an excerpt `omitted`.
    """
    fitted: list[Message] = [
        {**m, "role": "system"} if m["role"] == "developer" else m for m in messages
    ]
    fitted = list(_results_in_order(fitted))
    if not can.tools:
        fitted, tools = with_tool_prompt(fitted, tools), ()
    elif not can.calls and any("tool_calls" in message for message in fitted):
        raise InputError(
            "The model's chat template leaves out the `tool_calls` of earlier messages. Write "
            "them in the content, or set chat.template to one that renders them."
        )
    fitted = [_fit_thinking(m, can) if m["role"] == "assistant" else m for m in fitted]
    if not can.repeated_replies:
        fitted = _replies_apart(fitted)
    fitted = list(_link_results(fitted, can, short_ids, omitted))
    if not can.parallel_calls:
        fitted = list(_one_call_each(fitted))
    fitted = _fit_roles(fitted, can)
    ends_in_result = fitted[-1]["role"] == "tool"
    if fitted[0]["role"] == "system" and ends_in_result and not can.system_after_results:
        fitted = _system_in_last_request(fitted)
    return fitted, [_fit_tool(tool, can) for tool in tools]


def _results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Most templates show no ids, so only its place says which call a result answers."""
    places: dict[object, int] = {}
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        neighbours = list(run)
        if not is_result:
            calls = neighbours[-1].get("tool_calls", ())
            places = {call["id"]: place for place, call in enumerate(calls) if "id" in call}
        elif all(message.get("tool_call_id") in places for message in neighbours):
            neighbours.sort(key=lambda message: places[message["tool_call_id"]])
        yield from neighbours


def _fit_thinking(message: Message, can: Abilities) -> Message:
    fitted = dict(message)
    reasoning = fitted.pop("reasoning_content", "")
    if can.reasoning_key and not reasoning:
        # Left in the content, the marks would be encoded as text and the template would miss them.
        thought, answer = split_thinking(fitted["content"])
        if answer is not None and answer != fitted["content"]:
            reasoning, fitted["content"] = thought, answer.lstrip()
    if "tool_calls" in fitted and can.calls and not can.text_beside_calls:
        reasoning, fitted["content"] = f"{reasoning}\n{fitted['content']}".strip(), ""
    return fitted | ({can.reasoning_key: reasoning} if can.reasoning_key and reasoning else {})


def _replies_apart(messages: list[Message]) -> list[Message]:
    """Separate two replies in a row with empty results or, if the first has no call, join them."""
    fitted: list[Message] = []
    for message in messages:
        if fitted and fitted[-1]["role"] == message["role"] == "assistant":
            if calls := fitted[-1].get("tool_calls"):
                fitted += [{"role": "tool", "content": ""}] * len(calls)
            else:
                text = f"{fitted.pop()['content']}\n\n{message['content']}".strip()
                message = {**message, "content": text}
        fitted.append(message)
    return fitted


def _link_results(
    messages: list[Message], can: Abilities, short_ids: bool, first: int
) -> Iterator[Message]:
    """Give each call an id, and each result its call's id and name: by order, if it has none."""

    def usable(given: object, *place: int) -> str:
        if given is None:
            return call_id(*place)
        unfit = short_ids and not re.fullmatch("[A-Za-z0-9]{9}", str(given))
        return call_id(given) if unfit else str(given)

    waiting: list[dict[str, Any]] = []
    for index, message in enumerate(messages, first):
        if message["role"] != "tool":
            calls = enumerate(message.get("tool_calls", ()))
            waiting = [{**call, "id": usable(call.get("id"), index, n)} for n, call in calls]
            yield {**message, "tool_calls": list(waiting)} if waiting else message
            continue
        own = usable(message.get("tool_call_id"), index)
        named = [call for call in waiting if call["function"]["name"] == message.get("name")]
        if matches := [call for call in waiting if call["id"] == own] or named or waiting:
            waiting.remove(call := matches[0])
            yield {**message, "tool_call_id": call["id"], "name": call["function"]["name"]}
        else:
            yield {**message, "tool_call_id": own} if can.lone_results else result_as_text(message)


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Rewrite parallel calls as one call and its result after another."""
    placed: set[int] = set()
    for index, message in enumerate(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            yield from () if index in placed else (message,)
            continue
        following = range(index + 1, len(messages))
        results = list(takewhile(lambda at: messages[at]["role"] == "tool", following))
        for number, call in enumerate(calls):
            reply = {"role": "assistant", "content": ""} if number else message
            yield {**reply, "tool_calls": [call]}
            for at in results:
                if at not in placed and messages[at]["tool_call_id"] == call["id"]:
                    placed.add(at)
                    yield messages[at]
                    break


def _fit_roles(messages: list[Message], can: Abilities) -> list[Message]:
    """System text that the template would lose goes before the user's next message."""
    fitted: list[Message] = []
    joins = False
    for message in messages:
        role, leading = message["role"], all(earlier["role"] == "system" for earlier in fitted)
        moved = role == "system" and not (can.system if leading else can.late_system)
        role = "user" if moved else role
        apart = {"user": can.repeated_roles and not joins, "system": can.late_system}
        if fitted and fitted[-1]["role"] == role and not apart.get(role, True):
            text = f"{fitted[-1]['content']}\n\n{message['content']}"
            fitted[-1] = {**fitted[-1], "content": text}
        else:
            fitted.append({**message, "role": role})
        joins = moved
    return fitted


def _system_in_last_request(messages: list[Message]) -> list[Message]:
    """Move the system text into the last user message, as Mistral's own tokenizer does."""
    system, *rest = messages
    last = max((at for at, message in enumerate(rest) if message["role"] == "user"), default=0)
    rest[last] = {**rest[last], "content": f"{system['content']}\n\n{rest[last]['content']}"}
    return rest


def _fit_tool(tool: Tool, can: Abilities) -> Tool:
    if can.whole_tools and isinstance(tool, VerbatimTool):
        return tool.written
    if (
        not can.references
        and (whole := inlined(schema := tool["function"]["parameters"])) != schema
    ):
        tool = {**tool, "function": {**tool["function"], "parameters": whole}}
    return tool if can.bare_tools else _filled(tool)


def _filled(tool: Tool) -> Tool:
    """gpt-oss's template joins the description, and an enum's default, to text unchecked."""
    function = tool["function"]
    properties = dict(function["parameters"].get("properties") or {})
    for key, about in properties.items():
        if "enum" in about and not isinstance(about.get("default", ""), str):
            properties[key] = {**about, "default": json.dumps(about["default"])}
    parameters = {**function["parameters"], "properties": properties}
    description = function.get("description", "")
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}
