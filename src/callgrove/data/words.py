"""The words of names, descriptions and replies, in a form in which they can be compared."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*|\d+")
_ENDING = re.compile(r"(?<=\w{3})(?:ies|ing|ed|es|[ey]|(?<!s)s)$|(?<=^id)s$")


def spelled(name: str) -> str:
    """`trackingNumber` and `tracking_number` both give "tracking number"."""
    return " ".join(_WORD.findall(name)).lower()


def stems(text: str) -> frozenset[str]:
    return frozenset(_ENDING.sub("", word) for word in spelled(text).split())


_FUNCTION_WORDS = stems(
    "a about all also an and any are as at be been but by can could d did do does each for from "
    "had has have how i if in into is it its ll m may me my no not of on or our per s should so "
    "some t that the their them these they this those to us ve was we were what when where which "
    "who will with would you your"
)


@lru_cache(maxsize=32768)
def keywords(text: str) -> frozenset[str]:
    """The stems of the words that carry meaning."""
    return stems(text) - _FUNCTION_WORDS
