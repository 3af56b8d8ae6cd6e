"""Play an environment that has Gymnasium's `reset` and `step`, in text."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from callgrove.chat.image_places import loaded
from callgrove.chat.messages import as_message
from callgrove.envs.memory import Memory, Messages, whole
from callgrove.envs.toolbox import as_content
from callgrove.errors import ContextFull, InputError
from callgrove.protocols import Context
from callgrove.records import GivenReply, Message, Reply, Reward, images_in
from callgrove.util.threads import OwnThread, awaited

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
    solver: Callable[[Any], GivenReply] | None = None,
    **sampling: Any,
) -> Reward:
    """Make the environment, play it and close it. Each step's reward is kept on its turn.

    `messages` come before the observations. `make` and the methods may be plain or async.
    `solver` gives a guide's next reply, from the environment.
    """
    if not callable(make):
        raise InputError("use_env takes a function that makes the environment, such as its class.")
    with closing(OwnThread()) as thread:
        env = await thread.call(make)
        try:
            started = await thread.call(env.reset, seed=ctx.seed if seed is None else seed)
            observation = started[0] if isinstance(started, tuple) else started
            history: list[Message | Reply] = []
            info: Mapping[str, Any] = {}
            for turn in range(turns):
                history += (seen := _as_messages(observation))
                try:
                    shown = await awaited(memory(messages, tuple(history), ctx))
                    if solver and ctx.guiding:
                        sampling["reply"] = await thread.call(solver, env)
                    history.append(reply := await ctx.chat(shown, **sampling))
                except ContextFull:
                    if not turn:
                        raise
                    break
                outcome = _checked_step(await thread.call(env.step, action(reply)))
                following, reward, finished, cut_short, info = outcome
                ctx.reward(reply, reward, state=_state(seen))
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


def _as_messages(observation: Any) -> list[Message]:
    if observation is None:
        raise InputError("The environment's reset or step gave None. Return what the model sees.")
    listed = isinstance(observation, list)
    if listed and all(isinstance(one, Mapping) and "role" in one for one in observation):
        # Images are loaded at once, since the next step may overwrite their files.
        return [loaded(as_message(message)) for message in observation]
    return [{"role": "user", **as_content(observation)}]


def _state(seen: list[Message]) -> str:
    """A key that is the same for equal observations."""
    digests = (image.digest for image in images_in(seen))
    return "\n".join([*(message["content"] for message in seen), *digests])


def _checked_step(outcome: Any) -> tuple[Any, float, bool, bool, Mapping[str, Any]]:
    if not isinstance(outcome, tuple | list) or len(outcome) not in (4, 5):
        raise InputError(
            "The environment's step must give (observation, reward, terminated, truncated, "
            f"info), but gave {outcome!r:.200}."
        )
    observation, reward, finished, *cut_short, info = outcome
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise InputError(f"The environment gave the reward {reward!r}. Give a finite number.")
    return observation, float(reward), bool(finished), any(cut_short), info or {}
