"""Convert the conversations in datasets and logs to OpenAI's messages.

A message's other keys are used or refused, where they would affect the prompt or the loss.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from callgrove.chat.apis.parts import one_reply
from callgrove.chat.media import is_media_part
from callgrove.chat.messages import TEXT_PARTS, as_call, as_message, as_text, assistant_message
from callgrove.chat.parsing import split_thinking
from callgrove.data.layouts import api_logs
from callgrove.data.layouts.call_text import read_text
from callgrove.data.layouts.tools_in_text import json_objects
from callgrove.errors import InputError
from callgrove.records import Message, Reply
from callgrove.util.values import as_list, brief, decoded, lowered

_CALLING = ("function_call", "tool_call", "tool_calls")
"""The roles, and the types of part, whose content is calls."""
_GLAIVE_CALL = re.compile(r"""\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(.*)'\s*\}""", re.DOTALL)
USED = frozenset(
    "role content images name tool_calls tool_call_id reasoning_content weight".split()
)
_MASKS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask"), True),
    **dict.fromkeys(("step_loss_mask", "train", "training", "trainable", "learn"), True),
    "masked": False,
}
"""Other trainers' names for OpenAI's `weight`, each with the value that means "learn this"."""
_AFFECTS_TRAINING = re.compile(
    r"mask|loss|weight|train|learn|label|reward|rating|reject|ignore|skip|exclude|calls?$|^tools$"
    r"|function|argument|action|observation|recipient|channel|prefix|thought|think|reasoning"
    r"|audio|video|image|files?$|attachment|document|context|text|value"
)
_ONLY_DESCRIBES = re.compile(r"(id|ids|signature|tokens|time|count|length|type|encrypted.*)$")


def as_messages(value: Any, name: str) -> list[Message]:
    """A list of messages in any of the known shapes. Plain text is one from the user."""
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
    return with_replies_joined(map(_message, api_logs.translated(as_list(listed, name))))


def replies_in(value: Any) -> list[Message] | None:
    """The messages of an answer that is an assistant's messages, or an API's response."""
    given = decoded(value, python=True)
    items = api_logs.logged_reply(given) or ([given] if isinstance(given, Mapping) else given)
    if not isinstance(items, list | tuple) or not items:
        return None
    first = lowered(one) if isinstance(one := decoded(items[0]), Mapping) else {}
    speaker = str(first.get("role", first.get("from"))).strip().lower()
    is_reply = speaker in ("assistant", "gpt", "model", *_CALLING)
    # An expected call may have a `type` too, but no `call_id`.
    is_output = api_logs.is_item(first) and (first["type"] == "reasoning" or "call_id" in first)
    return as_messages(items, "answer") if is_reply or is_output else None


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return api_logs.is_item(value) or not lowered(value).keys().isdisjoint(("role", "from"))


def with_replies_joined(messages: Iterable[Message]) -> list[Message]:
    """Join neighbouring assistant messages that are one reply: its thinking, text and calls."""
    turns: list[list[Message]] = []
    for message in messages:
        before = turns[-1][-1] if turns else {"role": None}
        only_thinks = not before.get("content") and "tool_calls" not in before
        is_same_turn = "tool_calls" in message or only_thinks
        if before["role"] == message["role"] == "assistant" and is_same_turn:
            turns[-1].append(message)
        else:
            turns.append([message])
    for turn in turns:
        if len(turn) > 1 and len(set(map(is_learned, turn))) > 1:
            raise InputError(
                "neighbouring assistant messages are one reply, which is learned whole, but only "
                "some are masked. Mask all or none"
            )
    return [as_message(one_reply(turn, "\n")) if turn[1:] else turn[0] for turn in turns]


def from_glaive(system: str, chat: str) -> tuple[list[Message], list[Any]]:
    """glaive-function-calling-v2's two columns of text, as messages and tools."""
    system = system.strip().removeprefix("SYSTEM:")
    intro, brace, listing = system.partition("{")
    tools = json_objects(brace + listing, "`system`")
    intro = re.sub(r"Use them if required\s*-\s*$", "", intro).strip()
    messages: list[Message] = [{"role": "system", "content": intro}] if intro else []
    # Some copies shorten the speaker to `A:`, which in others begins a multiple-choice option.
    speakers = f"USER|FUNCTION RESPONSE|{'ASSISTANT' if 'ASSISTANT:' in chat else 'A'}"
    _, *pieces = re.split(rf"(?:^|\n|<\|endoftext\|>)[ \t]*({speakers}):", chat.strip())
    for speaker, text in zip(pieces[::2], pieces[1::2], strict=True):
        text = text.replace("<|endoftext|>", "").strip()
        words, called, call = text.partition("<functioncall>")
        if speaker in ("USER", "FUNCTION RESPONSE"):
            messages.append({"role": "user" if speaker == "USER" else "tool", "content": text})
        elif quoted := _GLAIVE_CALL.fullmatch(call.strip()):
            made = as_call({"name": quoted[1], "arguments": quoted[2].replace("\\'", "'")})
            messages.append(assistant_message(words.strip(), [made]))
        else:
            calls = _calls(call).tool_calls if called else ()
            messages.append(assistant_message(words.strip(), calls))
    return messages, tools


