"""Follow a reply through its grammar, to find which ids may come next.

The sampler and the learner both do it this way, which is why they agree.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from callgrove.errors import InputError
from callgrove.records import Constraint

_KEPT_GRAMMARS = 256


class Lexicon:
    """A model's tokens as llguidance reads them. Nothing is loaded until a grammar needs it."""

    def __init__(self, load_tokenizer: Callable[[], Any] | None = None) -> None:
        self._load_tokenizer = load_tokenizer
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    @cached_property
    def tokens(self) -> LLTokenizer:
        """Made as vLLM and SGLang make it, so that their masks are the same as ours."""
        from llguidance.hf import from_tokenizer

        assert self._load_tokenizer, "The model was made without its tokenizer."
        tokenizer = self._load_tokenizer()
        try:
            if tokenizer.eos_token_id is None:
                raise ValueError("it has no eos_token")
            return from_tokenizer(tokenizer)
        except ValueError as error:
            raise InputError(
                f"Sampling cannot be constrained with the tokenizer of {tokenizer.name_or_path!r}: "
                f"{error}. Leave out tool_choice, response_format and thinking_budget."
            ) from None

    def matcher(self, grammar: str) -> LLMatcher:
        """A new one, at the grammar's start. It holds the error if the grammar is not valid."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self.tokens, grammar, log_level=0, limits=limits)


class Cursor:
    """One reply's place in its grammar."""

    def __init__(self, lexicon: Lexicon, constraint: Constraint, ids: list[int]) -> None:
        """`ids` end with the prompt. The caller appends each id of the reply to that very list."""
        self._matcher, self._ids = lexicon.matcher(constraint.grammar), ids
        self._consumed = len(ids) - constraint.prefilled

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def allowed(self) -> bytes:
        """What may come next: one bit for each id, lowest first. After an error, only the end."""
        self._catch_up()
        return self._matcher.compute_bitmask()

    def forced(self) -> list[int]:
        """The next ids, for as long as the grammar leaves no choice."""
        self._catch_up()
        return self._matcher.compute_ff_tokens()

    def _catch_up(self) -> None:
        self._matcher.consume_tokens(self._ids[self._consumed :])
        self._consumed = len(self._ids)


def table_of(masks: Sequence[bytes | None], width: int) -> NDArray[np.uint8]:
    """A row of at least `width` bits for each mask. None allows every id.

    A model's head often has more rows than its tokenizer has ids, and no mask allows those.
    """
    size = (width + 7) // 8
    rows = (b"\xff" * size if mask is None else mask[:size].ljust(size, b"\0") for mask in masks)
    return np.frombuffer(bytearray().join(rows), np.uint8).reshape(len(masks), size)
