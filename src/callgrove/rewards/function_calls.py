"""The rewards for function calling: `calls` checks the answer, and `schema` only the form."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from callgrove.chat.schemas import misfit, misfit_of_call
from callgrove.chat.tools import parameters_of, tool_name
from callgrove.data.matching import Expected, check_arguments
from callgrove.data.missing_arguments import Needed, needed_arguments
from callgrove.data.questions import read_question
from callgrove.data.task_columns import column
from callgrove.errors import InputError
from callgrove.records import Episode, Reward, Task, Tool, ToolCall
from callgrove.rewards.answers import resembles_a_call
from callgrove.rewards.shown_tools import TOOL_HIDDEN, possible_calls, shown_tools
from callgrove.util.values import brief, check_json


def calls(task: Task, episode: Episode, *, exact_text: bool = False) -> Reward:
    """Compare the last reply's calls with `task.answer`, in any order.

    `correct` needs exactly the expected calls, by BFCL's rules, which compare text without case,
    spaces or punctuation unless `exact_text` is set. The value also pays for each stage on the
    way: 0.1 for parsing, 0.1 for using tools that exist, 0.3 for the right names and 0.3 for the
    right arguments, with the last 0.2 for being correct. A call whose tool the rollout hid is not
    expected. A task with `missing_arguments` is scored by `_asked` instead.
    """
    expected = expected_calls(task)
    if needed := needed_arguments(task):
        return _asked(task, episode, needed)
    possible = possible_calls(task, episode, expected)
    reward = _compare(task, episode, possible, exact_text) if possible else abstained(task, episode)
    return reward if len(possible) == len(expected) else _excused(reward)


def calls_if_expected(task: Task, episode: Episode) -> Reward:
    """`calls`, or 0 with no verdict for a task with no expected calls. Distillation's default."""
    return Reward(0.0) if calls_in(task.answer) is None else calls(task, episode)


def _excused(reward: Reward) -> Reward:
    return replace(reward, parts={**reward.parts, TOOL_HIDDEN: 1.0})


def abstained(task: Task, episode: Episode) -> Reward:
    """When no tool fits, only a finished answer in words is right.

    Silence is no answer, and a reply that is cut off or malformed may be a call.
    """
    reply, tools = episode.reply, [*task.tools, *shown_tools(task, episode)]
    tries_a_call = reply.tool_calls or reply.parse_error or resembles_a_call(reply.content, tools)
    has_words = any(character.isalnum() for character in reply.content)
    right = has_words and not tries_a_call and episode.last_turn.finish_reason == "stop"
    return Reward(float(right), right)


def _asked(task: Task, episode: Episode, needed: Sequence[Needed]) -> Reward:
    """0.2 for asking at all, 0.6 for the share of the right arguments, and 0.2 for being correct.

    Whatever else the reply asks for lowers that share, so listing every argument does not pay.
    """
    in_words = abstained(task, episode)
    shown = set(map(tool_name, shown_tools(task, episode)))
    if any(one.tools and shown.isdisjoint(map(tool_name, one.tools)) for one in needed):
        return _excused(in_words)  # Without the tool, the policy cannot know what it takes.
    text = episode.reply.content if in_words.correct else ""
    question = read_question(text, needed, task.messages)
    parts = {"asks": float(question.asks), "asked_for": question.share}
    correct = question.share == 1
    return Reward((2 * question.asks + 6 * question.share + 2 * correct) / 10, correct, parts)


def calls_made(episode: Episode) -> list[ToolCall]:
    """A reply with a malformed call has made none, whatever else a parser found in it."""
    return [] if episode.reply.parse_error else episode.reply.tool_calls


def calls_in(answer: Any) -> list[Expected] | None:
    is_calls = isinstance(answer, list) and all(isinstance(call, Expected) for call in answer)
    return answer if is_calls else None


def expected_calls(task: Task) -> list[Expected]:
    if (expected := calls_in(task.answer)) is None:
        raise InputError(
            f"The reward `calls` needs expected calls, but task {task.id!r} has the answer "
            f'{brief(task.answer)}. Give the row "answer": [{{"name": ..., "arguments": {{...}}}}]'
            ", or [] for no call; or set `reward` to exact, gsm8k, math or FILE.py:FUNCTION."
        )
    return expected


