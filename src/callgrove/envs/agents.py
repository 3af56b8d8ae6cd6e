"""Train an existing agent that is a Python function, and that reaches the model by its web API."""

import inspect
import logging
from collections.abc import Callable
from contextlib import closing
from typing import Annotated, Any

from pydantic import AfterValidator

from callgrove.data.columns import canonical
from callgrove.errors import InputError
from callgrove.protocols import Context
from callgrove.records import MAIN, Episode, Reward, Task
from callgrove.util.lookup import Named
from callgrove.util.notices import WarnOnce
from callgrove.util.threads import OwnThread
from callgrove.util.tracebacks import describe

_warn_once = WarnOnce(logging.getLogger(__name__))


def _takes_endpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    taken = inspect.signature(function).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in taken.values())
    if not takes_any and not {"base_url", "api_key"} <= taken.keys():
        raise InputError(
            "The agent's function must take `base_url` and `api_key` for its client, or it would "
            "call your real provider. Run one that reads OPENAI_BASE_URL with rollout=program."
        )
    return function


async def agent(
    task: Task,
    ctx: Context,
    *,
    function: Annotated[Named, AfterValidator(_takes_endpoint)],
    failure: float | None = None,
) -> Reward | None:
    """`function` gets what its parameters name. If it raises after a turn, it earns `failure`."""
    arguments = _arguments(_takes_endpoint(function), task, ctx)
    try:
        with closing(OwnThread()) as thread:
            returned = await thread.call(function, **arguments)
    except Exception as error:
        if failure is None or not ctx.turns:
            raise InputError(f"The agent raised {describe(error)}") from None
        _warn_once(f"The agent earns rollout.failure for {describe(error)}", type(error).__name__)
        ctx.end("failed")
        return Reward(failure, False)
    turns = Episode("", ctx.turns).trained_turns
    earlier = {turn.reply.content for turn in turns[:-1]}
    last = [turn.reply.content for turn in turns[-1:]]
    if isinstance(returned, str) and returned in earlier - {"", *last}:
        _warn_once(
            "The agent returned an earlier reply, and the built-in rewards read the last. To score "
            "what it returns, call it from a rollout of your own."
        )
    return None


def opening_of(task: Task) -> dict[str, Any]:
    def last(role: str) -> Any:
        return next((m["content"] for m in reversed(task.messages) if m["role"] == role), None)

    return {"prompt": last("user"), "system": last("system")}


def _arguments(function: Callable[..., Any], task: Task, ctx: Context) -> dict[str, Any]:
    usual = {**opening_of(task), "base_url": ctx.base_url, "api_key": ctx.api_key, "model": MAIN}
    columns = {canonical(key): value for key, value in task.extra.items()} | dict(task.extra)
    known = {**columns, "messages": task.messages, "tools": task.tools, **usual}
    arguments: dict[str, Any] = {}
    for name, one in inspect.signature(function).parameters.items():
        needed = one.default is one.empty
        if one.kind is one.VAR_KEYWORD:
            arguments = usual | arguments
        elif known.get(name) is not None or (needed and name in known):
            arguments[name] = known[name]
        elif needed and one.kind is not one.VAR_POSITIONAL:
            raise InputError(f"The agent takes `{name}`, but there is only: {', '.join(known)}.")
    return arguments
