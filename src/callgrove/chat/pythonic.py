"""Calls and values written as in Python. They are read as syntax, and never evaluated."""

import ast
import re
import warnings
from collections.abc import Sequence
from typing import Any

from callgrove.records import Reply, Tool, ToolCall

_PYTHON_CALL = re.compile(r"^[ \t]*\[?([^\W\d][\w.\-]*)\(", re.MULTILINE)
_PYTHON_PIECE = re.compile(r"""  "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | [^"'] """, re.X | re.S)
_JSON_WORDS = {"true": True, "false": False, "null": None}


def python_calls(text: str, tools: Sequence[Tool]) -> Reply | None:
    """`name(key=value, ...)` at the start of a line, alone or in a list."""
    calls, content = [], ""
    start = _PYTHON_CALL.search(text)
    while start:
        end = _closing_bracket(text, start.end())
        calls.append(ToolCall(start[1], _keywords(text[start.end() : end])))
        content += text[: start.start()]
        text = re.sub(r"\A[ \t]*[,;\]]?", "", text[end + 1 :])
        start = _PYTHON_CALL.search(text)
    return Reply("", calls, content + text) if calls else None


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
        arguments[keyword[1]] = literal(keyword[2])
    return arguments


def literal(source: str) -> Any:
    """A value spelled as in Python or JSON. Raises ValueError for anything else."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as a bad escape in a string.
            return _literal(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"a value cannot be read: {error}") from None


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
