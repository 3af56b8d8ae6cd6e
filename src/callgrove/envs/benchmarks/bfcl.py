"""BFCL's tasks, and the rules by which each category is played and judged."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from callgrove.chat.parsing import auto, split_thinking
from callgrove.chat.tools import VerbatimTool, as_tool, tool_name
from callgrove.config import CountOrZero
from callgrove.data.matching import AcceptedCall, Expected
from callgrove.data.prompt_keys import SPLIT_KEY
from callgrove.data.task_columns import column
from callgrove.envs.benchmarks.bfcl_apis import Apis
from callgrove.envs.benchmarks.bfcl_package import Entry, Package, package
from callgrove.envs.tasks import with_tasks
from callgrove.errors import ContextFull, InputError, suggest
from callgrove.protocols import Context
from callgrove.records import GivenReply, Message, Reply, Reward, Task, Tool, ToolCall

SIMPLE = ("simple_python", "simple_java", "simple_javascript")
NON_LIVE = (*SIMPLE, "multiple", "parallel", "parallel_multiple")
LIVE = ("live_simple", "live_multiple", "live_parallel", "live_parallel_multiple")
IRRELEVANCE = ("irrelevance", "live_irrelevance")
MULTI_TURN = tuple(f"multi_turn_{k}" for k in ("base", "miss_func", "miss_param", "long_context"))
CATEGORIES = (*NON_LIVE, *LIVE, *IRRELEVANCE, "live_relevance", *MULTI_TURN)
NOT_RUN = ("web_search", "memory")
"""One needs a paid search API, and the other a run of earlier conversations for each model."""
_GROUPS: dict[str, Sequence[str]] = {"non_live": NON_LIVE, "live": LIVE, "multi_turn": MULTI_TURN}
_GROUPS["single_turn"] = (*NON_LIVE, *LIVE, *IRRELEVANCE)
_MOST_STEPS = 21
"""After so many replies with calls to one request, the leaderboard ends the conversation."""


def categories_named(names: str | Sequence[str]) -> list[str]:
    """In the leaderboard's order. The name of an average stands for its categories."""
    chosen: set[str] = set()
    for name in map(str.strip, names.split(",") if isinstance(names, str) else names):
        if name.startswith(NOT_RUN):
            raise InputError(f"BFCL's web search and memory are not run here. Take out {name}.")
        if name not in (known := (*CATEGORIES, *_GROUPS)):
            raise InputError(f"BFCL has no category {name!r}. {suggest(name, known)}")
        chosen.update(_GROUPS.get(name, [name]))
    return [name for name in CATEGORIES if name in chosen]


def tasks(
    categories: str | Sequence[str] = "multi_turn_base", folder: str | None = None
) -> Iterator[Task]:
    for category in categories_named(categories):
        for name, entry in package(folder).entries(category).items():
            extra = {"category": category, "entry": name}
            if category in MULTI_TURN:  # The four categories vary the same 200 conversations.
                extra[SPLIT_KEY] = f"multi_turn_{name.rpartition('_')[2]}"
            tools = tuple(map(as_tool, entry.row["function"]))
            yield Task(name, entry.row["question"][0], tools, _expected(entry), extra)


@with_tasks(tasks)
async def bfcl(
    task: Task, ctx: Context, *, folder: str | None = None, others: CountOrZero | None = None
) -> Reward:
    """A model that is trained here has no BFCL score that compares with the leaderboard's.

    `categories` are BFCL's, and `folder` is a `bfcl_eval` other than the installed one. With
    `others`, training shows a conversation only the tools that it needs and so many more.
    """
    source = await ctx.resource(package, folder)
    entry = source.entries(column(task, "category", str))[column(task, "entry", str)]
    task = replace(task, tools=_as_published(task.tools, entry))
    if entry.category in MULTI_TURN:
        if ctx.training and others is not None:
            task = replace(task, tools=_fewer(task.tools, entry, others, ctx.seed))
        reward = await _converse(task, ctx, source, entry)
    else:
        calls = calls_read(await ctx.chat(task.messages, task.tools))
        if "relevance" in entry.category:
            is_right = bool(calls) == (entry.category == "live_relevance")
        else:
            is_right = source.accepts(entry, calls)
        reward = Reward(float(is_right), is_right)
    # The leaderboard overlooks a malformed call, which training must not reward.
    is_malformed = any(turn.reply.parse_error for turn in ctx.turns)
    return Reward(0.0, reward.correct) if is_malformed else reward


