"""BabyAI's levels, from the `minigrid` package, with the agent's view told in words."""

from functools import partial
from typing import Any

from callgrove.config import Count, CountOrZero
from callgrove.envs.adapters import library, opening_and_seed, seeds
from callgrove.envs.env_loop import use_env
from callgrove.envs.memory import recent
from callgrove.envs.tasks import with_tasks
from callgrove.errors import InputError, suggest
from callgrove.protocols import Context
from callgrove.records import Reward, Task
from callgrove.rewards.answers import chosen

ACTIONS = ("left", "right", "forward", "pickup", "drop", "toggle")
"""In minigrid's order. The first two turn on the spot."""
_RULES = f"You are in a grid world. Answer with one of: {', '.join(ACTIONS)}."


class Level:
    def __init__(self, name: str) -> None:
        library("minigrid", "embodied")
        gymnasium, prefix = library("gymnasium"), "BabyAI-"
        known = {
            key.removeprefix(prefix).rpartition("-")[0]: key
            for key in gymnasium.registry
            if key.startswith(prefix)
        }
        if name not in known:
            raise InputError(f"BabyAI has no level {name!r}. {suggest(name, known)}")
        # It prints each layout that it rejects, which would spoil our standard output.
        vars(library("minigrid.envs.babyai.core.roomgrid_level"))["print"] = lambda *_: None
        self._env = gymnasium.make(known[name], disable_env_checker=True).unwrapped
        self._bot: Any = None
        self.close = self._env.close

    def reset(self, seed: int) -> str:
        self._env.reset(seed=seed)
        return self._seen()

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, bool]]:
        # `done` does nothing, and still takes a step, so a wrong word is never the cheapest move.
        name = chosen(text, ACTIONS)
        action = self._env.actions.done if name is None else ACTIONS.index(name)
        _, reward, finished, cut_short, _ = self._env.step(action)
        return self._seen(), reward, finished, cut_short, {"success": reward > 0}

    def next_move(self) -> str:
        """The choice of BabyAI's own bot, which must have made all the earlier ones."""
        self._bot = self._bot or library("minigrid.utils.baby_ai_bot").BabyAIBot(self._env)
        return (*ACTIONS, "done")[self._bot.replan()]

    def _seen(self) -> str:
        grid, is_visible = self._env.gen_obs_grid()
        middle, bottom, lines = grid.width // 2, grid.height - 1, []
        for ahead in range(grid.height):
            for x in range(grid.width):
                thing, aside = grid.get(x, bottom - ahead), x - middle
                if not (thing and is_visible[x, bottom - ahead] and (ahead or aside)):
                    continue
                if thing.type != "wall" or not (ahead and aside):  # The others only repeat them.
                    side = "right" if aside > 0 else "left"
                    where = [f"{ahead} ahead"] if ahead else []
                    where += [f"{abs(aside)} {side}"] if aside else []
                    lines.append(f"{_named(thing)}: {', '.join(where)}")
        if self._env.carrying:
            lines.append(f"You carry the {_named(self._env.carrying)}.")
        return "\n".join([*lines, f"Mission: {self._env.mission}"])


def _named(thing: Any) -> str:
    if thing.type == "door":
        state = "open" if thing.is_open else "locked" if thing.is_locked else "closed"
        return f"{state} {thing.color} door"
    return "wall" if thing.type == "wall" else f"{thing.color} {thing.type}"


@with_tasks(seeds)
async def babyai(
    task: Task,
    ctx: Context,
    *,
    level: str = "GoToLocal",
    turns: Count = 64,
    history: CountOrZero | None = 4,
) -> Reward:
    """`level` is a name such as `PickupLoc`. The reward is the level's, which favours speed."""
    opening, seed = opening_and_seed(task, ctx)
    return await use_env(
        opening or [{"role": "system", "content": _RULES}],
        ctx,
        partial(Level, level),
        seed=seed,
        turns=turns,
        memory=recent(history),
        solver=Level.next_move,
    )
