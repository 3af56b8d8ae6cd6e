"""The reward for word problems whose answer is one number."""

import re
from fractions import Fraction

from callgrove.data.final_answers import boxed, gsm8k_answer
from callgrove.errors import InputError
from callgrove.records import Episode, Task
from callgrove.rewards.text import accepted_texts

_NUMBER = re.compile(
    r"(?<![\w.])(-?)[$€£]?(-?)(\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(\.\d+)?(?:/([1-9]\d*))?"
)
# `#### Step 2` and `#### 2. Add` are Markdown headings, and no answers.
_HASHES = re.compile(r"####(?![\s*]*(?:[^\W\d]|\d+[.)][ \t]+\S))\s*([^\n#]*)")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_SAID = re.compile(
    r"(?:^A:|(?i:\banswer is\b(?! not\b):?|(?:^[#* ]*|final )answer\**:))[\s*]*(.*?)(?=\.\s|$)",
    re.MULTILINE,
)
_ALTERNATIVES = re.compile(r"(?:\b(?:or|and|maybe|possibly)\b|[;,]\s)(?=\W*\d)")


def gsm8k(task: Task, episode: Episode) -> bool:
    """The reply's final answer is the number in `task.answer`. Giving several is wrong."""
    expected, text = expected_number(task), episode.reply.content
    marked = [*_HASHES.findall(text), *boxed(text), *_TAGGED.findall(text)]
    for places in (marked, _SAID.findall(text)):
        if given := {number for place in places for number in _offered(place)}:
            return given == {expected}
    last_line = re.sub(r"[\s$\\\]]+\Z", "", text[-1000:]).rpartition("\n")[2]
    claims = _ALTERNATIVES.split(_plain(last_line))
    given = {number for claim in claims for number in _numbers(claim.rpartition("=")[2])}
    return episode.turns[-1].finish_reason == "stop" and given == {expected}


def expected_number(task: Task) -> Fraction:
    answer = accepted_texts(task)[0]
    found = _numbers(_plain(gsm8k_answer(answer) or (boxed(answer) or [answer])[-1]))
    if len(found) != 1:
        raise InputError(
            f"The reward `gsm8k` needs one number, but task {task.id!r} has the answer "
            f"{task.answer!r}. Mend it, or use reward=math."
        )
    return found.pop()


def _offered(answer: str) -> set[Fraction]:
    """18 of `9 * 2 = 18 dollars for 9 eggs`, and both of `17 or 18`."""
    results = (claim.rpartition("=")[2] for claim in _ALTERNATIVES.split(_plain(answer)))
    starts = (re.match(r"\D*[\W\d]*", result) for result in results)
    return {number for start in starts if start for number in _numbers(start[0])}


def _plain(text: str) -> str:
    """Without LaTeX, GSM8K's calculator notes, and the powers of units."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", re.sub("[\u2212\u2013]", "-", text))
    text = re.sub(r"<<[^<>]*>>|\\[,!]|[\\{}]", "", text.replace(r"\pi", " * 3.14159"))
    return re.sub(r"(?<=[a-z])\^\d", "", text)


def _numbers(text: str) -> set[Fraction]:
    return {
        (-1 if before or after else 1) * Fraction(whole.replace(",", "") + part) / int(under or 1)
        for before, after, whole, part, under in _NUMBER.findall(text)
        if len(whole + part + under) < 1000  # Python refuses to read very long numbers.
    }