def calls_read(reply: Reply) -> list[ToolCall]:
    """The leaderboard keeps the well-formed tagged calls of a reply that has a malformed one."""
    if not reply.parse_error:
        return reply.tool_calls
    tagged = re.findall(r"(?s)<tool_call>.*?</tool_call>", split_thinking(reply.text)[1] or "")
    return [call for text in tagged for call in auto(text).tool_calls]


async def _converse(task: Task, ctx: Context, source: Package, entry: Entry) -> Reward:
    """The reward is the share of requests that were met. The first failure decides the verdict."""
    ours, theirs = Apis(source, entry), Apis(source, entry)
    messages: list[Message | Reply] = []
    results, met, wanted = Counter[str](), 0, sum(map(bool, entry.truth))
    for number, truth in enumerate(entry.truth):
        messages += _request(source, entry, number) if number else task.messages
        expected = list(map(theirs.read_call, truth))
        try:
            steps = await _answer(messages, task.tools, ctx, ours, expected)
        except ContextFull:
            if not ctx.turns:  # The model has had no chance, so there is nothing to score.
                raise
            return Reward(met / wanted, False)
        results.update(result for step in steps for result in step)
        # A request that cannot be met yet is not judged, but what it changes counts in the next.
        if needed := Counter(map(theirs.result, expected)):
            if not (steps and needed <= results and ours.is_in_state_of(theirs)):
                return Reward(met / wanted, False)
            met += 1
        if len(steps) == _MOST_STEPS:
            ctx.end("turns")
            return Reward(met / wanted, number + 1 == len(entry.truth))
    return Reward(1.0, True)


async def _answer(
    messages: list[Message | Reply],
    tools: Sequence[Tool],
    ctx: Context,
    apis: Apis,
    expected: Sequence[ToolCall],
) -> list[list[str]]:
    """Add replies and results until a reply makes no call. Gives the results of each reply."""
    steps: list[list[str]] = []
    guide: list[GivenReply] = [
        *in_steps(expected),
        "Done." if expected else "I need more for that.",
    ]
    while len(steps) < _MOST_STEPS:
        reply = await ctx.chat(messages, tools, reply=guide[len(steps)] if ctx.guiding else None)
        messages.append(reply)
        if not (calls := calls_read(reply)):
            break
        steps.append(list(map(apis.result, calls)))
        for call, result in zip(calls, steps[-1], strict=True):
            about = {"role": "tool", "tool_call_id": call.id, "name": call.name}
            messages.append(about | {"content": result})
    return steps


def in_steps(calls: Sequence[ToolCall]) -> list[Sequence[ToolCall]]:
    """One call at a time if the limit allows, since a later one may take a value from a result."""
    return [[call] for call in calls] if len(calls) < _MOST_STEPS else [calls]


def _request(source: Package, entry: Entry, number: int) -> Sequence[Message]:
    if functions := entry.row.get("missed_function", {}).get(str(number)):
        return [{"role": "user", "content": source.offer_of(functions)}]
    return list(entry.row["question"][number])


def _expected(entry: Entry) -> list[Expected] | None:
    if entry.category in (*MULTI_TURN, "live_relevance"):
        return None
    calls = [AcceptedCall(*pair) for call in entry.truth for pair in call.items()]
    if "java" not in entry.category:
        return list(calls)
    # Their arguments are source code. JSON is that for all but Java's collections and suffixes.
    return [
        ToolCall(call.name, {key: _as_source(value) for key, value in call.arguments.items()})
        for call in map(AcceptedCall.first, calls)
    ]


def _as_source(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _fewer(tools: Sequence[Tool], entry: Entry, others: int, seed: int) -> tuple[Tool, ...]:
    needed = {call.partition("(")[0] for calls in entry.truth for call in calls}
    rest = [name for name in map(tool_name, tools) if name not in needed]
    needed.update(random.Random(seed).sample(rest, min(others, len(rest))))
    return tuple(tool for tool in tools if tool_name(tool) in needed)


def _as_published(tools: Sequence[Tool], entry: Entry) -> tuple[Tool, ...]:
    """The leaderboard shows a local model BFCL's own spelling. An edited tool stays as it is."""
    published = list(map(VerbatimTool, entry.row["function"]))
    return tuple(next((one for one in published if one == tool), tool) for tool in tools)
