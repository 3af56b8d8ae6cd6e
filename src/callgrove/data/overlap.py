"""Find the tasks whose requests are in a benchmark, so that they are not trained on."""

import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from callgrove.data.files.rows import read_rows
from callgrove.errors import InputError
from callgrove.records import Message

BFCL = "bfcl"
"""In `data.exclude`, this stands for every question in the installed `bfcl_eval`."""
BFCL_INSTALL = "pip install --no-deps bfcl-eval"
"""Its dependencies pin numpy, and are those of its handlers."""
RUN = 13
"""So many words in a row make a copy, as in GPT-3's test for contamination (arXiv:2005.14165)."""


class Requests:
    """The user's messages of some conversations, compared without case or punctuation."""

    def __init__(self, conversations: Iterable[Sequence[Message]]) -> None:
        self._runs = {run for messages in conversations for run in _runs_in(messages)}

    def overlap(self, messages: Sequence[Message]) -> bool:
        return not self._runs.isdisjoint(_runs_in(messages))


def installed_bfcl() -> Path:
    if not ((spec := importlib.util.find_spec("bfcl_eval")) and spec.origin):
        raise InputError(f"BFCL's tasks and checker are not installed. Run {BFCL_INSTALL}.")
    return Path(spec.origin).resolve().parent


def bfcl_conversations() -> Iterator[Sequence[Message]]:
    for file in sorted((installed_bfcl() / "data").glob("BFCL_*.json")):
        for row in read_rows(file):
            yield [message for turn in row.value.get("question", ()) for message in turn]


def _runs_in(messages: Sequence[Message]) -> Iterator[int]:
    """A shorter request counts whole if it opens its conversation, and a later "Thanks" not."""
    requests = (message["content"] for message in messages if message["role"] == "user")
    for number, text in enumerate(requests):
        words = tuple(re.findall(r"\w+", text.casefold()))
        yield from (hash(words[at : at + RUN]) for at in range(len(words) - RUN + 1))
        if words and not number:
            yield hash(words)
