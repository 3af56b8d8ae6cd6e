"""Guess a reply's next tokens from its own prompt and from other replies, with no second model.

A call mostly copies names and values from its prompt, and samples mostly agree. The sampler checks
each guess against the token that it draws, so drafts change the time and never the reply.
"""

from collections import Counter
from collections.abc import Collection, Sequence

MOST_TOKENS = 12
STEP_TOKENS = 32
"""What a step costs a CPU by itself, in tokens: it reads every weight, however few the rows."""
_MATCHES = (8, 4, 2, 1)
"""How many of the last tokens must have occurred before. The longest match is the surest."""
_MOST_REMEMBERED = 2**19
_CHARACTERS = 0x110000

Source = tuple[str, int]
"""Where a guess comes from, and the length of its match."""


def as_text(tokens: Sequence[int]) -> str:
    """A character for each id, since `str` searches fast. Images, which are negative, are alike."""
    return "".join([chr(token if 0 <= token < _CHARACTERS else 0) for token in tokens])


class Drafter:
    """Learns how often each kind of guess is right, and drafts only those that pay."""

    def __init__(self) -> None:
        self._replies: dict[str, str] = {}
        """What a reply went on with, after each run of tokens."""
        self._tried, self._right = Counter[Source](), Counter[Source]()

    def drafts(self, rows: Collection[tuple[str, int]]) -> dict[tuple[str, int], list[int]]:
        """For each distinct text and room, or for none: few drafts would not save a step."""
        drafts = {row: self.draft(*row, len(rows)) for row in rows}
        with_room = [draft for (_, room), draft in drafts.items() if room]
        return drafts if 2 * sum(map(bool, with_room)) >= len(with_room) else {}

    def draft(self, text: str, room: int, rows: int) -> list[int]:
        """At most `room` tokens to follow `text`, which is one of so many distinct `rows`."""
        # A right guess saves a token and its share of a step, and any guess costs a token.
        least, chance, tail = rows / (rows + STEP_TOKENS), 1.0, text[-_MATCHES[0] :]
        drafted: list[int] = []
        while len(drafted) < min(room, MOST_TOKENS) and (guesses := self._guesses(text, tail)):
            source = max(guesses, key=self._chance)
            if (chance := chance * self._chance(source)) <= least:
                break
            drafted.append(ord(guesses[source]))
            tail += guesses[source]
        return drafted

    def extended(self, text: str, token: int) -> str:
        """Learn from a token that was sampled after `text`."""
        character = as_text([token])
        for source, guess in self._guesses(text, text).items():
            self._tried[source] += 1
            self._right[source] += guess == character
        if len(self._replies) > _MOST_REMEMBERED:
            self._replies.clear()
        self._replies.update((text[-length:], character) for length in _MATCHES)
        return text + character

    def _chance(self, source: Source) -> float:
        """Before any is tried, a longer match is taken for likelier."""
        length = source[1]
        return (self._right[source] + 4 * length / (length + 3)) / (self._tried[source] + 4)

    def _guesses(self, text: str, tail: str) -> dict[Source, str]:
        """What followed the longest end of `tail`: last in `text`, and last in any reply."""
        guesses = {}
        for end in (tail[-length:] for length in _MATCHES):
            if (place := text.rfind(end, 0, -1)) >= 0:
                guesses["own", len(end)] = text[place + len(end)]
                break
        for end in (tail[-length:] for length in _MATCHES):
            if end in self._replies:
                guesses["replies", len(end)] = self._replies[end]
                break
        return guesses
