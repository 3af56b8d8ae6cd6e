"""Derive a model's call syntax from what its chat template writes for a few probes.

Whatever stands between the probes' names, keys and values is the syntax. The arguments are a JSON
object, Python's keywords, Gemma's braces, or keys and values between tags.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from callgrove.chat import syntaxes
from callgrove.chat.abilities import MARK, QUESTION, TOOL, Render
from callgrove.chat.messages import assistant_message
from callgrove.chat.parsing import THINKING
from callgrove.chat.schemas import arguments_of
from callgrove.chat.tools import parameters_of
from callgrove.records import Reply, Tool, ToolCall
from callgrove.util.values import literal

Pattern = re.Pattern[str]
Arguments = dict[str, object]
Read = Callable[[str, int, str, Sequence[Tool]], tuple[Arguments, int]]
"""From a text, a place in it, a tool's name and the tools: the arguments, and where they end."""

NAME, KEY, VALUE = "first_tool", "first_key", "first_value"
_NAME_2, _KEY_2, _VALUE_2 = "other_tool", "other_key", "other_value"
_IDS = "abcdefghi", "jklmnopqr"
ONE, _OTHER = ToolCall(NAME, {KEY: VALUE}, _IDS[0]), ToolCall(_NAME_2, {_KEY_2: _VALUE_2}, _IDS[1])
_HARD = {KEY: "a, <b>: {c}", _KEY_2: {"a": [1.5, True, "b"]}}
_TAG = re.compile(r"<[^<>]*>")
_PIECE = re.compile(r"(<[^<>]*>|[,:{}\[\]]|\s+)")
_VARIES = re.compile("|".join([NAME, _NAME_2, *_IDS]))
_WORD = r"""\s*+([^\n<>"(){}\[\]]{1,200}?)"""


class Writer:
    """Gives the text of a reply with these calls, without its thinking and its stop token."""

    def __init__(self, render: Render) -> None:
        self._render = render
        whole = render([QUESTION, assistant_message(MARK)], [TOOL], False)
        self._before, _, after = whole.rpartition(MARK)
        self.plain = whole.rpartition(QUESTION["content"])[2]
        """A reply in words, with all that is around it."""
        asked = render([QUESTION], [TOOL], True)
        header = self._before.removeprefix(asked) if self._before.startswith(asked) else ""
        self.header = _after_thinking(header).strip()
        """What the model must write before its words, such as their recipient."""
        self.stops = list(filter(None, [after.strip(), *_TAG.findall(after)]))
        self.has_own_stop = False
        """Calls end in something other than what ends a reply in words."""

    def __call__(self, *calls: ToolCall) -> str:
        whole = self._render([QUESTION, assistant_message("", calls)], [TOOL], False)
        shared = os.path.commonprefix([self._before, whole])  # noqa: RUF071  These are no paths.
        shared = re.sub(r"<[^<>]*\Z", "", shared)
        text = _after_thinking(whole[len(shared) :])
        last = max(text.rfind(calls[-1].name), 0)
        ends = [at for stop in self.stops if (at := text.find(stop, last)) >= 0]
        self.has_own_stop = not ends
        return text[: min(ends, default=None)].strip()


@dataclass(frozen=True)
class DerivedSyntax:
    marks: Sequence[str]
    """The tags that only a call has."""
    start: Pattern
    name: Pattern
    """A name, and then what comes before its arguments."""
    read: Read
    between: Pattern
    end: Pattern
    bare: tuple[Pattern, Pattern] | None = None
    """A name with no arguments, and then another call or the end, if that is written otherwise."""
    stop: str = ""
    """The token that ends a reply with calls, if it has one of its own."""
    header: str = ""

    def __call__(self, text: str, tools: Sequence[Tool]) -> Reply | None:
        calls, prose, at = list[ToolCall](), [], 0
        while start := self.start.search(text, at):
            prose.append(text[at : start.start()])
            at, goes_on = start.end(), True
            while goes_on:
                call, at, goes_on = self._call_at(text, at, tools)
                calls.append(call)
        content = "".join(prose) + text[at:]
        if mark := next((mark for mark in self.marks if mark in content), None):
            raise ValueError(f"a {mark} is not part of a well-formed call")
        reasoning, _, words = content.rpartition(self.header) if self.header else ("", "", content)
        return Reply("", calls, words, reasoning=reasoning)

    def _call_at(self, text: str, at: int, tools: Sequence[Tool]) -> tuple[ToolCall, int, bool]:
        """The call, where its frame ends, and whether another follows."""
        if self.bare and (found := _longest(self.bare, text, at)):
            return ToolCall(found[1].strip(), {}), found.end(), found.re is self.bare[0]
        if not (named := self.name.match(text, at)):
            raise ValueError("a call's name is not followed by its arguments")
        name = named[1].strip()
        arguments, at = self.read(text, named.end(), name, tools)
        if not (closed := _longest((self.between, self.end), text, at)):
            raise ValueError(f"the call to {name!r} is not closed")
        return ToolCall(name, arguments), closed.end(), closed.re is self.between


