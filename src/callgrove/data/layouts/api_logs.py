"""Logs of OpenAI's, Anthropic's and Gemini's APIs, read by the endpoint's translations."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from callgrove.chat.apis import anthropic, gemini, responses
from callgrove.chat.apis.media_tags import with_tags, without_tags
from callgrove.chat.apis.parts import Json, one_reply
from callgrove.errors import InputError, LeftOut
from callgrove.util.values import as_list, brief, decoded, lowered

_ANTHROPIC, _GEMINI = TypeAdapter(anthropic.Message), TypeAdapter(gemini.Content)
_RESPONSES: TypeAdapter[Any] = TypeAdapter(responses.Item)
_GEMINI_TOOLS = TypeAdapter(gemini.Tools)
_OWN_KEYS = set("type id status role content parts call_id name arguments output summary".split())
_CONVERSATIONS = ("messages", "contents", "input")
_FINISHED = "stop end_turn stop_sequence eos tool_calls tool_use function_call completed".split()
"""The finish reasons of a reply that was not cut off."""


def as_plain_row(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A logged request, with its conversation, tools and system text under the usual names."""
    if row.keys().isdisjoint((*_CONVERSATIONS, "prompt", "question", "query")):
        row = _with_request_opened(row)
    kept_elsewhere = ["previous_response_id", "cachedContent", "cached_content"]
    if "input" in row and not isinstance(decoded(row.get("conversation")), list):
        kept_elsewhere.append("conversation")
    for key in kept_elsewhere:
        if row.get(key):
            raise InputError(f"its `{key}` stands for messages that the row does not hold")
    about = decoded(row.get("metadata")) if "messages" in row and not row.get("tools") else None
    if isinstance(about, Mapping) and about.get("tools"):  # As in NVIDIA's Nemotron sets.
        row = {**row, "tools": about["tools"]}
    if row.get("contents") is not None and "messages" not in row:
        return _from_gemini(row)
    if isinstance(row.get("instructions"), str) and "input" in row and "system" not in row:
        return {"system" if key == "instructions" else key: value for key, value in row.items()}
    return row


def _with_request_opened(row: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in ("request", "body", "params"):
        request = decoded(row.get(key), python=True)
        if isinstance(request, Mapping) and request.keys() & _CONVERSATIONS:
            response = decoded(row.get("response"), python=True)
            if isinstance(response, Mapping) and "role" not in response:
                failure = response.get("error") or (response.get("body") or {}).get("error")
                if failure:
                    raise LeftOut("their request got an error, and no reply")
                if not logged_reply(response):
                    raise InputError(f"its `response` is of no known API: {brief(response)}")
            return {**request, **{name: value for name, value in row.items() if name != key}}
    return row


def logged_reply(value: Any) -> list[Any] | None:
    """The messages or items of a response, as any of the APIs gives it."""
    if not isinstance(value, Mapping):
        return None
    if isinstance(body := value.get("body"), Mapping):  # A batch's result.
        return logged_reply(body)
    listed = value.get("choices") or value.get("candidates")
    first = listed[0] if isinstance(listed, list) and isinstance(listed[0], Mapping) else {}
    if isinstance(message := first.get("message") or first.get("content"), Mapping):
        items = [{"role": "model" if "parts" in message else "assistant", **message}]
    elif isinstance(output := value.get("output"), list) and any(map(is_item, output)):
        items = output
    elif "stop_reason" in value and value.get("role") == "assistant":
        items = [{"role": "assistant", "content": value.get("content")}]
    elif "done" in value and isinstance(value.get("message"), Mapping):  # Ollama's own.
        items = [value["message"]]
    else:
        return None
    ends = [first.get("finish_reason"), first.get("finishReason")]
    for end in filter(None, [*ends, *map(value.get, ("stop_reason", "status", "done_reason"))]):
        if str(end).lower() not in _FINISHED:
            raise InputError(f"its logged reply was cut off ({end})")
    return items


def is_item(value: Any) -> bool:
    """Whether it is one of Responses' items, which need no role."""
    kinds = ("message", "reasoning", "function_call", "function_call_output")
    if not isinstance(value, Mapping) or value.get("type") not in kinds:
        return False
    return value["type"] == "message" or not value.get("role")


def translated(items: Sequence[Any]) -> Iterator[Any]:
    """A conversation's entries in OpenAI's shape. Those that no other API wrote stay as given."""
    blocks = [block for item in items for block in _blocks(item) if isinstance(block, Mapping)]
    is_anthropic = any(block.get("type") in anthropic.OWN_BLOCKS for block in blocks)
    for item in items:
        given = lowered(item) if isinstance(item, Mapping) else {}
        if "parts" in given and "content" not in given:
            parts = [{"text": p} if isinstance(p, str) else p for p in _blocks(given)]
            yield from _entries(_GEMINI, given | {"parts": parts})
        elif is_anthropic and given.get("role") in ("user", "assistant"):
            yield from _entries(_ANTHROPIC, given)
        elif is_item(given) or (
            "type" in given and "role" not in given and "call" in given["type"]
        ):
            yield from _entries(_RESPONSES, given)
        else:
            yield item


def _blocks(item: Any) -> list[Any]:
    given = lowered(item) if isinstance(item, Mapping) else {}
    content = given.get("content", given.get("parts"))
    return list(content) if isinstance(content, list | tuple) else []


def _entries(kind: TypeAdapter[Any], item: Json) -> list[Json]:
    """Translate one item to messages, each of which keeps its other keys, such as a mask."""
    images: list[Any] = []
    own = with_tags({key: item[key] for key in item.keys() & _OWN_KEYS}, images)
    entries = list(_validated(kind, own).entries())
    if entries and all(entry["role"] == "assistant" for entry in entries):
        entries = [one_reply(entries)]
    entries = [without_tags(entry, images) for entry in entries]
    others = {key: value for key, value in item.items() if key not in _OWN_KEYS}
    return [
        others | {key: v for key, v in entry.items() if v or key == "content"} for entry in entries
    ]


def _from_gemini(row: Mapping[str, Any]) -> Mapping[str, Any]:
    contents = decoded(row["contents"], python=True)
    if not isinstance(contents, list) or not any(map(_blocks, contents)):
        return row  # Some other column of that name.
    plain = {key: value for key, value in row.items() if key != "contents"} | {"messages": contents}
    if isinstance(settings := plain.get("config"), Mapping):  # As the Python client takes them.
        plain = {**settings, **plain}
    for key in ("systemInstruction", "system_instruction"):
        if isinstance(system := decoded(plain.pop(key, None)), Mapping):
            plain["system"] = _validated(_GEMINI, system).text()
        elif system:
            plain["system"] = system
    if plain.get("tools"):
        groups = [_validated(_GEMINI_TOOLS, one) for one in as_list(plain["tools"], "tools")]
        if own := [key for group in groups for key in group.model_extra]:
            raise InputError(f"the tool `{own[0]}` is the API's own, and has no `parameters`")
        plain["tools"] = [function for group in groups for function in group.functions()]
    if "candidates" in plain:
        plain["response"] = {"candidates": decoded(plain.pop("candidates"))}
    return plain


def _validated(kind: TypeAdapter[Any], given: Any) -> Any:
    try:
        return kind.validate_python(given)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda one: len(one["loc"]))
        place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
        raise InputError(
            f"`{place or 'type'}` cannot be read in {brief(given)}: {problem['msg']}"
        ) from None
