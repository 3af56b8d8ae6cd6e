"""Play an environment that has Gymnasium's `reset` and `step`, in text."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from typing import Any

from callgrove.envs.memory import Memory, Messages, recent, whole
from callgrove.envs.toolbox import as_text
from callgrove.errors import ContextFull, InputError
from callgrove.protocols import Context
from callgrove.records import Message, Reply, Reward, Task
from callgrove.threads import OwnThread, awaited

_SUCCESS = ("success", "is_success", "won")


async def use_env(
    messages: Messages,
    ctx: Context,
    make: Callable[[], Any],
    *,
    seed: int | None = None,
    turns: int = 20,
    memory: Memory = whole,
    action: Callable[[Reply], Any] = lambda reply: reply.content,
    **sampling: Any,
) -> Reward:
    """Make the environment, play it and close it. Each step's reward is kept on its turn.

    `messages` come before the observations. `make` and the methods may be plain or async.
    """
    with closing(OwnThread()) as thread:
        env = await thread.call(make)
        try:
            started = await thread.call(env.reset, seed=ctx.seed if seed is None else seed)
            observation = started[0] if isinstance(started, tuple) else started
            history: list[Message | Reply] = []
            info: Mapping[str, Any] = {}
            for turn in range(turns):
                history += _as_messages(observation)
                try:
                    shown = await awaited(memory(messages, tuple(history), ctx))
                    history.append(reply := await ctx.chat(shown, **sampling))
                except ContextFull:
                    if not turn:
                        raise
                    break
                outcome = _five(await thread.call(env.step, action(reply)))
                following, reward, finished, cut_short, info = outcome
                ctx.reward(reply, reward, state=as_text(observation))
                if cut_short and not finished:
                    ctx.end("truncated")
                if finished or cut_short:
                    break
                observation = following
            else:
                ctx.end("turns")
            return Reward(0.0, next((bool(info[key]) for key in _SUCCESS if key in info), None))
        finally:
            if hasattr(env, "close"):
                await thread.call(env.close)


async def use_board(
    task: Task,
    ctx: Context,
    game: Callable[[str], Any],
    rules: str,
    turns: int,
    history: int | None,
) -> Reward:
    """A game that is made from the task's last message. Any before that replace the rules."""

    async def make() -> Any:  # Not in a thread, so that a run repeats bit for bit.
        return game(task.messages[-1]["content"])

    opening = task.messages[:-1] or [{"role": "system", "content": rules}]
    return await use_env(opening, ctx, make, turns=turns, memory=recent(history))


def final_answer(text: str) -> str:
    """What the last `<answer>` tags hold, or else the last line."""
    tagged = text.rpartition("</answer>")[0].rpartition("<answer>")
    return (tagged[2] if tagged[1] else text.strip().rpartition("\n")[2]).strip()


def chosen(text: str, choices: Collection[str]) -> str | None:
    """The one choice that the answer names. Naming several is choosing none."""
    named = set(re.findall(r"\w+", final_answer(text).lower())).intersection(choices)
    return named.pop() if len(named) == 1 else None


def _as_messages(observation: Any) -> list[Message]:
    listed = isinstance(observation, list)
    if listed and all(isinstance(one, Mapping) and "role" in one for one in observation):
        return list(observation)
    return [{"role": "user", "content": as_text(observation)}]


def _five(outcome: Any) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    if not isinstance(outcome, tuple | list) or len(outcome) not in (4, 5):
        raise InputError(
            "The environment's step must give (observation, reward, terminated, truncated, "
            f"info), but gave {outcome!r:.200}."
        )
    observation, reward, finished, *cut_short, info = outcome
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise InputError(f"The environment gave the reward {reward!r}. Give a finite number.")
    return observation, float(reward), bool(finished), any(cut_short), info or {}