def derived_syntax(render: Render, is_control: Callable[[str], bool]) -> DerivedSyntax | None:
    """None unless what is derived reads back calls that it was not derived from."""
    write = Writer(render)
    with suppress(ValueError):
        syntax = _derive(write, is_control)
        probes = [[ONE], [ToolCall(NAME, {}, _IDS[0])], [ToolCall(NAME, _HARD, _IDS[0])]]
        if syntax.marks and all(_calls(syntax(write(*one), [])) == one for one in probes):
            return syntax
    return None


def _after_thinking(text: str) -> str:
    for close in THINKING.values():
        text = text.rpartition(close)[2]
    return text


def _longest(patterns: Sequence[Pattern], text: str, at: int) -> re.Match[str] | None:
    """What leads to another call may be the beginning of the end, or the other way round."""
    found = filter(None, (pattern.match(text, at) for pattern in reversed(patterns)))
    return max(found, key=re.Match.end, default=None)


def _calls(reply: Reply | None) -> list[ToolCall]:
    return reply.tool_calls if reply else []


def _derive(write: Writer, is_control: Callable[[str], bool]) -> DerivedSyntax:
    two = write(ONE, _OTHER)
    has_own_stop = write.has_own_stop
    head, tail = _around(KEY, write(ONE))
    start, opening = _around(NAME, head)
    if any(stop in start for stop in write.stops):
        raise ValueError("Sampling would stop before the call.")
    read, closing = _style(opening, tail)
    # Some templates close a list of calls only if it has several.
    found = (_after(value, text, closing) for value, text in ((_VALUE_2, two), (VALUE, tail)))
    if not (ends := [end for end in found if end is not None]):
        raise ValueError("The arguments do not end as they began.")
    between = _after(VALUE, two.partition(_KEY_2)[0].rpartition(_NAME_2)[0], closing)
    last = "".join(_TAG.findall(ends[0])[-1:])
    stop = last if has_own_stop and is_control(last) and last not in (between or last) else ""

    def ending(texts: Sequence[str]) -> str:
        each = (_flexible(text.removesuffix(stop)) for text in texts)
        return f"(?:{'|'.join(each)})(?:{re.escape(stop)})?"

    joins = "(?!)" if between is None else _flexible(between), ending(ends)
    bare = None
    if read is None:
        read, empty = _pairs(write, tail, joins), ToolCall(NAME, {}, _IDS[0])
        to_next = write(empty, _OTHER).partition(_KEY_2)[0].rpartition(_NAME_2)[0]
        follows = _flexible(to_next.rpartition(NAME)[2]) if to_next else "(?!)"
        last_one = ending([_around(NAME, write(empty))[1]])
        bare = re.compile(_WORD + follows), re.compile(_WORD + last_one)
    else:
        opening = re.sub(r'[({]\s*"?\Z', "", opening)
    marks = [tag for tag in _TAG.findall(start) if tag not in write.plain]
    marks = marks or re.findall(r"\A<[^<>\s]+", start)
    opens = "" if bare else r"(?=[({])"
    named = re.compile(_WORD + _flexible(opening) + opens)
    begins = re.compile(_flexible(start).removeprefix(r"\s*+"))
    goes_on, ended = map(re.compile, joins)
    return DerivedSyntax(marks, begins, named, read, goes_on, ended, bare, stop, write.header)


