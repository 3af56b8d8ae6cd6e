"""Rollouts of one call."""

from callgrove.config import Count
from callgrove.envs.shortlist import shortlist
from callgrove.protocols import Context
from callgrove.records import Task


async def single_turn(task: Task, ctx: Context) -> None:
    """Ask once, with all of the task's tools."""
    await ctx.chat(task.messages, tools=task.tools)


async def shortlisted(task: Task, ctx: Context, *, k: Count = 8) -> None:
    """Ask once, with the `k` tools that best fit the request."""
    await ctx.chat(task.messages, tools=shortlist(task, k))
