"""The ways that model families write calls.

A syntax gives the calls and the text around them, or None when the text makes no call of its form.
It raises ValueError when the text tries to and is malformed.
"""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from callgrove.chat.messages import as_call
from callgrove.chat.schemas import JSON_TYPES, Schema, arguments_of, choices_of, types_of
from callgrove.chat.tools import parameters_of, tool_name
from callgrove.records import Reply, Tool, ToolCall
from callgrove.util.values import check_json, literal

Syntax = Callable[[str, Sequence[Tool]], Reply | None]

_JSON = json.JSONDecoder()
_JSON_CALL = re.compile(r'\s*+\[?\s*+\{\s*"(name|type|function|arguments|parameters)"')
_CALL_KEYS = re.compile(r'"(arguments|parameters)"\s*:')
_SPACE, _SEPARATORS = re.compile(r"\s*"), re.compile("[;,]*")
_MISTRAL_NAME = re.compile(r'\s*+([^\[\]{}"\n]+)(?:\[CALL_ID\](\w*))?\[ARGS\]')
_XML_START = re.compile(r"(?:<tool_call>\s*)?<function=([^<>\n]+)>\s*")
_XML_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)", re.DOTALL
)
_XML_END = re.compile(r"</function>\s*</tool_call>")
_GEMMA_QUOTE = '<|"|>'
_GEMMA_CALL = re.compile(r'call:([^\s{<]++)((?:<\|"\|>.*?<\|"\|>|[^<])*+)<tool_call\|>', re.DOTALL)
_NAME = re.compile(r"[^\W\d][\w.\-]*")
_KEYWORD = re.compile(r"\s*([\w.\-$@]+)\s*=\s*+(.+)", re.DOTALL)
_DEPTH_CHANGE = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
_AFTER_A_CALL = re.compile(r"[ \t]*[,;\]]?")
_PYTHON_PIECE = re.compile(
    r"""  "(?:\\.|[^"\\])*+" | '(?:\\.|[^'\\])*+' | [\w\s]+ | [^"'] """, re.X | re.S
)


