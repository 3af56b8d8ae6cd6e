"""How each held-out task went, read from stored episodes: the reply, and what is wrong with it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple, Self

from callgrove.chat.tools import parameters_of
from callgrove.data.matching import OPTIONAL, AcceptedCall, Expected, check_arguments
from callgrove.records import IMAGE_MARK, Tool, ToolCall
from callgrove.rewards.function_calls import pair_up

Row = Mapping[str, Any]
_EXCERPT = 2000
_ENDINGS = {"context": "too long", "turns": "out of turns", "time": "out of time"}


class Piece(NamedTuple):
    """A stretch of a reply as it is shown. Its `mark` is `wrong`, `missing` or empty."""

    text: str
    mark: str = ""


@dataclass
class Outcome:
    """How a model did on one task. It keeps no ids, so a large evaluation takes little memory."""

    request: str
    expected: str
    tools: list[str]
    """The names of the expected calls."""
    category: str | None
    rewards: list[float] = field(default_factory=list)
    verdicts: list[bool | None] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """The kind of error of each sample that is not right."""
    reply: str = ""
    pieces: list[Piece] = field(default_factory=list)
    """This and `reply` are of the first sample that is not right, or else of the first."""

    @property
    def accuracy(self) -> float:
        return fmean(map(bool, self.verdicts))

    @property
    def reward(self) -> float:
        return fmean(self.rewards)

    @property
    def error(self) -> str | None:
        return next(iter(self.errors), None) if self.rewards else "unscored"


def outcomes(rows: Iterable[Row]) -> dict[str, Outcome]:
    found: dict[str, Outcome] = {}
    for row in rows:
        turns = [turn for turn in row["turns"] if not turn.get("frozen")] or row["turns"]
        tools = [tool for turn in turns for tool in turn.get("tools", ())]
        expected = _expected_calls(row["answer"], tools)
        if row["task"] not in found:
            names = [call.name for call in expected or ()]
            answer = _describe_answer(row["answer"], expected)
            found[row["task"]] = Outcome(_request(turns), answer, names, row.get("category"))
        own, reward = found[row["task"]], row["reward"]
        if not reward:
            own.pieces = own.pieces or [Piece((row["error"] or "")[:_EXCERPT])]
            continue
        failed, is_first = is_wrong(reward), not own.rewards
        calls = _Calls.of(turns, reward, expected, tools)
        if "asks" in reward["parts"]:
            own.expected = "a question for what is missing"
        if is_first or (failed and not own.errors):
            own.reply = turns[-1]["reply"]["text"][:_EXCERPT] if turns else ""
            lines = [[Piece(describe_call(call))] for call in calls.earlier]
            lines += calls.marked() if failed else ([Piece(describe_call(c))] for c in calls.made)
            own.pieces = _joined([*lines, *_words(turns)], "\n")
        own.rewards.append(reward["value"])
        own.verdicts.append(reward["correct"])
        if failed:
            own.errors.append(_kind_of_error(row, turns, calls))
    return found


def is_wrong(reward: Row) -> bool:
    """A reward that gives no verdict counts as wrong unless it is positive."""
    return bool(reward["value"] <= 0 if reward["correct"] is None else not reward["correct"])


def change(before: Outcome, after: Outcome) -> str:
    if not (before.rewards and after.rewards):
        return "unscored"
    if all(verdict is None for verdict in (*before.verdicts, *after.verdicts)):
        gain = after.reward - before.reward
        return "higher" if gain > 0 else "lower" if gain < 0 else "same"
    if gain := after.accuracy - before.accuracy:
        return "fixed" if gain > 0 else "broken"
    return "still right" if after.accuracy == 1 else "still wrong"


def describe_call(call: Expected) -> str:
    pairs = (f"{key}={_value_of(call, key)}" for key in call.arguments)
    return f"{call.name}({', '.join(pairs)})"


def _request(turns: Sequence[Row]) -> str:
    opening = turns[0]["added_messages"] if turns else []
    asked = [message["content"] for message in opening if message["role"] == "user"]
    return "".join(asked[-1:]).replace(IMAGE_MARK, "[image]")[:_EXCERPT]


def _expected_calls(answer: Any, tools: Sequence[Tool]) -> list[Expected] | None:
    """None if the answer is of another kind, such as a number."""
    calls: list[Expected] = []
    for call in answer if isinstance(answer, list) else [None]:
        match call:
            case {"name": str(name), "accepted": dict(accepted)}:
                calls.append(AcceptedCall(name, accepted, parameters_of(tools, name)))
            case {"name": str(name), "arguments": dict(arguments)}:
                calls.append(ToolCall(name, arguments))
            case _:
                return None
    return calls


def _describe_answer(answer: Any, expected: Sequence[Expected] | None) -> str:
    if expected is not None:
        return "\n".join(map(describe_call, expected)) or "no call"
    return (
        "" if answer is None else (answer if isinstance(answer, str) else _json(answer))[:_EXCERPT]
    )


def _value_of(call: Expected, key: str) -> str:
    value = call.arguments[key]
    if isinstance(call, AcceptedCall) and isinstance(value, list):
        return " | ".join("left out" if one == OPTIONAL else _json(one) for one in value)
    return _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:_EXCERPT]


@dataclass(frozen=True)
class _Calls:
    """An episode's calls beside the expected ones."""

    earlier: Sequence[ToolCall]
    """Those of turns that the reward does not judge."""
    made: Sequence[ToolCall]
    expected: Sequence[Expected] | None
    tools: Sequence[Tool]
    exact_text: bool = False

    @classmethod
    def of(
        cls,
        turns: Sequence[Row],
        reward: Row,
        expected: Sequence[Expected] | None,
        tools: Sequence[Tool],
    ) -> Self:
        by_turn = [[ToolCall(**call) for call in turn["reply"]["tool_calls"]] for turn in turns]
        # The reward `calls`, which these parts come from, judges the last reply alone.
        first = len(turns) - 1 if reward["parts"].keys() & {"parses", "asks"} else 0
        earlier, made = (
            [c for own in part for c in own] for part in (by_turn[:first], by_turn[first:])
        )
        calls = cls(earlier, made, expected, tools)
        # A wrong reply that only differs in case or spacing was held to the exact text.
        return calls if calls.error() else replace(calls, exact_text=True)

    def error(self) -> str | None:
        if self.expected is None:
            return None
        called, wanted = (Counter(c.name for c in calls) for calls in (self.made, self.expected))
        if called == wanted:
            is_right = all(all(checks.values()) for _, checks in self._pairs().values())
            return None if is_right else "wrong arguments"
        if not called or not wanted:
            return "unneeded call" if called else "no call"
        return (
            "missing call" if called < wanted else "extra call" if called > wanted else "wrong tool"
        )

    def marked(self) -> list[list[Piece]]:
        """A line for each call, in which whatever differs from the expected calls is marked."""
        pairs, lines = self._pairs(), []
        for place, call in enumerate(self.made):
            if place in pairs:
                lines.append(_with_marked_arguments(call, pairs[place][1]))
            else:
                name = Piece(call.name, "" if self.expected is None else "wrong")
                lines.append([name, Piece(describe_call(call).removeprefix(call.name))])
        if self.expected and 0 < len(self.made) < len(self.expected):
            answered = {place for place, _ in pairs.values()}
            others = (call for place, call in enumerate(self.expected) if place not in answered)
            lines += ([Piece(f"{call.name}()", "missing")] for call in others)
        return lines

    def _pairs(self) -> dict[int, tuple[int, dict[str, bool]]]:
        """By a call's place: that of the one that it answers, and which arguments are right."""
        found, expected = {}, self.expected or ()
        for place, other in pair_up(self.tools, expected, self.made, self.exact_text).items():
            call = self.made[place]
            schema = parameters_of(self.tools, call.name)
            found[place] = (
                other,
                check_arguments(expected[other], call, schema, exact_text=self.exact_text),
            )
        return found


