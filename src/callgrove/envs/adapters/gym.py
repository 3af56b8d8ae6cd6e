"""Gymnasium's environments, and any class with its `reset` and `step`."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import AfterValidator

from callgrove.config import Count, CountOrZero
from callgrove.envs.adapters import library, opening_and_seed, seeds
from callgrove.envs.env_loop import use_env
from callgrove.envs.memory import recent
from callgrove.envs.tasks import with_tasks
from callgrove.errors import InputError
from callgrove.lookup import find
from callgrove.protocols import Context
from callgrove.records import Reward, Task
from callgrove.rewards.answers import chosen


class _InWords:
    """Numbered actions by name, and the text that the environment renders, if it does."""

    def __init__(self, make: Callable[[], Any], actions: Sequence[str]) -> None:
        self._env, self._actions = make(), [action.lower() for action in actions]
        self.close = getattr(self._env, "close", lambda: None)

    def reset(self, seed: int) -> str:
        count = getattr(getattr(self._env, "action_space", None), "n", len(self._actions))
        if count != len(self._actions):
            raise InputError(f"The environment has {count} actions. Name each in rollout.actions.")
        return self._see(self._env.reset(seed=seed)[0])

    def step(self, action: str) -> tuple[Any, ...]:
        if (name := chosen(action, self._actions)) is None:
            return self._seen, 0.0, False, False, {}
        observation, *rest = self._env.step(self._actions.index(name))
        return self._see(observation), *rest

    def _see(self, observation: Any) -> str:
        if getattr(self._env, "render_mode", None) == "ansi":
            # Colour is how these mark the player.
            observation = re.sub(r"\x1b\[[1-9][\d;]*m(.*?)\x1b\[0m", r"[\1]", self._env.render())
        self._seen = f"{observation}\nAnswer with one of: {', '.join(self._actions)}."
        return self._seen


def _in_text(make: Callable[[], Any]) -> Any:
    if count := getattr(getattr(env := make(), "action_space", None), "n", None):
        getattr(env, "close", lambda: None)()
        raise InputError(f"The environment has {count} actions. Name each in rollout.actions.")
    return env


def _maker(env: str | Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(env, str):
        return env
    if ":" in env and env.rpartition(":")[2].isidentifier():
        return find(env, f"rollout.env={env}")
    return partial(library("gymnasium").make, env)


@with_tasks(seeds)
async def gym(
    task: Task,
    ctx: Context,
    *,
    env: Annotated[str | Callable[..., Any], AfterValidator(_maker)],
    options: Mapping[str, Any] | None = None,
    actions: Sequence[str] = (),
    turns: Count = 20,
    history: CountOrZero | None = None,
) -> Reward:
    """`env` is a Gymnasium id, or `file.py:Class`. It is made with `options`."""
    make: Callable[[], Any] = partial(_maker(env), **(options or {}))
    make = partial(_InWords, make, actions) if actions else partial(_in_text, make)
    opening, seed = opening_and_seed(task, ctx)
    return await use_env(opening, ctx, make, seed=seed, turns=turns, memory=recent(history))
