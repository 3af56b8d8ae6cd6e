"""Put a row's images and sounds into its messages, wherever the row holds them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from callgrove.chat.image_places import loaded
from callgrove.chat.media import as_media, looks_like_media
from callgrove.data.columns import Columns
from callgrove.errors import InputError
from callgrove.records import IMAGE_MARK, Message
from callgrove.util.values import decoded

SOUNDS = ("audio", "audios", "audio_path", "audio_file", "audio_filepath", "audio_url")
_COLUMNS = ("images", "image", "image_path", "image_paths", "image_file", "image_url")
_PLACE = re.compile("<image>|<audio>")


def with_images(messages: Sequence[Message], row: Columns, folder: Path | None) -> list[Message]:
    """A column's images fill the places that the messages leave, or go before the first request."""
    has_images = row.is_mapped("images") or _holds_images(row.peek(*_COLUMNS), messages)
    sounds = [
        as_media(one, folder, is_sound=True)
        for key in SOUNDS
        if row.has(key)
        for one in _listed(row.take(key))
    ]
    if has_images or sounds:
        sources = [*(_listed(row.take(*_COLUMNS)) if has_images else ()), *sounds]
        places = sum(
            len(_PLACE.findall(m["content"])) + m.get("images", []).count(None) for m in messages
        )
        if places and places != len(sources):
            kind = "sounds" if sounds else "images"
            raise InputError(f"it has {len(sources)} {kind}, and its messages {places} places")
        if sources and not places:
            first = next((at for at, m in enumerate(messages) if m["role"] == "user"), 0)
            content = "<image>" * len(sources) + messages[first]["content"]
            messages = list(messages)
            messages[first] = {**messages[first], "content": content}
        remaining = iter(sources)
        messages = [_filled(message, remaining) for message in messages]
    return [loaded(message, folder) for message in messages]


def _holds_images(value: Any, messages: Sequence[Message]) -> bool:
    # A column called `image` may hold something else, such as a container's name.
    has_places = any(_PLACE.search(m["content"]) or None in m.get("images", ()) for m in messages)
    is_name = isinstance(value, str) and not value.lstrip().startswith(("[", "data:", "http"))
    return value is not None and (has_places or not is_name or looks_like_media(value))


def _listed(value: Any) -> list[Any]:
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    value = decoded(value, python=True)
    return list(value) if isinstance(value, list | tuple) else [value]


def _filled(message: Message, sources: Iterator[Any]) -> Message:
    own, images = iter(message.get("images", ())), []

    def mark(found: re.Match[str]) -> str:
        given = next(own) if found[0] == IMAGE_MARK else None
        images.append(next(sources) if given is None else given)
        return IMAGE_MARK

    text = message["content"]
    if "images" not in message and not _PLACE.search(text):
        return message
    text = text if "images" in message else text.replace(IMAGE_MARK, "")
    return {
        **message,
        "content": re.sub(f"{_PLACE.pattern}|{IMAGE_MARK}", mark, text),
        "images": images,
    }
