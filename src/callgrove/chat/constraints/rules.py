"""Write a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from callgrove.chat.constraints.frames import CALL_ID

ANY_TEXT = "(?s:.*)"
_JSON_LEXEME = r'"\w+"|[:,] ?|[{}\[\]]'


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def escaped(text: str) -> str:
    """For a regular expression between slashes."""
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


def one_of_ids(ids: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(ids)), key=lambda pair: pair[1] - pair[0])
    spans = ([token for _, token in run] for _, run in runs)
    return f"<[{','.join(f'{s[0]}-{s[-1]}' if len(s) > 1 else str(s[0]) for s in spans)}]>"


class Rules:
    def __init__(self, controls: Mapping[str, int]) -> None:
        """`controls` are the tokens that a grammar names by id, and that no text matches."""
        self.controls = controls
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def add(self, body: str, options: str = "") -> str:
        """The name of a rule with this body."""
        if (body, options) not in self._names:
            name = self._names[body, options] = self.new_name()
            self.lines.append(f"{name}{options}: {body}")
        return self._names[body, options]

    def terminal(self, body: str) -> str:
        """The name of a lexeme with this body. Only there can expressions be joined with `&`."""
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = self.new_name().upper()
            self.lines.append(f"{name}: {body}")
        return self._names[body, "terminal"]

    def pieces(self, text: str) -> list[str]:
        """Control tokens, the call's id, and JSON's lexemes, each apart from the text between.

        The lexer never goes back, so a longer piece would hide a JSON answer that begins alike.
        """
        whole = sorted((mark for mark in (*self.controls, CALL_ID) if mark in text), key=len)[::-1]
        parts = re.split(f"({'|'.join(map(re.escape, whole))})", text) if whole else [text]
        split = ([p] if p in whole else re.split(f"({_JSON_LEXEME})", p) for p in parts)
        return [piece for pieces in split for piece in pieces if piece]

    def literal(self, text: str) -> str:
        """A template's own text."""

        def symbol(piece: str) -> str:
            if piece in self.controls:
                return one_of_ids([self.controls[piece]])
            return "/[a-zA-Z0-9]{9}/" if piece == CALL_ID else quoted(piece)

        return " ".join(map(symbol, self.pieces(text)))

    def until(self, text: str, close: str) -> str:
        """Some text, which is a terminal's expression, and then the first `close`."""
        if close in self.controls:
            return f"{self.terminal(text)} {self.literal(close)}"
        return self.add(self.terminal(f"({text}) {quoted(close)}"), "[lazy]")
