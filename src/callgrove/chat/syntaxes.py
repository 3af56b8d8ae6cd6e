"""The ways that model families write calls.

A syntax gives the calls and the text around them, or None when the text makes no call of its form.
It raises ValueError when the text tries to and is malformed.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from callgrove.chat.messages import as_call
from callgrove.chat.pythonic import literal
from callgrove.chat.tools import parameters_of, types_of
from callgrove.records import Reply, Tool, ToolCall

Syntax = Callable[[str, Sequence[Tool]], Reply | None]

_JSON = json.JSONDecoder()
_JSON_CALL = re.compile(r'\s*\[?\s*\{\s*"(name|type|function|arguments|parameters)"')
_CALL_KEYS = re.compile(r'"(arguments|parameters)"\s*:')
_XML_START = re.compile(r"(?:<tool_call>\s*)?<function=([^>\n]+)>\s*")
_XML_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)", re.DOTALL
)
_XML_END = re.compile(r"</function>\s*</tool_call>")
_GEMMA_QUOTE = '<|"|>'
_GEMMA_CALL = re.compile(r'call:([^\s{]+)((?:<\|"\|>.*?<\|"\|>|[^<])*+)<tool_call\|>', re.DOTALL)


def tagged_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`: Qwen2.5, Qwen3 and Hermes."""
    calls, content = [], ""
    while "<tool_call>" in text:
        before, _, text = text.partition("<tool_call>")
        value, text = _leading_json(text)
        if not text.startswith("</tool_call>"):
            raise ValueError("a call is not closed by </tool_call>")
        calls.append(as_call(value))
        content, text = content + before, text.removeprefix("</tool_call>")
    return Reply("", calls, content + text) if calls else None


def xml_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """`<tool_call><function=name><parameter=key>value</parameter>...`: Qwen3.5, Qwen3-Coder."""
    calls, content = [], ""
    while start := _XML_START.search(text):
        declared = parameters_of(tools, start[1]).get("properties") or {}
        arguments, position = {}, start.end()
        while parameter := _XML_PARAMETER.match(text, position):
            if parameter[1] in arguments:
                raise ValueError(f"the argument {parameter[1]!r} is given twice")
            arguments[parameter[1]] = _typed(parameter[2], declared.get(parameter[1], {}))
            position = parameter.end()
        if not (end := _XML_END.match(text, position)):
            raise ValueError("a call is not closed by </function> and </tool_call>")
        calls.append(ToolCall(start[1], arguments))
        content, text = content + text[: start.start()], text[end.end() :]
    if "<tool_call>" in content + text:
        raise ValueError("a <tool_call> is not followed by <function=NAME>")
    return Reply("", calls, content + text) if calls else None


def mistral_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or `[TOOL_CALLS]name[ARGS]{...}`."""
    calls, content = [], ""
    while "[TOOL_CALLS]" in text:
        before, _, text = text.partition("[TOOL_CALLS]")
        named = re.match(r"\s*([\w.\-]+)(?:\[CALL_ID\](\w*))?\[ARGS\]", text)
        value, text = _leading_json(text[named.end() :] if named else text)
        if named:
            value = {"name": named[1], "id": named[2] or None, "arguments": value}
        calls += _as_calls(value)
        content += before
    return Reply("", calls, content + text) if calls else None


def bare_json_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """A reply that is itself `{"name": ..., "parameters": ...}`, or several: Llama 3."""
    calls: list[ToolCall] = []
    text = text.strip().removeprefix("<|python_tag|>")
    while _JSON_CALL.match(text):
        value, rest = _leading_json(text)
        if not _CALL_KEYS.search(text[: len(text) - len(rest)]):
            break  # Some other object that happens to have a name.
        calls += _as_calls(value)
        text = rest.lstrip(";,")
    return Reply("", calls, text) if calls else None


def harmony_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """Messages on channels, of which a call is one `to=functions.name`: gpt-oss."""
    if "<|message|>" not in text and "<|channel|>" not in text:
        return None
    calls: list[ToolCall] = []
    said: list[str] = []
    thoughts: list[str] = []
    for message in text.split("<|start|>"):
        header, opened, body = message.partition("<|message|>")
        if not opened:
            raise ValueError("a message has a header and no <|message|>")
        body = re.sub(r"<\|(end|call|return)\|>\s*\Z", "", body)
        if recipient := re.search(r"\bto=(?:functions\.)?([^\s<]+)", header):
            calls.append(as_call({"name": recipient[1], "arguments": json.loads(body)}))
        else:
            (thoughts if "<|channel|>analysis" in header else said).append(body)
    reasoning = "\n".join(thoughts)
    unfinished = None if calls or said else "the reply ends while thinking"
    return Reply("", calls, "\n".join(said), unfinished, reasoning)


def gemma_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """`<|tool_call>call:name{key:<|"|>text<|"|>}<tool_call|>`: Gemma 4."""
    calls, content = [], ""
    while "<|tool_call>" in text:
        before, _, text = text.partition("<|tool_call>")
        if not (call := _GEMMA_CALL.match(text)):
            raise ValueError("a call is not written as call:NAME{...}<tool_call|>")
        pieces = call[2].split(_GEMMA_QUOTE)
        pieces[1::2] = map(json.dumps, pieces[1::2])
        pieces[::2] = map(_with_quoted_keys, pieces[::2])
        calls.append(as_call({"name": call[1], "arguments": json.loads("".join(pieces))}))
        content, text = content + before, text[call.end() :]
    return Reply("", calls, content + text) if calls else None


def _with_quoted_keys(source: str) -> str:
    source = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", source)
    return re.sub(r"(?<=[{,])([^{}\[\],:]+):", lambda key: f"{json.dumps(key[1].strip())}:", source)


def _typed(text: str, schema: Mapping[str, Any]) -> Any:
    """XML has no types, so only the tool's schema can tell 7 from "7"."""
    types = types_of(schema)
    if types == {"string"} or text in (schema.get("enum") or ()):
        return text
    for read in (json.loads, literal):
        with suppress(ValueError):
            value = read(text)
            kinds = {bool: "boolean", list: "array", dict: "object", type(None): "null"}
            meant = {kinds[type(value)]} if type(value) in kinds else {"integer", "number"}
            return (
                text
                if isinstance(value, str) or ("string" in types and not types & meant)
                else value
            )
    return text


def _as_calls(value: Any) -> list[ToolCall]:
    return [as_call(item) for item in (value if isinstance(value, list) else [value])]


def _leading_json(text: str) -> tuple[Any, str]:
    # The decoder finds the end, so a brace or a closing tag inside a string does no harm.
    text = text.lstrip()
    value, end = _JSON.raw_decode(text)
    return value, text[end:].lstrip()