def _compare(task: Task, episode: Episode, expected: list[Expected], exact_text: bool) -> Reward:
    tools, made = shown_tools(task, episode), calls_made(episode)
    # Shares are of the longer list, so that spraying calls lowers them.
    count = max(len(expected), len(made))
    names = {tool_name(tool) for tool in tools} | {call.name for call in expected}
    partner = pair_up(tools, expected, made, exact_text)
    shares = [_share_right(tools, expected[e], made[m], exact_text) for m, e in partner.items()]
    correct = shares == [1.0] * count
    parses = any(call.name in names or _fits_a_tool(call, tools, expected) for call in made)
    parts = {
        "parses": float(parses),
        "known": sum(call.name in names for call in made) / count,
        "name": len(shares) / count,
        "arguments": sum(shares) / count,
    }
    points = parts["parses"] + parts["known"] + 3 * (parts["name"] + parts["arguments"])
    return Reward((points + (2 if correct else 0)) / 10, correct, parts)


def _fits_a_tool(call: ToolCall, tools: Sequence[Tool], expected: Sequence[Expected]) -> bool:
    """If any call at all were rewarded, a small model would copy the example in its prompt."""
    declared = (tool["function"]["parameters"].get("properties") or {} for tool in tools)
    known = (*declared, *(wanted.arguments for wanted in expected))
    return bool(call.arguments) and any(call.arguments.keys() <= keys.keys() for keys in known)


def _share_right(
    tools: Sequence[Tool], wanted: Expected, call: ToolCall, exact_text: bool
) -> float:
    checks = check_arguments(wanted, call, parameters_of(tools, call.name), exact_text=exact_text)
    return sum(checks.values()) / len(checks) if checks else 1.0


def pair_up(
    tools: Sequence[Tool],
    expected: Sequence[Expected],
    made: Sequence[ToolCall],
    exact_text: bool = False,
) -> dict[int, int]:
    """By the place of a call that was made, the place of the expected call that it answers best."""
    share = {
        (e, m): _share_right(tools, wanted, call, exact_text)
        for e, wanted in enumerate(expected)
        for m, call in enumerate(made)
        if wanted.name == call.name
    }
    partner: dict[int, int] = {}

    def match(e: int, tried: set[int]) -> bool:
        # One call can satisfy several answers, so an earlier pair may have to give way.
        for m in range(len(made)):
            if share.get((e, m)) == 1 and m not in tried:
                tried.add(m)
                if m not in partner or match(partner[m], tried):
                    partner[m] = e
                    return True
        return False

    for e in range(len(expected)):
        match(e, set())
    for e, m in sorted(share, key=lambda pair: -share[pair]):
        if m not in partner and e not in partner.values():
            partner[m] = e
    return partner


def schema(task: Task, episode: Episode) -> Reward:
    """The share of the last reply's calls that name a tool that was shown and fit its parameters.

    Where the row has a `schema` column, the reply itself must be JSON that fits it.
    """
    if (wanted := column(task, "schema", dict[str, Any], None)) is not None:
        try:
            value = json.loads(re.sub(r"\A```(json)?|```\Z", "", episode.reply.content))
            check_json(value)
        except (ValueError, RecursionError):
            return Reward(0.0, False)
        return Reward(float(right := misfit(value, wanted) is None), right)
    if needed := needed_arguments(task):
        return _asked(task, episode, needed)
    if (expected := calls_in(task.answer)) is None:
        return _share_that_fits(task, episode, most=len(episode.reply.tool_calls))
    most = len(possible_calls(task, episode, expected))
    reward = _share_that_fits(task, episode, most) if most else abstained(task, episode)
    return reward if most == len(expected) else _excused(reward)


def _share_that_fits(task: Task, episode: Episode, most: int) -> Reward:
    """Calls beyond the `most` that are expected earn nothing and dilute the rest."""
    tools, made = episode.last_turn.tools or task.tools, calls_made(episode)
    schemas = [(call, parameters_of(tools, call.name)) for call in made]
    fitting = sum(misfit_of_call(call.arguments, own) is None for call, own in schemas if own)
    share = min(fitting, most) / max(1, len(made))
    return Reward(share, share == 1)
