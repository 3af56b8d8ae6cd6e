"""The APIs' translations take text alone, so an image or a sound passes as a numbered tag."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from callgrove.chat.apis.parts import Json
from callgrove.chat.media import is_media_part, source_in
from callgrove.chat.messages import TEXT_PARTS
from callgrove.records import IMAGE_MARK
from callgrove.util.secrets import new_key
from callgrove.util.values import decoded

_OURS = f"{IMAGE_MARK}{new_key()}"
"""No text that a user wrote can pass for a tag."""
_TAG = re.compile(rf"{re.escape(_OURS)}:(\d+){IMAGE_MARK}")
_LISTS = ("messages", "input", "contents", "content", "parts", "output")
_OBJECTS = ("functionResponse", "function_response")


def with_tags(holder: Json, sources: list[Any]) -> Json:
    """A request or one of its items, with what each tag stands for added to `sources`."""

    def tagged(block: Any) -> Any:
        if not isinstance(block, Mapping):
            return block
        inline = block.get("inlineData") or block.get("inline_data")
        if not inline and not is_media_part(block):
            return block if block.get("type") in TEXT_PARTS else with_tags(dict(block), sources)
        sources.append(inline or source_in(block))
        tag = {"text": f"{_OURS}:{len(sources) - 1}{IMAGE_MARK}"}
        return tag if inline else {"type": "text", **tag}

    changed = dict(holder)
    for key in _LISTS:
        if isinstance(holder.get(key), list):
            changed[key] = list(map(tagged, holder[key]))
    for key in _OBJECTS:
        if isinstance(holder.get(key), dict):
            changed[key] = with_tags(holder[key], sources)
    if holder.get("type") == "tool_use":  # A table holds it as text, or pads an empty one away.
        changed["input"] = decoded(holder.get("input") or {})
    return changed


def without_tags(message: Mapping[str, Any], sources: Sequence[Any]) -> Json:
    """The translated message, with a mark in its content for each of its `images`."""
    texts = _TAG.split(message.get("content", ""))
    if len(texts) == 1:
        return dict(message)
    content = IMAGE_MARK.join(text.replace(IMAGE_MARK, "") for text in texts[::2])
    return {**message, "content": content, "images": [sources[int(n)] for n in texts[1::2]]}
