"""Find the tasks whose requests are in a benchmark, so that they are not trained on."""

import importlib.util
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path

from callgrove.data.files.rows import read_rows
from callgrove.errors import InputError
from callgrove.records import Message

BFCL = "bfcl"
"""In `data.exclude`, this stands for every question in the installed `bfcl_eval`."""
BFCL_INSTALL = "pip install --no-deps bfcl-eval"
"""Its dependencies pin numpy, and are those of its handlers."""
RUN = 60
"""So many letters in a row make a copy. It is about the 13 words of arXiv:2005.14165."""
SHORTEST = 20
"""A first request with fewer letters, such as "Hello", is inside too many others to look for."""
_TEMPLATE = 10
"""A sentence that is in more requests than this is their template's, and tells none apart."""
_SENTENCE_END = re.compile(r"\n|(?<=[.?!:])\s")
_WORD = re.compile(r"[^\W_]+")
_Sentences = tuple[tuple[str, ...], ...]


class Requests:
    """The user's messages of some conversations, compared by their letters and digits alone."""

    def __init__(self, conversations: Iterable[Sequence[Message]]) -> None:
        requests = set(chain.from_iterable(map(_requests, conversations)))
        uses = Counter(one for _, sentences in requests for one in set(sentences))
        self._template = {sentence for sentence, count in uses.items() if count > _TEMPLATE}
        self._whole = {_letters(sentences) for is_first, sentences in requests if is_first} - {""}
        self._runs: dict[str, set[str]] = defaultdict(set)
        for is_first, sentences in requests:
            for at, run in enumerate(self._runs_in(sentences)):
                if len(run) >= (SHORTEST if is_first and not at else RUN):
                    self._runs[run[:SHORTEST]].add(run)

    def overlap(self, messages: Sequence[Message]) -> bool:
        for is_first, sentences in _requests(messages):
            if is_first and _letters(sentences) in self._whole:
                return True
            for run in self._runs_in(sentences):
                if any(map(run.startswith, self._runs.get(run[:SHORTEST], ()))):
                    return True
        return False

    def _runs_in(self, sentences: _Sentences) -> Iterator[str]:
        """Up to `RUN` letters from the start of each word."""
        words = [word for one in sentences if one not in self._template for word in one]
        letters = "".join(words)
        return (letters[at : at + RUN] for at in accumulate(map(len, words), initial=0))


def installed_bfcl(other_fix: str = "") -> Path:
    if not ((spec := importlib.util.find_spec("bfcl_eval")) and spec.origin):
        raise InputError(
            f"BFCL's tasks and checker are not installed. Run {BFCL_INSTALL}{other_fix}."
        )
    return Path(spec.origin).resolve().parent


def bfcl_conversations() -> Iterator[Sequence[Message]]:
    for file in sorted((installed_bfcl(", or set data.exclude=null") / "data").glob("BFCL_*.json")):
        for row in read_rows(file):
            yield [message for turn in row.value.get("question", ()) for message in turn]


def _requests(messages: Sequence[Message]) -> Iterator[tuple[bool, _Sentences]]:
    """Each message of the user's, with whether it is the first."""
    texts = (message["content"] for message in messages if message["role"] == "user")
    for number, text in enumerate(texts):
        parts = _SENTENCE_END.split(unicodedata.normalize("NFKC", text).casefold())
        yield not number, tuple(filter(None, (tuple(_WORD.findall(part)) for part in parts)))


def _letters(sentences: _Sentences) -> str:
    return "".join(chain.from_iterable(sentences))
