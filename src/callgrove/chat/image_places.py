"""Where images and sounds stand: in a message, in what a template is given, and among the ids.

An image's embeddings have negative ids, made of its hash and their place in it. So two images
never share a prefix in a tree or a cache, and no sampled id can be taken for one.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from callgrove.chat.media import as_media
from callgrove.errors import InputError
from callgrove.records import IMAGE_MARK, Media, Message, images_in

PLACES = 2**16
"""The most embeddings that one image can have."""
_PARTS = {"image": {"type": "image"}, "audio": {"type": "audio_url", "audio_url": ""}}
"""What a template is given. Voxtral's looks at a sound's type, and Qwen2-Audio's at its key."""
_TAG = re.compile(f"{IMAGE_MARK}((?:image|audio)[0-9a-f]{{32}}){IMAGE_MARK}")


class MediaFormat(Protocol):
    """How a model takes images, or else sounds."""

    kind: str

    @property
    def placeholder(self) -> int:
        """The id that a template writes for an image, and that each of its embeddings has."""

    def ids(self, size: tuple[int, int]) -> Sequence[int]:
        """The ids that replace the placeholder, for an image of this size."""

    def save(self, folder: Path) -> None: ...


def key_of(image: Media) -> int:
    return int(image.digest, 16) % (2**63 // PLACES)


def loaded(message: Message, folder: Path | None = None) -> Message:
    """The message with each of its images read and checked."""
    if "images" not in message:
        return message
    if any(source is None for source in message["images"]):
        raise InputError("a message has a place for an image or a sound, but none is given for it")
    return {**message, "images": [as_media(source, folder) for source in message["images"]]}


def tagged(message: Message) -> Message:
    """Put each image's hash into the message's text, so that it survives joining and moving."""
    if "images" not in message:
        return message
    first, *pieces = message["content"].split(IMAGE_MARK)
    tags = (f"{IMAGE_MARK}{_name(image)}{IMAGE_MARK}" for image in message["images"])
    text = first + "".join(tag + piece for tag, piece in zip(tags, pieces, strict=True))
    return {key: value for key, value in message.items() if key != "images"} | {"content": text}


def in_parts(message: Message, *, always: bool) -> Message:
    """Turn the content into a list of text and image parts, if it has an image or `always`."""
    pieces = _TAG.split(message["content"])
    if len(pieces) == 1:
        return {**message, "content": [{"type": "text", "text": pieces[0]}]} if always else message
    parts: list[dict[str, Any]] = [
        _PARTS[piece[:5]] if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(pieces)
        if piece
    ]
    return {**message, "content": parts}


def expanded(
    ids: Sequence[int], given: Sequence[Message], fitted: Sequence[Message], form: MediaFormat
) -> Iterator[int]:
    by_digest = {_name(image): image for image in images_in(given)}
    digests = [digest for message in fitted for digest in _TAG.findall(message["content"])]
    if (count := ids.count(form.placeholder)) != len(digests) or set(digests) - by_digest.keys():
        roles = " or ".join(sorted({m["role"] for m in fitted if _TAG.search(m["content"])}))
        raise InputError(
            f"The chat template shows {count} of {len(digests)} {form.kind} files, which are in "
            f"{roles} messages. Give them in a user's message, or set chat.template."
        )
    images = map(by_digest.__getitem__, digests)
    for token in ids:
        yield from _ids_of(next(images), form) if token == form.placeholder else (token,)


def collapsed(ids: Sequence[int], media: Sequence[Media], form: MediaFormat) -> list[int | Media]:
    """Undo `expanded`, for a server that expands placeholders itself."""
    by_first_id = {-(key_of(one) * PLACES + 1): one for one in media}
    found: list[int | Media] = []
    at = 0
    while at < len(ids):
        if one := by_first_id.get(ids[at]):
            own = list(form.ids(one.size))
            before = own.index(form.placeholder)
            found[len(found) - before :], at = [one], at + len(own) - before
        else:
            found.append(ids[at])
            at += 1
    return found


def _name(media: Media) -> str:
    return media.kind + media.digest


def _ids_of(image: Media, form: MediaFormat) -> Iterator[int]:
    first, place = key_of(image) * PLACES, 0
    for token in form.ids(image.size):
        if token != form.placeholder:
            yield token
        elif (place := place + 1) < PLACES:
            yield -(first + place)
        else:
            raise InputError(f"An image takes over {PLACES:,} tokens. Set vision.max_pixels.")
