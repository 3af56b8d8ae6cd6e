"""TextWorld's generated games, and ALFWorld's household tasks, which run on TextWorld."""

import json
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from callgrove.config import Count, CountOrZero
from callgrove.data.task_columns import column
from callgrove.envs.adapters import library, opening_and_seed, seeds
from callgrove.envs.env_loop import use_env
from callgrove.envs.memory import Messages, recent
from callgrove.envs.tasks import asking, with_tasks, without_label
from callgrove.errors import InputError
from callgrove.protocols import Context
from callgrove.records import Reward, Task
from callgrove.util.deadlines import in_turn
from callgrove.util.sandbox import is_inside
from callgrove.util.threads import in_thread

_RULES = "You play a text game. Answer with one of the commands that are listed, and nothing else."
_ONE_AT_A_TIME = threading.Lock()
"""TextWorld's parsers are shared by all games, and are not safe between threads."""


class Game:
    def __init__(self, file: Path, wrappers: list[Any]) -> None:
        textworld = library("textworld", "embodied")
        wanted = dict.fromkeys(("admissible_commands", "won", "objective", "description"), True)
        infos = textworld.EnvInfos(**wanted, extras=["walkthrough"])
        with _ONE_AT_A_TIME:
            self._env = textworld.start(str(file), infos, wrappers=wrappers)
        self.close = self._env.close

    def reset(self, seed: int) -> str:
        with _ONE_AT_A_TIME:
            self._state = state = self._env.reset()
        self._walkthrough = iter(state.get("extra.walkthrough") or ())
        opening, marker, asked = state.feedback.partition("Your task is to: ")  # ALFWorld's.
        self._goal = asked.strip() if marker else state["objective"]
        return self._seen(opening if marker else state["description"])

    def step(self, text: str) -> tuple[str, float, bool, bool, dict[str, bool]]:
        # Only a listed command reaches the game, whose `save` and `script` would write files.
        listed = {one.lower(): one for one in self._state["admissible_commands"]}
        if not (command := listed.get(text.strip(" \n>`\"'.").lower())):
            return self._seen("That is not one of the commands."), 0.0, False, False, {"won": False}
        with _ONE_AT_A_TIME:
            self._state, _, finished = self._env.step(command)
        won = bool(self._state["won"])
        return self._seen(self._state.feedback), float(won), finished, False, {"won": won}

    def next_move(self) -> str:
        if (command := next(self._walkthrough, None)) is None:
            raise InputError("The game has no walkthrough that wins it.")
        return str(command)

    def _seen(self, feedback: str) -> str:
        text = re.sub(r"\n\s*\n", "\n", re.sub(r"(?m)^>.*", "", feedback)).strip()
        commands = "; ".join(self._state["admissible_commands"])
        return f"{text}\nTask: {self._goal}\nCommands: {commands}"


async def _play(
    make: Callable[[], Game], opening: Messages, ctx: Context, turns: int, history: int | None
) -> Reward:
    opening = opening or [{"role": "system", "content": _RULES}]
    memory = recent(history)
    return await use_env(opening, ctx, make, turns=turns, memory=memory, solver=Game.next_move)


def _compiled(folder: str, seed: int, rooms: int, objects: int, quest: int) -> Path:
    """Compiling takes seconds, so a game is kept until the run ends."""
    file = Path(folder, f"{seed}-{rooms}-{objects}-{quest}.z8")
    if not file.exists():
        textworld = library("textworld", "embodied")
        options = textworld.GameOptions()
        options.seeds, options.path = seed, str(file)
        options.nb_rooms, options.nb_objects, options.quest_length = rooms, objects, quest
        with _ONE_AT_A_TIME:
            textworld.make(options)
    return file


@with_tasks(seeds)
async def textworld(
    task: Task,
    ctx: Context,
    *,
    rooms: Count = 3,
    objects: Count = 8,
    quest: Count = 3,
    turns: Count = 12,
    history: CountOrZero | None = None,
) -> Reward:
    """Each seed gives a game whose quest takes `quest` commands."""
    opening, seed = opening_and_seed(task, ctx)
    folder = await ctx.resource(tempfile.TemporaryDirectory)
    async with in_turn("textworld", 1):
        file = await in_thread(partial(_compiled, folder, seed, rooms, objects, quest))
    return await _play(partial(Game, file, []), opening, ctx, turns, history)


def households(folder: Path, split: str = "train") -> Iterator[Task]:
    """`folder` is the `json_2.1.1` of `alfworld-download`, or holds it."""
    folder = folder.expanduser()
    files = sorted(
        file for file in folder.rglob("game.tw-pddl") if split in file.relative_to(folder).parts
    )
    if not files:
        raise InputError(f"{folder} has no game.tw-pddl under a folder `{split}`.")
    for file in files:
        name, kind = file.parent.relative_to(folder).as_posix(), file.parent.parent.name
        # ALFWorld leaves these out too.
        is_played = "movable" not in kind and "Sliced" not in kind
        if is_played and json.loads(file.read_bytes()).get("solvable"):
            yield asking(name, name, key=kind, game=name, category=kind.partition("-")[0])


@with_tasks(households)
async def alfworld(
    task: Task, ctx: Context, *, folder: Path, turns: Count = 50, history: CountOrZero | None = None
) -> Reward:
    """A task's `game` is a folder under `folder`."""
    if not is_inside(name := column(task, "game", str)):
        raise InputError(f"The game {name!r} is outside rollout.folder.")
    names = library("alfworld.agents.environment.alfred_tw_env", "alfworld").AlfredDemangler
    file = Path(folder, name, "game.tw-pddl").expanduser()
    return await _play(partial(Game, file, [names]), without_label(task, name), ctx, turns, history)
