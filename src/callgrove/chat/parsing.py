"""Find the calls in a reply. Parsing never raises, and never evaluates the text as code."""

import ast
import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from callgrove.chat.messages import as_call
from callgrove.errors import InputError
from callgrove.records import Reply, ToolCall

Found = tuple[list[ToolCall], str] | None
"""The calls and the text around them, or None when the text makes no call of that form."""
Syntax = Callable[[str], Found]

_JSON = json.JSONDecoder()
_JSON_CALL = re.compile(r'\s*\[?\s*\{\s*"(name|type|function|arguments|parameters)"')
_CALL_KEYS = re.compile(r'"(arguments|parameters)"\s*:')
_PYTHON_CALL = re.compile(r"^[ \t]*\[?([^\W\d][\w.\-]*)\(", re.MULTILINE)
_PYTHON_PIECE = re.compile(r"""  "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [^"'] """, re.X | re.S)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def parse_reply(text: str, syntaxes: tuple[Syntax, ...] | None = None) -> Reply:
    """Read a reply in the first of the syntaxes that it uses; by default, any that is known."""
    thinking, marker, answer = text.rpartition("</think>")
    if answer.lstrip().startswith("<think>"):
        return Reply(text, content=text, parse_error="the reply ends inside <think>")
    for syntax in syntaxes or (tagged_calls, mistral_calls, bare_json_calls, python_calls):
        try:
            found = syntax(answer)
        except (ValueError, SyntaxError, TypeError, InputError, RecursionError, MemoryError) as e:
            return Reply(text, content=text, parse_error=str(e) or type(e).__name__)
        if found is not None:
            return Reply(text, found[0], (thinking + marker + found[1]).strip())
    return Reply(text, content=text)


def tagged_calls(text: str) -> Found:
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as in Qwen and Hermes."""
    calls, content = [], ""
    while "<tool_call>" in text:
        before, _, text = text.partition("<tool_call>")
        value, text = _leading_json(text)
        if not text.startswith("</tool_call>"):
            raise ValueError("a call is not closed by </tool_call>")
        calls.append(as_call(value))
        content, text = content + before, text.removeprefix("</tool_call>")
    return (calls, content + text) if calls else None


def mistral_calls(text: str) -> Found:
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]`, or `[TOOL_CALLS]name[ARGS]{...}`."""
    calls, content = [], ""
    while "[TOOL_CALLS]" in text:
        before, _, text = text.partition("[TOOL_CALLS]")
        named = re.match(r"\s*([\w.\-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", text)
        value, text = _leading_json(text[named.end() :] if named else text)
        calls += _as_calls({"name": named[1], "arguments": value} if named else value)
        content += before
    return (calls, content + text) if calls else None


def bare_json_calls(text: str) -> Found:
    """A reply that is itself `{"name": ..., "parameters": ...}`, or several, as in Llama 3."""
    calls: list[ToolCall] = []
    text = text.strip().removeprefix("<|python_tag|>")
    while _JSON_CALL.match(text):
        value, rest = _leading_json(text)
        if not _CALL_KEYS.search(text[: len(text) - len(rest)]):
            break  # Some other object that happens to have a name.
        calls += _as_calls(value)
        text = rest.lstrip(";,")
    return (calls, text) if calls else None


def python_calls(text: str) -> Found:
    """`name(key=value, ...)` at the start of a line, alone or in a list."""
    calls, content = [], ""
    start = _PYTHON_CALL.search(text)
    while start:
        end = _closing_bracket(text, start.end())
        calls.append(ToolCall(start[1], _keywords(text[start.end() : end])))
        content += text[: start.start()]
        text = re.sub(r"\A[ \t]*[,;\]]?", "", text[end + 1 :])
        start = _PYTHON_CALL.search(text)
    return (calls, content + text) if calls else None


def _as_calls(value: Any) -> list[ToolCall]:
    return [as_call(item) for item in (value if isinstance(value, list) else [value])]


def _leading_json(text: str) -> tuple[Any, str]:
    # The decoder finds the end, so a brace or a closing tag inside a string does no harm.
    text = text.lstrip()
    value, end = _JSON.raw_decode(text)
    return value, text[end:].lstrip()


def _closing_bracket(text: str, position: int) -> int:
    depth = 1
    while piece := _PYTHON_PIECE.match(text, position):
        depth += {"(": 1, ")": -1}.get(piece[0], 0)
        if depth == 0:
            return position
        position = piece.end()
    raise ValueError("a call is not closed")


def _keywords(source: str) -> dict[str, Any]:
    """Split by hand, since a schema's keys need not be Python names (`from`, `max-age`)."""
    arguments: dict[str, Any] = {}
    pieces, depth = [""], 0
    for piece in _PYTHON_PIECE.findall(source):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece == "," and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += piece
    for argument in pieces if pieces[-1].strip() else pieces[:-1]:
        keyword = re.fullmatch(r"\s*([\w.\-$@]+)\s*=\s*(.+?)\s*", argument, re.S)
        if keyword is None:
            raise ValueError(f"the argument {argument.strip()!r} is not written as key=value")
        if keyword[1] in arguments:
            raise ValueError(f"the argument {keyword[1]!r} is given twice")
        with warnings.catch_warnings(action="ignore"):  # Such as a bad escape in a string.
            arguments[keyword[1]] = _literal(ast.parse(keyword[2], mode="eval").body)
    return arguments


def _literal(node: ast.expr | None) -> Any:
    """Only what JSON can hold."""
    match node:
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=word) if word in _JSON_WORDS:
            return _JSON_WORDS[word]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_literal(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {str(_literal(k)): _literal(v) for k, v in zip(keys, values, strict=True)}
    raise ValueError("an argument is not a plain value")
