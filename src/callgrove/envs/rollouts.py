"""Rollouts that leave the scoring to the run's reward."""

import random
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from callgrove.chat.tools import in_python_terms
from callgrove.config import Count, CountOrZero
from callgrove.config.retrieval import KEYWORDS
from callgrove.envs.adapters.mcp_client import mcp_server
from callgrove.envs.memory import recent
from callgrove.envs.shortlist import ToolRetriever, by_retriever, needed_tools, query_of, shortlist
from callgrove.envs.tool_loop import use_tools
from callgrove.errors import InputError
from callgrove.protocols import Context
from callgrove.records import Task
from callgrove.util.lookup import Named


async def single_turn(task: Task, ctx: Context) -> None:
    """Ask once, with all of the task's tools."""
    await ctx.chat(task.messages, tools=task.tools)


async def shortlisted(task: Task, ctx: Context, *, k: Count = 8, needed: bool = False) -> None:
    """Ask once, with the `k` tools that best fit the request.

    With `needed`, training shows the tools that the answer calls, and the nearest others.
    """
    await ctx.chat(task.messages, tools=shortlist(task, k, needed=needed))


async def varied(task: Task, ctx: Context, *, others: CountOrZero = 3) -> None:
    """Ask once, with the tools that are needed and up to `others` that look most alike.

    Their number, order and spelling differ from group to group, so that what is learned does not
    hang on any of those. Evaluation does not use the answer, and shows the eight nearest.
    """
    retriever, query = ToolRetriever(KEYWORDS), query_of(task.messages)
    if not ctx.training:
        await ctx.chat(task.messages, retriever.nearest(query, task.tools, 8))
        return
    chance = random.Random(ctx.seed)
    calls = (call for message in task.messages for call in message.get("tool_calls", ()))
    needed = needed_tools(task) | {call["function"]["name"] for call in calls}
    count = max(1, len(needed)) + chance.randint(0, others)
    shown = retriever.nearest(query, task.tools, count, needed)
    chance.shuffle(shown)
    await ctx.chat(task.messages, chance.choice([shown, list(map(in_python_terms, shown))]))


ASK_ONCE = (single_turn, shortlisted, varied)
"""These show the task's own messages, and take one reply."""


async def tools(
    task: Task,
    ctx: Context,
    *,
    functions: Sequence[Named] | Named = (),
    mcp: Sequence[str] | str = (),
    shared: bool = False,
    k: Count | None = None,
    turns: Count = 10,
    history: Count | None = None,
) -> None:
    """The tool loop, with these functions and the tools of these MCP servers.

    Each episode starts its own servers, unless they keep no state and are `shared`.
    """
    offered: list[Any] = [functions] if callable(functions) else list(functions)
    async with AsyncExitStack() as stack:
        for server in [mcp] if isinstance(mcp, str) else mcp:
            if shared:
                offered += await ctx.resource(mcp_server, server)
            else:
                offered += await stack.enter_async_context(mcp_server(server))
        if not offered:
            raise InputError("rollout=tools has none. Set rollout.functions or rollout.mcp.")
        pick: Any = {"pick": by_retriever(k)} if k else {}
        await use_tools(task.messages, ctx, offered, turns=turns, memory=recent(history), **pick)
