"""Bring messages and calls, as people write them, to one shape."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from callgrove.chat.media import is_media_part, source_in
from callgrove.errors import InputError, suggest
from callgrove.records import IMAGE_MARK, Message, ToolCall
from callgrove.util.values import as_list, brief, decoded, lowered

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Where templates look for an assistant's thinking. Our messages use the first."""
TEXT_PARTS = ("text", "input_text", "output_text")
MAX_CALLS = 1000
"""The limit for one message, since pairing calls with their results takes quadratic time."""
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("function_response", "tool_response", "tool_result"), "tool"),
    "human": "user",
}


def as_message(given: object) -> Message:
    """A copy with text for content, and each call's arguments as a mapping.

    Any images or sounds are listed under `images`, not yet read, with a mark for each in the text.
    """
    message = lowered(given) if isinstance(given, Mapping) else {}
    if not isinstance(message.get("role"), str):
        raise InputError(f"a message must have a role and content, but one is {brief(given)}")
    if (role := _ROLES.get(message["role"].strip().lower())) is None:
        hint = suggest(message["role"].lower(), set(_ROLES.values()))
        raise InputError(f"a message has the role {message['role']!r}. {hint}")
    listed = [message.pop(key) for key in ("tool_calls", "function_call") if key in message]
    calls = [as_call(call) for value in listed if value for call in as_list(value, "tool_calls")]
    if len(calls) > MAX_CALLS:
        raise InputError(f"a message has {len(calls):,} calls, over the limit of {MAX_CALLS:,}")
    lists = ("images",) if role == "assistant" else ("images", "audio", "audios")
    if not message.keys() & {"content", *lists} and not calls:
        raise InputError(f"a message has no content: {brief(given)}")
    for key in lists:
        if key == "images" or message.get(key) is not None:
            message = _with_marks(message, message.pop(key, None), role)
    thoughts = [message.pop(key) for key in REASONING_KEYS if key in message]
    message |= {"role": role, "content": as_text(message.get("content", ""), data=role == "tool")}
    if any(thoughts):
        message["reasoning_content"] = as_text(next(filter(None, thoughts)))
    return message | ({"tool_calls": list(map(call_entry, calls))} if calls else {})


def _with_marks(message: dict[str, Any], listed: Any, role: str) -> dict[str, Any]:
    content = message.get("content", "")
    parts = content if isinstance(content, list | tuple) else [content]
    images = [source_in(part) for part in parts if is_media_part(part)]
    if images:
        texts = (None if is_media_part(p) else as_text([p]).replace(IMAGE_MARK, "") for p in parts)
        content = "".join(IMAGE_MARK if text is None else text for text in texts)
    images += message.get("images", ())
    if listed is not None:
        more = list(listed) if isinstance(listed, list | tuple) else [listed]
        images = more if images and all(one is None for one in images) else images + more
    if not images:
        return message
    if role == "assistant":
        raise InputError("an assistant's message cannot hold an image, since a model writes none")
    text = as_text(content, data=role == "tool")
    if text.count(IMAGE_MARK) != len(images):
        text = IMAGE_MARK * len(images) + text.replace(IMAGE_MARK, "")
    return message | {"content": text, "images": images}


def assistant_message(content: str, calls: Sequence[ToolCall] = (), reasoning: str = "") -> Message:
    optional = {"reasoning_content": reasoning, "tool_calls": list(map(call_entry, calls))}
    return {"role": "assistant", "content": content, **{k: v for k, v in optional.items() if v}}


def as_call(call: object) -> ToolCall:
    """Read a call from `{"name", "arguments"}`, alone or inside OpenAI's `function`."""
    if isinstance(call, ToolCall):
        return call
    outer = call if isinstance(call, Mapping) else {}
    function = decoded(outer.get("function") or outer)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a call must have a name and arguments, but one is {brief(call)}")
    key = next((key for key in ("arguments", "parameters") if key in function), None)
    if key is None and (others := set(function) - {"name", "id", "type"}):
        raise InputError(
            f"the call to {function['name']!r} has {', '.join(sorted(others))} and no `arguments`"
        )
    arguments = decoded(function.get(key))
    if not isinstance(arguments, Mapping) and arguments not in (None, ""):
        raise InputError(
            f"the arguments of {function['name']!r} must be a JSON object, not {brief(arguments)}"
        )
    identifier = None if outer.get("id") is None else str(outer["id"])
    return ToolCall(function["name"], dict(arguments or {}), identifier)


def call_entry(call: ToolCall) -> dict[str, Any]:
    entry = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return entry if call.id is None else {"id": call.id, **entry}


def call_id(*seed: object) -> str:
    """Nine letters and digits, which is all that Mistral's templates accept."""
    return hashlib.sha256(repr(seed).encode()).hexdigest()[:9]


def as_text(content: object, *, data: bool = False) -> str:
    """Text, or a list of text parts. With `data`, as for a tool's result, any JSON value."""
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and (content or not data):
        parts = list(map(_words, content))
        typed = all(isinstance(part, Mapping) and "type" in part for part in content)
        if all(isinstance(part, str) for part in parts) and (typed or not data):
            return "".join(map(str, parts))
    if data or isinstance(content, int | float):
        try:
            return json.dumps(content, ensure_ascii=False)
        except (TypeError, ValueError):
            pass
    raise InputError(f"a message's content must be text, not {brief(content)}")


def _words(part: object) -> object:
    """The text of a text part. Other parts, such as thinking, may have a `text` key too."""
    if isinstance(part, Mapping) and (part.get("type") or "text") in TEXT_PARTS:
        return part.get("text")
    return part
