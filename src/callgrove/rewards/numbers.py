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
_SAID = re.compile(r"(?:^A:|(?i:\banswer(?: is\b:?|\**:)))[\s*]*(.*?)(?=\.\s|$)", re.MULTILINE)


def gsm8k(task: Task, episode: Episode) -> bool:
    """The reply's final answer is the number in `task.answer`. Giving several is wrong."""
    expected, text = expected_number(task), episode.reply.content
    marked = [*_HASHES.findall(text), *boxed(text), *_TAGGED.findall(text)]
    for places in (marked, _SAID.findall(text)):
        if given := {number for place in places for number in _numbers(place)}:
            return given == {expected}
    finished = episode.turns[-1].finish_reason == "stop"
    return finished and _numbers(text.rpartition("\n")[2]) == {expected}


def expected_number(task: Task) -> Fraction:
    answer = accepted_texts(task)[0]
    found = _numbers(gsm8k_answer(answer) or (boxed(answer) or [answer])[-1])
    if len(found) != 1:
        raise InputError(
            f"The reward `gsm8k` needs one number, but task {task.id!r} has the answer "
            f"{task.answer!r}. Mend it, or use reward=math."
        )
    return found.pop()


def _numbers(text: str) -> set[Fraction]:
    """The numbers that a text offers as results: of `9 * 2 = 18`, only the last."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text.replace("\u2212", "-"))
    text = re.sub(r"<<[^<>]*>>|\\[,!]|[\\{}]", "", text)
    results = (claim.rpartition("=")[2] for claim in re.split(r"\bor\b|[;,]\s", text))
    return {
        (-1 if before or after else 1) * Fraction(whole.replace(",", "") + part) / int(under or 1)
        for result in results
        for before, after, whole, part, under in _NUMBER.findall(result)
        if len(whole + part + under) < 1000  # Python refuses to read very long numbers.
    }
