"""Recorded conversations as OpenAI messages: ShareGPT, Hermes, Glaive and Anthropic's HH."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from callgrove.chat.messages import as_call, as_message, assistant_message
from callgrove.chat.parsing import split_thinking
from callgrove.chat.values import as_list, brief, decoded, lowered
from callgrove.errors import InputError
from callgrove.records import Message, ToolCall

_HERMES_TOOLS = re.compile(r"<tools>\s*(?=[\[{])")
_NEXT_OBJECT = re.compile(r"[^, \n\t]")
_GLAIVE_CALL = re.compile(r"""\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(.*)'\s*\}""", re.DOTALL)


def as_messages(value: Any, name: str) -> list[Message]:
    """A list of messages in OpenAI's or ShareGPT's shape. Plain text is one from the user."""
    listed = decoded(value, python=True)
    if isinstance(value, str) and not _holds_messages(listed):
        if re.match(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", value, re.IGNORECASE):
            raise InputError(f"`{name}` looks like a list of messages, but is not valid JSON")
        return [{"role": "user", "content": value}] if value.strip() else []
    if isinstance(listed, Mapping) and listed and all(isinstance(v, list) for v in listed.values()):
        # Hugging Face datasets store a sequence of objects as an object of lists.
        listed = [
            dict(zip(listed, values, strict=True)) for values in zip(*listed.values(), strict=True)
        ]
    return [_message(item) for item in as_list(listed, name)]


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and not lowered(value).keys().isdisjoint(("role", "from"))


def from_hermes(messages: list[Message]) -> tuple[list[Message], list[Any] | None]:
    """With Hermes's tags as calls and results; and the tools, if the system message lists them."""
    tools, system = None, messages[0]["content"] if messages[0]["role"] == "system" else ""
    if (start := _HERMES_TOOLS.search(system)) and (
        listings := _cut_out("tools", system[start.start() :])[0]
    ):
        tools = _objects(listings[0].strip(), "the system message's <tools>")
        rest = _without_format_instructions(system)
        messages = [{"role": "system", "content": rest}] * bool(rest) + messages[1:]
    return [plain for message in messages for plain in _untagged(message)], tools


def from_glaive(system: str, chat: str) -> tuple[list[Message], list[Any]]:
    """glaive-function-calling-v2's two columns of text, as messages and tools."""
    system = system.strip().removeprefix("SYSTEM:")
    words, brace, listing = system.partition("{")
    tools = _objects(brace + listing, "`system`")
    words = re.sub(r"Use them if required\s*-\s*$", "", words).strip()
    messages: list[Message] = [{"role": "system", "content": words}] * bool(words)
    # Some copies shorten the speaker to `A:`, which in others begins a multiple-choice option.
    speakers = f"USER|FUNCTION RESPONSE|{'ASSISTANT' if 'ASSISTANT:' in chat else 'A'}"
    _, *pieces = re.split(rf"(?:^|\n|<\|endoftext\|>)[ \t]*({speakers}):", chat.strip())
    for speaker, text in zip(pieces[::2], pieces[1::2], strict=True):
        text = text.replace("<|endoftext|>", "").strip()
        said, called, call = text.partition("<functioncall>")
        if speaker in ("USER", "FUNCTION RESPONSE"):
            messages.append({"role": "user" if speaker == "USER" else "tool", "content": text})
        elif quoted := _GLAIVE_CALL.fullmatch(call.strip()):
            made = as_call({"name": quoted[1], "arguments": quoted[2].replace("\\'", "'")})
            messages.append(assistant_message(said.strip(), [made]))
        else:
            messages.append(assistant_message(said.strip(), _calls(call) if called else ()))
    return messages, tools


def from_transcript(text: str) -> list[Message]:
    """`\\n\\nHuman: ...\\n\\nAssistant: ...`, as in Anthropic's HH pairs."""
    _, *pieces = re.split(r"(?:\A\s*|\n\n)(Human|Assistant):", text)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [as_message({"role": role, "content": said.strip()}) for role, said in turns]


def _holds_messages(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(is_message(decoded(item)) for item in items)


def _message(item: Any) -> Message:
    entry = lowered(item) if isinstance(item, Mapping) else {}
    if "from" in entry and "role" not in entry:
        entry["role"] = entry.pop("from")
    if "value" in entry and "content" not in entry:
        entry["content"] = entry.pop("value")
    if str(entry.get("role")).strip().lower() in ("function_call", "tool_call"):
        made = entry.get("content", "")
        reasoning, rest = split_thinking(made) if isinstance(made, str) else ("", made)
        return assistant_message("", _calls(rest), reasoning)
    return as_message(entry or item)


def _calls(value: Any) -> list[ToolCall]:
    if (
        isinstance(value, str)
        and (tagged := _cut_out("tool_call", value)[0])
        and value.lstrip()[0] == "<"
    ):
        return [call for text in tagged for call in _calls(text)]
    if not isinstance(listed := decoded(value, python=True), list | dict):
        raise InputError(f"a recorded call is not valid JSON: {brief(value)}")
    return list(map(as_call, as_list(listed, "function_call")))


def _untagged(message: Message) -> Iterator[Message]:
    content = message["content"]
    if message["role"] == "assistant" and "<tool_call>" in content and "tool_calls" not in message:
        reasoning, said = split_thinking(content)
        bodies, said = _cut_out("tool_call", said or "")
        calls = [call for body in bodies for call in _calls(_trimmed(body))]
        if "<tool_call>" in said:
            raise InputError("a recorded <tool_call> is not closed")
        yield {**message, **assistant_message(said.strip(), calls, reasoning)}
    elif content.lstrip().startswith("<tool_response>"):
        results, rest = _cut_out("tool_response", content)
        plain = [{"role": "tool", "content": text.strip()} for text in results]
        yield from [message] if rest.strip() else plain
    else:
        yield message


def _cut_out(tag: str, text: str, gap: str = "") -> tuple[list[str], str]:
    """What each pair of these tags holds, and the text with `gap` in each pair's place."""
    inside, outside, at = [], [], 0
    opening, closing = f"<{tag}>", f"</{tag}>"
    while (start := text.find(opening, at)) >= 0 and (end := text.find(closing, start)) >= 0:
        outside.append(text[at:start])
        inside.append(text[start + len(opening) : end])
        at = end + len(closing)
    return inside, gap.join([*outside, text[at:]])


def _trimmed(body: str) -> str:
    """Some published rows spell their line breaks as a backslash and an n."""
    blanked = body.replace("\\n", "  ")
    return body[len(blanked) - len(blanked.lstrip()) : len(blanked.rstrip())]


def _without_format_instructions(system: str) -> str:
    """The model's own template says how to call tools, and a second format would contradict it."""
    for tag in ("tools", "tool_call"):
        system = _cut_out(tag, system, gap="<tools>")[1]
    sentences = re.split(r"(?<=[.!?])[ \t]+|\n", system)
    about_format = re.compile(r"</?tool(s|_call|_response)>|json schema|^\s*[\[{]", re.IGNORECASE)
    return " ".join(s.strip() for s in sentences if s.strip() and not about_format.search(s))


def _objects(text: str, where: str) -> list[Any]:
    """A list, or JSON objects one after another."""
    if isinstance(whole := decoded(text, python=True), list):
        return whole
    found, end = [], 0
    while start := _NEXT_OBJECT.search(text, end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, start.start())
        except ValueError as error:
            raise InputError(f"a tool in {where} is not valid JSON ({error})") from None
        found.append(value)
    return found
