"""Let a model call tools in the syntax that it was trained in, where its template asks for more.

Some templates take tools under another name, take arguments only as text, or leave the writing of
calls to the caller. Each way is tried, and the one that works is put before the template as Jinja,
so that an exported model gives a server the same prompt.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

from callgrove.chat.abilities import MARK, QUESTION, TOOL
from callgrove.chat.derived_syntax import NAME, ONE, VALUE, Writer
from callgrove.chat.messages import assistant_message
from callgrove.records import Message, Tool, ToolCall

Ways = dict[str, Any]
_PRELUDE = files("callgrove.chat").joinpath("native_calls.jinja").read_text(encoding="utf-8")
_AS_IT_IS: Ways = {"tools": "", "calls": "", "frame": "", "result": "tool", "example": ""}
_FOR_TOOLS = ("", "xml_tools", "tools", "functions")
"""SmolLM3 has a variable of its own, and Phi-4-mini and OLMo 3 a key of the system message."""
_FRAMES = {
    "<|tool_call_start|>": ["<|tool_call_start|>[", ", ", "]<|tool_call_end|>", "python"],
    "<|/tool_call|>": ["<|tool_call|>[", ", ", "]<|/tool_call|>", "json"],
    "<tool_call>": ["<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "json"],
}
"""For a template that writes no call: LFM2's, Phi-4-mini's and SmolLM3's, each known by a token."""
_EXAMPLE = [ToolCall("NAME", {"ARGUMENT": "VALUE"}, f"call_{n}") for n in "12"]
_CALLED = [QUESTION, assistant_message("", [ONE])]
_RESULT: Message = {"role": "tool", "content": "the_result", "tool_call_id": ONE.id}
_log = logging.getLogger(__name__)


def use_native_calls(tokenizer: Any) -> None:
    """Change the tokenizer's template, unless it needs no help or none is found."""
    if not isinstance(source := tokenizer.chat_template, str):
        return
    render = partial(_render, tokenizer)
    shown = (way for way in _FOR_TOOLS if MARK in render({"tools": way}, [QUESTION], [TOOL], True))
    tools = next(shown, "content")
    asked = render({"tools": tools}, [QUESTION], [TOOL], True)
    for calls in _ways_to_call(tokenizer, asked, has_tools=tools != "content"):
        text = render(calls, _CALLED, [TOOL], False)
        if NAME in text and VALUE in text:
            ways = {"tools": tools, **calls}
            # A template that knows nothing of calls may drop or refuse their results.
            if "frame" in calls and _RESULT["content"] not in render(
                calls, [*_CALLED, _RESULT], [TOOL], True
            ):
                ways["result"] = "user"
            if tools == "content":  # DeepSeek's templates write calls, and list no tools.
                ways["example"] = Writer(partial(render, calls))(*_EXAMPLE)
            tokenizer.chat_template = _with_prelude(source, ways)
            return
    if tools == "content" and "tool_calls" in source:
        _log.warning(
            "The chat template reads `tool_calls` in a way that is not understood, so the model is "
            "asked for Python calls. For its own syntax, set chat.template=FILE.jinja."
        )


def _ways_to_call(tokenizer: Any, asked: str, *, has_tools: bool) -> Iterator[Ways]:
    # Arguments as they are, or as text. DeepSeek V3 writes calls only if the content is null, and
    # Kimi K2 writes a call's name only in its id.
    yield from ({"calls": way} for way in ("", "text", "null", "ids"))
    if has_tools:
        yield {
            "calls": "function_calls",
            "frame": ["", "\n", "", "python"],
            "result": "environment",
        }
    # Many a vocabulary has tokens for calls that its model was never taught.
    added = tokenizer.get_added_vocab() if has_tools else {}
    yield from (
        {"frame": frame} for mark, frame in _FRAMES.items() if mark in asked or mark in added
    )


def _with_prelude(source: str, ways: Ways) -> str:
    if not any(ways.values()):
        return source
    values = ((key, json.dumps(way, ensure_ascii=False)) for key, way in (_AS_IT_IS | ways).items())
    settings = "".join(f"{{%- set native_{key} = {value} -%}}\n" for key, value in values)
    # The prelude's last tag would swallow white space that the template begins with.
    return f'{settings}{_PRELUDE}{{{{- "" }}}}{source}'


def _render(
    tokenizer: Any, ways: Ways, messages: Sequence[Message], tools: Sequence[Tool], ask: bool
) -> str:
    options = {"chat_template": _with_prelude(tokenizer.chat_template, ways), "tokenize": False}
    try:
        given = {"tools": list(tools), "add_generation_prompt": ask}
        return str(tokenizer.apply_chat_template(list(messages), **given, **options))
    except Exception:  # A template is a program, and raises what it likes.
        return ""