def tagged_calls(text: str, tools: Sequence[Tool], *, several: bool = False) -> Reply | None:
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`: Qwen2.5, Qwen3 and Hermes.

    Some data sets put `several` calls in one tag, which these families' servers do not read.
    """

    def read(at: int) -> tuple[list[ToolCall], int]:
        value, end = json_at(text, at)
        calls = _as_calls(value) if several else [as_call(value)]
        while several and text.startswith("{", end):
            value, end = json_at(text, end)
            calls.append(as_call(value))
        if not text.startswith("</tool_call>", end):
            raise ValueError("a call is not closed by </tool_call>")
        if not calls:
            raise ValueError("a <tool_call> holds no call")
        return calls, end + len("</tool_call>")

    return _after_each("<tool_call>", text, read)


def xml_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """`<tool_call><function=name><parameter=key>value</parameter>...`: Qwen3.5, Qwen3-Coder."""
    calls, prose, at = [], [], 0
    while start := _XML_START.search(text, at):
        schema = parameters_of(tools, start[1])
        declared, arguments, position = arguments_of(schema), {}, start.end()
        while parameter := _XML_PARAMETER.match(text, position):
            key, value = parameter.groups()
            if key in arguments:
                raise ValueError(f"the argument {key!r} is given twice")
            if "<parameter=" in value:  # Its end is that of a later argument.
                raise ValueError(f"the argument {key!r} is not closed by </parameter>")
            arguments[key] = typed(value, declared.get(key, {}), schema)
            position = parameter.end()
        if not (end := _XML_END.match(text, position)):
            raise ValueError("a call is not closed by </function> and </tool_call>")
        calls.append(ToolCall(start[1], arguments))
        prose.append(text[at : start.start()])
        at = end.end()
    if "<tool_call>" in (content := "".join(prose) + text[at:]):
        raise ValueError("a <tool_call> is not followed by <function=NAME>")
    return Reply("", calls, content) if calls else None


def mistral_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or `[TOOL_CALLS]name[ARGS]{...}`."""

    def read(at: int) -> tuple[list[ToolCall], int]:
        named = _MISTRAL_NAME.match(text, at)
        value, end = json_at(text, named.end() if named else at)
        if named:
            value = {"name": named[1], "id": named[2] or None, "arguments": value}
        return _as_calls(value), end

    return _after_each("[TOOL_CALLS]", text, read)


def bare_json_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """A reply that is itself `{"name": ..., "parameters": ...}`, or several: Llama 3."""
    calls: list[ToolCall] = []
    text, at = text.strip().removeprefix("<|python_tag|>"), 0
    while _JSON_CALL.match(text, at):
        value, end = json_at(text, at)
        if not _CALL_KEYS.search(text, at, end):
            break  # Some other object that happens to have a name.
        calls += _as_calls(value)
        at = _past(_SEPARATORS, text, end)
    return Reply("", calls, text[at:]) if calls else None


def harmony_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """Messages on channels, of which a call is one `to=functions.name`: gpt-oss."""
    if "<|message|>" not in text and "<|channel|>" not in text:
        return None
    calls: list[ToolCall] = []
    prose: list[str] = []
    thoughts: list[str] = []
    for message in text.split("<|start|>"):
        header, opened, body = message.partition("<|message|>")
        if not opened:
            raise ValueError("a message has a header and no <|message|>")
        body = re.sub(r"<\|(end|call|return)\|>\s*\Z", "", body)
        if recipient := re.search(r"\bto=(?:functions\.)?([^\s<]+)", header):
            calls.append(as_call({"name": recipient[1], "arguments": json.loads(body)}))
        else:
            (thoughts if "<|channel|>analysis" in header else prose).append(body)
    reasoning = "\n".join(thoughts)
    unfinished = None if calls or prose else "the reply ends while thinking"
    return Reply("", calls, "\n".join(prose), unfinished, reasoning)


def gemma_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """`<|tool_call>call:name{key:<|"|>text<|"|>}<tool_call|>`: Gemma 4."""

    def read(at: int) -> tuple[list[ToolCall], int]:
        if not (call := _GEMMA_CALL.match(text, at)):
            raise ValueError("a call is not written as call:NAME{...}<tool_call|>")
        arguments = _from_gemma(call[2], _GEMMA_QUOTE)
        return [as_call({"name": call[1], "arguments": arguments})], call.end()

    return _after_each("<|tool_call>", text, read)


def python_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """`name(key=value, ...)` at the start of a line, alone or in a list. It is never run."""
    # A tool is called as it is listed, even if its name has spaces or begins with a digit.
    unusual = sorted((n for n in map(tool_name, tools) if not _NAME.fullmatch(n)), key=len)[::-1]
    opening = rf"[ \t]*\[?({'|'.join([*map(re.escape, unusual), _NAME.pattern])})\("
    here, on_a_line = re.compile(opening), re.compile(f"^{opening}", re.MULTILINE)
    calls, prose, at = [], [], 0
    while start := here.match(text, at) or on_a_line.search(text, at):
        arguments, end = python_arguments(text, start.end() - 1, start[1], tools)
        calls.append(ToolCall(start[1], arguments))
        prose.append(text[at : start.start()])
        at = _past(_AFTER_A_CALL, text, end)
    return Reply("", calls, "".join(prose) + text[at:]) if calls else None


def python_arguments(
    text: str, at: int, name: str, tools: Sequence[Tool]
) -> tuple[dict[str, Any], int]:
    """Those in the parentheses that open at this place, and the place after them."""
    written, end = _arguments_at(text, at + 1)
    return _keywords(written, parameters_of(tools, name).get("properties") or ()), end + 1


def gemma_arguments(text: str, at: int, quote: str) -> tuple[dict[str, Any], int]:
    mark = re.escape(quote)
    end = _past(re.compile(f"(?s)(?:{mark}.*?{mark}|[^<])*+"), text, at)
    return _from_gemma(text[at:end], quote), end


def _from_gemma(text: str, quote: str) -> Any:
    pieces = text.split(quote)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = map(_with_quoted_keys, pieces[::2])
    return json.loads("".join(pieces))


def _arguments_at(text: str, start: int) -> tuple[list[str], int]:
    """The text of each argument, and the place of the call's closing parenthesis."""
    arguments: list[str] = []
    at, depth, parentheses = start, 0, 1
    while piece := _PYTHON_PIECE.match(text, at):
        depth += _DEPTH_CHANGE.get(piece[0], 0)
        parentheses += {"(": 1, ")": -1}.get(piece[0], 0)
        if parentheses == 0:
            last = text[start:at]
            return ([*arguments, last] if last.strip() else arguments), at
        if piece[0] == "," and depth == 0:
            arguments.append(text[start:at])
            start = piece.end()
        at = piece.end()
    raise ValueError("a call is not closed")


def _keywords(written: Sequence[str], declared: Collection[str]) -> dict[str, Any]:
    """Read by hand, since a schema's keys need not be Python names (`from`, `max-age`)."""
    arguments: dict[str, Any] = {}
    for argument in written:
        if keyword := _KEYWORD.fullmatch(argument):
            key, value = keyword.groups()
        else:
            key, _, value = (part.strip() for part in argument.partition("="))
            if key not in declared:
                raise ValueError(f"the argument {argument.strip()!r} is not written as key=value")
        if key in arguments:
            raise ValueError(f"the argument {key!r} is given twice")
        arguments[key] = literal(value)
    return arguments


def _after_each(
    mark: str, text: str, read: Callable[[int], tuple[list[ToolCall], int]]
) -> Reply | None:
    """`read` gives the calls that begin at a place, and where they end."""
    calls, prose, at = [], [], 0
    while (start := text.find(mark, at)) >= 0:
        prose.append(text[at:start])
        made, at = read(start + len(mark))
        calls += made
    return Reply("", calls, "".join(prose) + text[at:]) if calls else None


def _with_quoted_keys(source: str) -> str:
    source = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", source)
    return re.sub(r"(?<=[{,])([^{}\[\],:]+):", lambda key: f"{json.dumps(key[1].strip())}:", source)


def typed(text: str, schema: Schema, root: Schema) -> Any:
    """XML has no types, so only the tool's schema can tell 7 from "7"."""
    types = types_of(schema, root)
    if types == {"string"} or text in choices_of(schema, root):
        return text
    for read in (json.loads, literal):
        with suppress(ValueError):
            check_json(value := read(text))
            kind = JSON_TYPES[type(value)]
            meant = {"integer", "number"} if kind in ("integer", "number") else {kind}
            is_text = kind == "string" or ("string" in types and not types & meant)
            return text if is_text else value
    return text


def _as_calls(value: Any) -> list[ToolCall]:
    return [as_call(item) for item in (value if isinstance(value, list) else [value])]


def json_at(text: str, at: int) -> tuple[Any, int]:
    # The decoder finds the end, so a brace or a closing tag inside a string does no harm.
    value, end = _JSON.raw_decode(text, _past(_SPACE, text, at))
    return value, _past(_SPACE, text, end)


def _past(skipped: re.Pattern[str], text: str, at: int) -> int:
    return found.end() if (found := skipped.match(text, at)) else at
