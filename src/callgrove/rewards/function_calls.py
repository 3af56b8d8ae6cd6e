"""The reward for function calling."""

from collections.abc import Sequence
from typing import Any

from callgrove.chat.tools import parameters_of, tool_name
from callgrove.chat.values import brief
from callgrove.data.matching import Expected, check_arguments
from callgrove.errors import InputError
from callgrove.records import Episode, Reward, Task, ToolCall


def calls(task: Task, episode: Episode, *, exact_text: bool = False) -> Reward:
    """Compare the last reply's calls with `task.answer`, in any order.

    `correct` needs exactly the expected calls, by BFCL's rules, which compare text without case,
    spaces or punctuation unless `exact_text` is set. The value also pays for each stage on the
    way: 0.1 for parsing, 0.1 for using tools that exist, 0.3 for the right names and 0.3 for the
    right arguments, with the last 0.2 for being correct.
    """
    expected, made = expected_calls(task), episode.reply.tool_calls
    if not expected:
        return abstained(episode)

    # Shares are of the longer list, so that spraying calls lowers them.
    count = max(len(expected), len(made))
    names = {tool_name(tool) for tool in task.tools} | {call.name for call in expected}
    shares = _pair_up(task, expected, made, exact_text)
    correct = shares == [1.0] * count
    parts = {
        "parses": float(any(call.name in names or _fits_a_tool(call, task) for call in made)),
        "known": sum(call.name in names for call in made) / count,
        "name": len(shares) / count,
        "arguments": sum(shares) / count,
    }
    points = parts["parses"] + parts["known"] + 3 * (parts["name"] + parts["arguments"])
    return Reward((points + 2 * correct) / 10, correct, parts)


def abstained(episode: Episode) -> Reward:
    """When no tool fits. As in BFCL, any reply without a call is correct.

    Only a finished answer is paid: silence is none, and a cut or malformed reply may be a call.
    """
    reply = episode.reply
    answered = reply.content and episode.turns[-1].finish_reason == "stop" and not reply.parse_error
    return Reward(float(bool(answered) and not reply.tool_calls), not reply.tool_calls)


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


def _fits_a_tool(call: ToolCall, task: Task) -> bool:
    """Paid for any call at all, a small model learns to copy the example in its prompt."""
    declared = (tool["function"]["parameters"].get("properties") or {} for tool in task.tools)
    known = (*declared, *(wanted.arguments for wanted in task.answer))
    return bool(call.arguments) and any(call.arguments.keys() <= keys.keys() for keys in known)


def _pair_up(
    task: Task, expected: Sequence[Expected], made: Sequence[ToolCall], exact_text: bool
) -> list[float]:
    """The share of right arguments for each pair of calls with one name."""

    def right(wanted: Expected, call: ToolCall) -> float:
        schema = parameters_of(task.tools, call.name)
        checks = check_arguments(wanted, call, schema, exact_text=exact_text)
        return sum(checks) / len(checks) if checks else 1.0

    share = {
        (e, m): right(wanted, call)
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
    return [share[e, m] for m, e in partner.items()]
