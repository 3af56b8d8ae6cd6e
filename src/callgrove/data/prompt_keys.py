"""Short hashes by which tasks are kept on one side of a split, in one run and across runs."""

import hashlib
import json
from collections.abc import Iterator, Sequence

from callgrove.records import Message, Task

SPLIT_KEY = "split_key"
"""Tasks with the same value in this column stay on one side of a held-out split."""
DERIVED_FROM = "derived_from_prompt"
"""A derived task has its source's key in this column, and counts as that prompt in any split."""


def prefix_keys(messages: Sequence[Message]) -> Iterator[str]:
    """The key of `messages[:n]`, for each n from 0 to all of them.

    A key is the same for prompts that differ only in system message, letter case or spacing.
    """
    digest, gap = hashlib.sha256(), ""
    yield digest.hexdigest()[:16]
    for message in messages:
        if message["role"] != "system":
            calls = [call["function"] for call in message.get("tool_calls", ())]
            images = "".join(image.digest for image in message.get("images", ()))
            words = " ".join(f"{message['content']} {calls}{images}".casefold().split())
            digest.update(f"{gap}{words}".encode(errors="replace"))
            gap = " "
        yield digest.hexdigest()[:16]


def content_key(messages: Sequence[Message]) -> str:
    return list(prefix_keys(messages))[-1]


def split_key_hash(task: Task) -> str | None:
    """The hash of the task's `split_key`, if it has one."""
    if (key := task.extra.get(SPLIT_KEY)) is None:
        return None
    return hashlib.sha256(json.dumps(str(key)).encode()).hexdigest()[:16]
