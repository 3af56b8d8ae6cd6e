"""The reward for function calling."""

from collections.abc import Sequence

from callgrove.chat.messages import tool_name
from callgrove.data.answers import AcceptedCall, check_arguments
from callgrove.errors import InputError
from callgrove.records import Episode, Reward, Task, ToolCall

Expected = ToolCall | AcceptedCall


def calls(task: Task, episode: Episode) -> Reward:
    """Compare the last reply's calls with `task.answer`, in any order.

    `correct` needs exactly the expected calls. The value also pays for each stage on the way:
    0.1 for parsing, 0.1 for using tools that exist, 0.3 for the right names and 0.3 for the
    right arguments, with the last 0.2 for being correct.
    """
    expected, reply = expected_calls(task), episode.reply
    made = reply.tool_calls
    if not expected:
        # A reply that was cut off may have been on its way to a call.
        finished = episode.turns[-1].finish_reason == "stop"
        abstained = finished and not made and reply.parse_error is None
        return Reward(float(abstained), abstained)

    # Shares are of the longer list, so that spraying calls lowers them.
    count = max(len(expected), len(made))
    names = {tool_name(tool) for tool in task.tools} | {call.name for call in expected}
    shares = _pair_up(expected, made)
    correct = shares == [1.0] * count
    parts = {
        "parses": float(bool(made)),
        "known": sum(call.name in names for call in made) / count,
        "name": len(shares) / count,
        "arguments": sum(shares) / count,
    }
    points = parts["parses"] + parts["known"] + 3 * (parts["name"] + parts["arguments"])
    return Reward((points + 2 * correct) / 10, correct, parts)


def expected_calls(task: Task) -> list[Expected]:
    answer = task.answer
    if not isinstance(answer, list) or not all(isinstance(call, Expected) for call in answer):
        raise InputError(
            f"The reward `calls` needs expected calls, but task {task.id!r} has the answer "
            f'{answer!r}. Give the row "answer": [{{"name": ..., "arguments": {{...}}}}], or [] '
            "for no call; or set reward=FILE.py:FUNCTION."
        )
    return answer


def _pair_up(expected: Sequence[Expected], made: Sequence[ToolCall]) -> list[float]:
    """The share of right arguments for each pair of calls with one name."""
    share = {
        (e, m): sum(checks) / len(checks) if (checks := check_arguments(wanted, call)) else 1.0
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
