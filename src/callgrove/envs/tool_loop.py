"""The usual agent: ask, run the calls, show their results, and ask again."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from callgrove.chat.tools import tool_name
from callgrove.envs.functions import FunctionTool
from callgrove.envs.memory import Memory, Messages, whole
from callgrove.envs.toolbox import Toolbox
from callgrove.errors import ContextFull, InputError
from callgrove.protocols import Context
from callgrove.records import GivenReply, Message, Reply, Tool
from callgrove.util.threads import all_of, awaited

Pick = Callable[[Messages, Sequence[Tool]], Sequence[Tool] | Awaitable[Sequence[Tool]]]


async def use_tools(
    messages: Messages,
    ctx: Context,
    functions: Iterable[Callable[..., Any] | FunctionTool],
    *,
    turns: int = 10,
    tokens: float = math.inf,
    total_seconds: float = math.inf,
    call_seconds: float = 30.0,
    result_characters: int = 4000,
    pick: Pick = lambda messages, tools: tools,
    memory: Memory = whole,
    solver: Callable[[Messages], GivenReply] | None = None,
    until: Callable[[], bool] = lambda: False,
    **sampling: Any,
) -> list[Message | Reply]:
    """Go on until a reply makes no call, or a limit is met. Returns the replies and the results.

    `tokens` is for all replies and `total_seconds` for all calls. Both are checked between turns.
    `solver` gives a guide's next reply, from the replies and results so far. `until` is asked after
    each turn's calls whether the task is over.
    """
    limits = turns, tokens, total_seconds, call_seconds, result_characters
    if not all(limit > 0 for limit in limits):
        raise InputError("Each of use_tools' limits must be above 0.")
    toolbox = Toolbox(functions, call_seconds, result_characters)
    history: list[Message | Reply] = []
    for _ in range(turns):
        try:
            shown = await awaited(memory(messages, tuple(history), ctx))
            tools = await awaited(pick(shown, toolbox.schemas))
            if solver and ctx.guiding:
                sampling["reply"] = await awaited(solver(history))
            history.append(reply := await ctx.chat(shown, tools, **sampling))
        except ContextFull:
            if not history:  # The model has had no chance, so there is nothing to score.
                raise
            return history
        if not reply.tool_calls and not reply.parse_error:
            return history
        started, names = time.monotonic(), list(map(tool_name, tools))
        history += await all_of(toolbox.result(call, names) for call in reply.tool_calls)
        if reply.parse_error:
            history.append({"role": "user", "content": f"Error: {reply.parse_error}"})
        if until():
            return history
        total_seconds -= time.monotonic() - started
        tokens -= sum(len(turn.sampled_ids) for turn in ctx.turns if turn.reply is reply)
        if min(total_seconds, tokens) <= 0:
            ctx.end("tokens" if tokens <= 0 else "time")
            return history
    ctx.end("turns")
    return history