def _style(opening: str, tail: str) -> tuple[Read | None, str]:
    """How the arguments are read, and what of them follows the last value. None is for tags."""
    if re.search(r'\{\s*"\Z', opening):
        return lambda text, at, *_: syntaxes.json_at(text, at), r'"\s*\}'
    if opening.endswith("("):
        return syntaxes.python_arguments, r"""["']\)"""
    if opening.endswith("{") and (quote := re.match(rf":(\S+){VALUE}", tail)):
        closing = re.escape(quote[1] + "}")
        return lambda text, at, *_: syntaxes.gemma_arguments(text, at, quote[1]), closing
    return None, ""


def _pairs(write: Writer, tail: str, joins: tuple[str, str]) -> Read:
    """Keys and values between tags. The tag that closes the last value belongs to the `joins`."""
    both = write(ToolCall(NAME, {KEY: VALUE, _KEY_2: _VALUE_2}, _IDS[0]))
    separator = _around(VALUE, _around(_KEY_2, both)[0])[1]
    to_text = _around(VALUE, tail)[0]
    to_number = _around("7777", _around(KEY, write(ToolCall(NAME, {KEY: 7777}, _IDS[0])))[1])[0]
    # DeepSeek says in a word whether a value is text. Elsewhere only the schema does.
    words = zip(*(re.split(r"(\w+)", one) for one in (to_text, to_number)), strict=True)
    flag = next((word for word, other in words if word != other), None)
    before_value = re.escape(to_text.strip()).replace(r"\ ", r"\s*+").replace("\\\n", r"\s*+")
    before_value = before_value.replace("><", r">\s*+<")
    before_value = before_value.replace(flag, r"(\w+)", 1) if flag else f"(){before_value}"
    key = re.compile(rf"([^\n<>\"]+?){before_value}{_margin(to_text[len(to_text.rstrip()) :])}")
    after_value = (_flexible(separator), *joins)
    margin = _margin(separator[: -len(separator.lstrip())])
    ends = re.compile("|".join(f"({margin}{_unspaced(one)})" for one in after_value))
    opener = separator.strip().partition(">")[2].strip()

    def read(text: str, at: int, name: str, tools: Sequence[Tool]) -> tuple[Arguments, int]:
        schema, arguments = parameters_of(tools, name), Arguments()
        while (found := key.match(text, at)) and (end := ends.search(text, found.end())):
            own, value = found[1].strip(), text[found.end() : end.start()]
            if own in arguments:
                raise ValueError(f"the argument {own!r} is given twice")
            if opener and opener in value:  # Its end is that of a later argument.
                raise ValueError(f"the argument {own!r} is not closed")
            if flag:
                arguments[own] = value if found[2] == flag else literal(value)
            else:
                arguments[own] = syntaxes.typed(value, arguments_of(schema).get(own, {}), schema)
            if end[1] is None:
                return arguments, end.start()
            at = end.end()
        raise ValueError(f"an argument of {name!r} is not closed")

    return read


def _around(word: str, text: str) -> tuple[str, str]:
    before, found, after = text.rpartition(word)
    if not found:
        raise ValueError(f"The template leaves out {word}.")
    return before, after


def _after(value: str, text: str, closing: str) -> str | None:
    found = re.search(f"{value}{closing}", text)
    return text[found.end() :] if found else None


def _flexible(text: str) -> str:
    """A pattern that takes any spacing around tags and JSON's punctuation, and any id or index."""
    pieces = (re.escape(piece) for piece in _PIECE.split(text) if piece.strip())
    pattern = re.sub(r"(?<![\w\\])\d+(?!\w)", r"\\d+", r"\s*+".join(["", *pieces, ""]))
    return _VARIES.sub(r'[^\\s<>"]*', pattern)


def _unspaced(pattern: str) -> str:
    """It must not take the spaces that a value ends with."""
    return re.sub(r"(\A|\(\?:|(?<!\\)\|)\\s\*\+", r"\1", pattern)


def _margin(spaces: str) -> str:
    return f"(?:{re.escape(spaces)})?" if spaces else ""