def _with_marked_arguments(call: ToolCall, right: Mapping[str, bool]) -> list[Piece]:
    arguments = [
        [Piece(f"{key}={_value_of(call, key)}", "" if right[key] else "wrong")]
        for key in call.arguments
    ]
    arguments += (
        [Piece(key, "missing")] for key in right if not (key in call.arguments or right[key])
    )
    return [Piece(f"{call.name}("), *_joined(arguments, ", "), Piece(")")]


def _joined(parts: Sequence[Sequence[Piece]], separator: str) -> list[Piece]:
    return [piece for part in parts for piece in (Piece(separator), *part)][1:]


def _words(turns: Sequence[Row]) -> Iterator[list[Piece]]:
    """What the last reply says beside its calls. One that could not be read is shown whole."""
    for reply in (turn["reply"] for turn in turns[-1:]):
        is_read = reply["tool_calls"] and not reply["parse_error"]
        if text := reply["content"] if is_read else reply["text"]:
            yield [Piece(text[:_EXCERPT])]


def _kind_of_error(row: Row, turns: Sequence[Row], calls: _Calls) -> str:
    if not turns or row["ended"] in _ENDINGS:
        return _ENDINGS[row["ended"] if turns else "context"]
    if turns[-1]["finish_reason"] == "length":
        return "cut off"
    if turns[-1]["reply"]["parse_error"]:
        return "malformed"
    if error := calls.error():
        return error
    if (asks := row["reward"]["parts"].get("asks")) is not None:
        return "wrong question" if asks else "no question"
    return "no reward" if row["reward"]["correct"] is None else "wrong answer"
