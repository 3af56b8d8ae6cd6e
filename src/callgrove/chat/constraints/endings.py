"""End a reply that ran out of tokens, so that it still fits its grammar and `max_tokens`.

Bounding the strings in the grammar, or keeping tokens in reserve, would cut short replies that
fit. So a reply is sampled freely, and only one that does not fit gives up its last tokens.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

from llguidance import LLMatcher, LLTokenizer

from callgrove.chat.constraints.grammars import Grammar

Ids = list[int]
_FILLERS = bytes(dict.fromkeys(b"0a@.-/:nf" + bytes(range(33, 127)) + bytes(range(245))))
"""Every byte, with those first that most often lead through a number, a word or a pattern."""
_MOST_STEPS = 2048


class Endings:
    def __init__(self, tokens: LLTokenizer, grammar: Grammar) -> None:
        self._tokens, self._stop_id = tokens, grammar.stop_id
        self._closers, self._shortcuts = grammar.text_closers, grammar.shortcuts
        self._fillers, self._only_in_text = _fillers(tokens), tokens.tokenize_str("~")

    def fitted(self, start: LLMatcher, ids: Sequence[int], limit: int) -> tuple[int, Ids] | None:
        """How many of the ids are kept, and what follows them. None if no ending is found."""
        kept, reach = min(len(ids), limit - 1), 2
        while True:
            matcher = start.deep_copy()
            matcher.consume_tokens(list(ids[:kept]))
            ending = self._ending(matcher)
            if ending and kept + len(ending) <= limit:
                return kept, ending
            if kept == 0:
                return None
            # The ending may be of a long part that had only just begun, so the first steps back are
            # small. They grow, which bounds the work for a reply that has no ending.
            excess = kept + len(ending) - limit if ending else reach
            kept, reach = max(0, kept - max(reach // 4, min(excess, reach))), reach * 2

    def _ending(self, matcher: LLMatcher) -> Ids:
        ids: Ids = []
        used = Counter[int]()
        for _ in range(_MOST_STEPS):
            if matcher.is_accepting():
                return [*self._respelled(ids), self._stop_id]
            if step := self._shortcut(matcher) or matcher.compute_ff_tokens():
                used.clear()
            else:  # The least used byte, or a pattern such as \w+@\w+ would never end.
                places = sorted(range(len(self._fillers)), key=used.__getitem__)
                place = next((p for p in places if _takes(matcher, self._fillers[p])), None)
                if place is None:
                    break
                used[place] += 1
                step = self._fillers[place]
            matcher.consume_tokens(step)
            ids += step
        return []

    def _shortcut(self, matcher: LLMatcher) -> Ids:
        if not _takes(matcher, self._only_in_text):
            return next((ids for ids in self._shortcuts if _takes(matcher, ids)), [])
        # Text can hold what closes another kind of text, and then goes on.
        closing = (ids for ids in self._closers if _takes(matcher, ids))
        return next((ids for ids in closing if not _takes(matcher, ids + self._only_in_text)), [])

    def _respelled(self, ids: Ids) -> Ids:
        """The same text in the tokenizer's own ids, which are fewer."""
        spelled: Ids = []
        for is_control, run in groupby(ids, self._tokens.is_special_token):
            own = list(run)
            spelled += (
                own if is_control else self._tokens.tokenize_bytes(self._tokens.decode_bytes(own))
            )
        return spelled


@lru_cache(8)
def _fillers(tokens: LLTokenizer) -> list[Ids]:
    return [tokens.tokenize_bytes(bytes([byte])) for byte in _FILLERS]


def _takes(matcher: LLMatcher, ids: Ids) -> bool:
    return bool(ids) and matcher.validate_tokens(ids) == len(ids)
