"""Split a reply's text into thinking, calls and content. A malformed reply never raises."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from callgrove.chat import syntaxes
from callgrove.chat.messages import as_call
from callgrove.errors import InputError
from callgrove.protocols import Parser
from callgrove.records import Reply, Tool
from callgrove.util.tracebacks import describe
from callgrove.util.values import check_json

THINKING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<seed:think>": "</seed:think>",
}
"""What opens a model's thinking, and what closes it."""

# Each syntax by what it begins with. The earliest wins, since an argument may quote another.
_BEGINNINGS: dict[syntaxes.Syntax, str] = {
    syntaxes.harmony_calls: r"<\|(channel|message)\|>",
    syntaxes.xml_calls: r"(<tool_call>\s*)?<function=",
    syntaxes.tagged_calls: r"<tool_call>",
    syntaxes.mistral_calls: r"\[TOOL_CALLS\]",
    syntaxes.gemma_calls: r"<\|tool_call>",
    syntaxes.bare_json_calls: r"\A\s*+(<\|python_tag\|>)?\s*+\[?\s*+\{",
    syntaxes.python_calls: r"(?m)^[ \t]*\[?[^\W\d][\w.\-]*\((?=\s*([\w.\-$@]+\s*=|\)))",
}
SYNTAXES = tuple(_BEGINNINGS)


def auto(text: str, tools: Sequence[Tool] = ()) -> Reply:
    """Read a reply of an unknown model. A run uses its own model's syntax instead."""
    # A template may have opened the thinking in the prompt. In an argument, no newline follows.
    opened = "<think>" if re.search(r"</think>[ \t]*(\n|\Z)|\n</think>", text) else None
    answer = split_thinking(text, opened)[1] or ""
    starts = {s: m.start() for s, mark in _BEGINNINGS.items() if (m := re.search(mark, answer))}
    unmarked = syntaxes.python_calls if tools else None
    syntax = min(starts, key=starts.__getitem__, default=unmarked)
    if syntax is syntaxes.tagged_calls:
        syntax = partial(syntaxes.tagged_calls, several=True)
    return parse_reply(text, tools, syntax, opened)


def parse_reply(
    text: str, tools: Sequence[Tool], syntax: syntaxes.Syntax | None, opened: str | None = None
) -> Reply:
    """`opened` is the mark of thinking that the prompt ended with, if any."""
    reasoning, answer = split_thinking(text, opened)
    if answer is None:
        return Reply(text, parse_error="the reply ends while thinking", reasoning=reasoning)
    try:
        found = (syntax and syntax(answer, tools)) or Reply("", content=answer)
        check_json([[call.name, call.arguments, call.id] for call in found.tool_calls])
    except (ValueError, TypeError, InputError, RecursionError) as error:
        found = Reply("", content=answer, parse_error=str(error) or type(error).__name__)
    reasoning = reasoning or found.reasoning.strip()
    return replace(found, text=text, content=found.content.strip(), reasoning=reasoning)


def split_thinking(text: str, opened: str | None = None) -> tuple[str, str | None]:
    """The thinking that a text begins with, and the rest: None if the thinking never ends."""
    opener = next((mark for mark in THINKING if text.lstrip().startswith(mark)), opened)
    if opener is None:
        return "", text
    thinking, closed, answer = text.lstrip().removeprefix(opener).partition(THINKING[opener])
    return thinking.strip(), answer if closed else None


def inline_thinking(reasoning: str) -> str:
    """Thinking as text to put before the content, for a template that has no place for it."""
    return f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""


def parse_with(
    parser: Parser, text: str, tools: Sequence[Tool], opened: str | None = None
) -> Reply:
    """Run the user's parser on what follows the thinking. A ValueError means a malformed reply."""
    bugs: list[Exception] = []

    def syntax(answer: str, tools: Sequence[Tool]) -> Reply:
        try:
            found = parser(answer, tools)
            if not isinstance(found, Reply | list | tuple | None):
                raise TypeError(f"It gave {found!r}. Give a list of calls, or a Reply.")
        except ValueError:
            raise
        except Exception as error:
            bugs.append(error)
            raise ValueError from None
        if isinstance(found, Reply):
            return found
        return Reply("", list(map(as_call, found or ())), "" if found else answer)

    reply = parse_reply(text, tools, syntax, opened)
    if bugs:
        raise InputError(f"The parser failed: {describe(bugs[0])}")
    return reply
