"""How each held-out task went, read from stored episodes: the reply, and what is wrong with it."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from callgrove.chat.tools import parameters_of
from callgrove.data.matching import OPTIONAL, AcceptedCall, Expected, check_arguments
from callgrove.records import IMAGE_MARK, Tool, ToolCall
from callgrove.rewards.function_calls import pair_up

Row = Mapping[str, Any]
_EXCERPT = 2000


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
        made = [ToolCall(**call) for turn in turns for call in turn["reply"]["tool_calls"]]
        failed = is_wrong(reward)
        if not own.rewards or (failed and not own.errors):
            own.reply = turns[-1]["reply"]["text"][:_EXCERPT] if turns else ""
            own.pieces = _marked(made, expected if failed else None, tools)
            own.pieces += _words(turns, after_calls=bool(made))
        own.rewards.append(reward["value"])
        own.verdicts.append(reward["correct"])
        if failed:
            own.errors.append(_kind_of_error(row, turns, made, expected, tools))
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


def _marked(
    made: Sequence[ToolCall], expected: Sequence[Expected] | None, tools: Sequence[Tool]
) -> list[Piece]:
    """A line for each call, in which whatever differs from the expected calls is marked."""
    if expected is None or not made:
        return [Piece("\n".join(map(describe_call, made)))] if made else []
    partner, lines = pair_up(tools, expected, made), []
    for place, call in enumerate(made):
        if place not in partner:
            lines.append([Piece(call.name, "wrong"), Piece(describe_call(call)[len(call.name) :])])
            continue
        right = check_arguments(expected[partner[place]], call, parameters_of(tools, call.name))
        given = [
            [Piece(f"{key}={_value_of(call, key)}", "" if right[key] else "wrong")]
            for key in call.arguments
        ]
        missing = [
            [Piece(key, "missing")]
            for key, ok in right.items()
            if key not in call.arguments and not ok
        ]
        lines.append([Piece(f"{call.name}("), *_joined(given + missing, ", "), Piece(")")])
    if len(made) < len(expected):
        unmatched = (call for place, call in enumerate(expected) if place not in partner.values())
        lines += ([Piece(f"{call.name}()", "missing")] for call in unmatched)
    return _joined(lines, "\n")


def _joined(parts: Sequence[Sequence[Piece]], separator: str) -> list[Piece]:
    return [piece for part in parts for piece in (Piece(separator), *part)][1:]


def _words(turns: Sequence[Row], *, after_calls: bool) -> list[Piece]:
    """What the last reply says beside its calls. One that could not be read is shown whole."""
    reply = turns[-1]["reply"] if turns else {"text": "", "content": "", "parse_error": None}
    text = reply["text"] if reply["parse_error"] or not after_calls else reply["content"]
    return [Piece(("\n" if after_calls else "") + text[:_EXCERPT])] if text else []


def _kind_of_error(
    row: Row,
    turns: Sequence[Row],
    made: Sequence[ToolCall],
    expected: Sequence[Expected] | None,
    tools: Sequence[Tool],
) -> str:
    if not turns or row["ended"] == "context":
        return "too long"
    if turns[-1]["finish_reason"] == "length":
        return "cut off"
    if turns[-1]["reply"]["parse_error"]:
        return "malformed"
    if expected is None:
        return "no reward" if row["reward"]["correct"] is None else "wrong answer"
    called, wanted = (Counter(call.name for call in calls) for calls in (made, expected))
    if called == wanted:
        pairs = ((made[m], expected[e]) for m, e in pair_up(tools, expected, made).items())
        checks = (check_arguments(e, m, parameters_of(tools, m.name)) for m, e in pairs)
        is_as_expected = all(all(one.values()) for one in checks)
        return "wrong answer" if is_as_expected else "wrong arguments"
    if not called or not wanted:
        return "unneeded call" if called else "no call"
    return "missing call" if called < wanted else "extra call" if called > wanted else "wrong tool"
