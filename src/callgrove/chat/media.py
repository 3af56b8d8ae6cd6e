"""Images and sounds as people give them: paths, bytes, data URLs, PIL images and arrays."""

import base64
import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from callgrove.chat import audio, images
from callgrove.errors import InputError
from callgrove.records import IMAGE_MARK, Audio, Image, Media
from callgrove.util.values import brief

MAX_BYTES = 64 * 2**20
_SUFFIXES = (*images.SUFFIXES, *audio.SUFFIXES)
_PARTS = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio")
_KEYS = (*_PARTS, "source", "bytes", "data", "base64", "url", "path")
_ANY = "data:image/any;base64,"
"""Begins the URL that is made of bare base64, whose bytes then say what it is."""


def is_media_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PARTS


def source_in(part: Mapping[str, Any]) -> Any:
    """The file in an OpenAI, Anthropic, MCP or Hugging Face object. None for a placeholder."""
    if audio.is_in_memory(part):
        return audio.as_file(part)
    key = next((key for key in _KEYS if part.get(key) is not None), None)
    value = part[key] if key else None
    is_base64 = (
        key in ("data", "base64") and isinstance(value, str) and not value.startswith("data:")
    )
    return f"{_ANY}{value}" if is_base64 else value


def as_media(given: Any, folder: Path | None = None, *, is_sound: bool = False) -> Media:
    """Read an image or a sound in any accepted form, and decode it once to check it.

    A data set's paths start at its `folder`, and are read again when needed. Any other file is
    held in memory, since an environment may write over it at its next step.
    """
    while isinstance(given, Mapping):
        given = source_in(given)
    if isinstance(given, Media):
        return given
    is_sound = is_sound or (isinstance(given, str | Path) and _names_a_sound(str(given)))
    noun = "sound" if is_sound else "image"
    if isinstance(given, str) and given.lstrip().startswith("data:"):
        return _checked(_from_url(given.strip()), f"the {noun} in a data URL", is_sound)
    if isinstance(given, str) and re.match(r"(?i)\s*https?://", given):
        raise InputError(f"the {noun} {brief(given)} is never fetched. Save it, and give its path")
    if isinstance(given, str | Path):
        file = _located(str(given).strip().removeprefix("file://"), folder, noun)
        return _checked(_read(file), f"the {noun} {file}", is_sound, str(file) if folder else None)
    if isinstance(given, bytes | bytearray):
        return _checked(bytes(given), f"the {noun} given as bytes", is_sound)
    if not images.is_in_memory(given):
        raise InputError(f"the {noun} must be a path, bytes or a data URL, not {brief(given)}")
    return _checked(images.as_file(given), "an image")


def as_sent(given: Any) -> Media:
    """One from a client, who must not be able to name a file of ours."""
    while isinstance(given, Mapping):
        given = source_in(given)
    if not (isinstance(given, str) and given.lstrip().startswith("data:")):
        raise InputError(f"{brief(given)} is never fetched. Send it as base64 or a data URL")
    return as_media(given)


def opened(image: Media) -> Any:
    """Decode an image to an upright PIL image in RGB."""
    return images.decoded(contents(image))


def contents(image: Media) -> bytes:
    if image.path is None:
        return image.data
    if _digest(data := _read(Path(image.path))) != image.digest:
        raise InputError(
            f"The {image.kind} {image.path} has changed since it was read. Put it back."
        )
    return data


def data_url(image: Media) -> str:
    return f"data:{image.kind}/{image.format};base64,{base64.b64encode(contents(image)).decode()}"


def media_taken_from(value: Any) -> tuple[Any, list[Media]]:
    """Replace each image or sound in a result with a mark. Text is never a path here."""
    found: list[Media] = []

    def marked(item: Any) -> Any:
        if _is_media(item):
            found.append(as_media(item))
            return IMAGE_MARK
        if isinstance(item, Mapping):
            return {key: marked(inner) for key, inner in item.items()}
        return list(map(marked, item)) if isinstance(item, list | tuple) else item

    result = marked(value)
    if isinstance(result, list) and found:  # Text and images in turn, as in a message.
        texts = [part["text"] if _is_text_part(part) else part for part in result]
        result = "\n".join(texts) if all(isinstance(text, str) for text in texts) else result
    return (result if found else value), found


def looks_like_media(value: Any) -> bool:
    """Whether a row's cell holds an image or a sound, or the path of one."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    while isinstance(first, Mapping):
        first = source_in(first)
    return _is_media(first) or (
        isinstance(first, str) and first.lower().rstrip("'\"] ").endswith(_SUFFIXES)
    )


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.keys() == {"type", "text"} and part["type"] == "text"


def _is_media(value: Any) -> bool:
    if isinstance(value, bytes | bytearray):
        return _begins_as_one(value)
    if isinstance(value, str):
        return (
            re.match(r"data:(image/(png|jpe?g|webp|gif)|audio/[\w-]+);base64,", value) is not None
        )
    if isinstance(value, Path):
        return value.suffix.lower() in _SUFFIXES
    if is_media_part(value):  # JSON that a tool fetched must not name our files.
        source = source_in(value)
        source = source_in(source) if isinstance(source, Mapping) else source
        return _is_media(source) or str(source).startswith(_ANY)
    return isinstance(value, Media) or images.is_in_memory(value) or audio.is_in_memory(value)


def _begins_as_one(data: bytes | bytearray) -> bool:
    return bool(images.BEGINNINGS.match(data) or audio.BEGINNINGS.match(data))


def _names_a_sound(text: str) -> bool:
    return text.lstrip().startswith("data:audio/") or text.rstrip().lower().endswith(audio.SUFFIXES)


def _from_url(url: str) -> bytes:
    header, _, body = url.partition(",")
    if header.endswith(";base64"):
        with suppress(ValueError):
            # Gemini's clients send the URL-safe alphabet. This takes the usual one too.
            return base64.urlsafe_b64decode("".join(body.split()) + "==")
    raise InputError(f"the data URL {brief(url)} is not valid base64")


def _located(name: str, folder: Path | None, noun: str) -> Path:
    # A list that was made on Windows has backslashes.
    texts = (name, name.replace("\\", "/"))
    with suppress(ValueError):  # As for a NUL.
        for start, text in product((folder or Path(), Path()), texts):
            if os.path.isfile(place := start / os.path.expanduser(text)):
                return place.absolute()
    where = f" in {folder.absolute()}" if folder and not Path(name).is_absolute() else ""
    raise InputError(f"the {noun} {brief(name)} does not exist{where}")


def _read(file: Path) -> bytes:
    """A row can name any file, so one that does not begin as ours do is left unread."""
    try:
        if not file.stat().st_size:  # So are pipes and devices, where a read may never return.
            return b""
        with file.open("rb") as stream:
            return stream.read(MAX_BYTES + 1) if _begins_as_one(stream.peek(32)) else b""
    except OSError as error:
        raise InputError(f"the file {file} cannot be read ({error.strerror})") from None


def _checked(data: bytes, name: str, is_sound: bool = False, path: str | None = None) -> Media:
    """Its first bytes say what it is. `is_sound` chooses the message for one that is neither."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB. Shrink it")
    is_sound = bool(audio.BEGINNINGS.match(data)) or (is_sound and not _begins_as_one(data))
    kind, measure = (Audio, audio.measured) if is_sound else (Image, images.measured)
    return kind(_digest(data), *measure(data, name), path, b"" if path else data)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