def from_transcript(text: str) -> list[Message]:
    """`\\n\\nHuman: ...\\n\\nAssistant: ...`, as in Anthropic's HH pairs."""
    _, *pieces = re.split(r"(?:\A\s*|\n\n)(Human|Assistant):", text)
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [as_message({"role": role, "content": words.strip()}) for role, words in turns]


def _holds_messages(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(is_message(decoded(item)) for item in items)


def _message(item: Any) -> Message:
    entry = _with_weight(lowered(item)) if isinstance(item, Mapping) else {}
    if "from" in entry and "role" not in entry:
        entry["role"] = entry.pop("from")
    if "value" in entry and "content" not in entry:
        entry["content"] = entry.pop("value")
    if entry.get("refusal") and not entry.get("content"):
        entry["content"] = entry.pop("refusal")
    if str(entry.get("role")).strip().lower() in _CALLING:
        made = _calls(entry.get("content", ""))
        entry |= assistant_message(made.content, made.tool_calls, made.reasoning)
    elif isinstance(entry.get("content"), list | tuple) and entry["content"]:
        entry = _with_parts_read(entry)
    _check_keys(message := as_message(entry or item))
    return message


def _with_parts_read(entry: dict[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory's and torchtune's parts hold a `value` or `content`, of any kind."""
    shown: list[Any] = []
    others: list[Message] = []
    for part in entry["content"]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in (*TEXT_PARTS, *_CALLING, "reasoning") and not is_media_part(part):
            shown.append(part)
            continue
        if masks := [key for key in (*_MASKS, "mask") if part.get(key) is not None]:
            raise InputError(f"a part of a message has `{masks[0]}`, and a reply is learned whole")
        value = next(
            (part[k] for k in ("text", "value", "content") if part.get(k) is not None), part
        )
        if kind in _CALLING:
            others.append(assistant_message("", _calls(value).tool_calls))
        elif kind == "reasoning":
            others.append(assistant_message("", reasoning=as_text(value)))
        else:
            key = "text" if kind in TEXT_PARTS else "image"
            shown.append(part if value is part else {**part, key: value})
    if others:
        entry = one_reply([entry | {"content": ""}, *others])
    return entry | {"content": shown}


def _calls(value: Any) -> Reply:
    """Parse a value that the file marks as calls, in whatever syntax."""
    reasoning, rest = split_thinking(value) if isinstance(value, str) else ("", value)
    if isinstance(listed := decoded(rest, python=True), list | dict):
        return Reply("", list(map(as_call, as_list(listed, "function_call"))), reasoning=reasoning)
    if not (reply := read_text(as_text(value), (), has_result=True)).tool_calls:
        raise InputError(f"a recorded call is not valid JSON, or any known syntax: {brief(value)}")
    return reply


def _with_weight(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Rename any loss mask in a message, whose keys are in lower case, to a `weight` of 0."""
    masks = {key: _as_bool(key, entry[key]) is _MASKS[key] for key in _MASKS if key in entry}
    if len(set(masks.values())) > 1:
        raise InputError(f"a message's `{'` and `'.join(masks)}` disagree. Keep one")
    others = masks.keys() - {"weight"}
    kept = {key: value for key, value in entry.items() if key not in others}
    return kept if all(masks.values()) or not others else kept | {"weight": 0}


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and _as_bool("weight", message.get("weight", 1))


def _check_keys(message: Message) -> None:
    for key, value in message.items():
        if key in USED or (isinstance(value, str | list | tuple | Mapping) and not value):
            continue
        if _AFFECTS_TRAINING.search(key) and not _ONLY_DESCRIBES.search(key):
            fix = "Give `weight` 0 on a reply that is not to be learned, and remove it"
            if not re.search("mask|loss|weight|train|learn|label|ignore|skip|exclude", key):
                fix = "Put it in `content` or `tool_calls`, or remove it"
            raise InputError(f"a message has `{key}`, which would be ignored. {fix}")


def _as_bool(key: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "1.0", "true", "0", "0.0", "false"):
        raise InputError(f"a message has the {key} {value!r}. Give 0 or 1")
    return text in ("1", "1.0", "true")
