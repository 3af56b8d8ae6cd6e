"""`callgrove play`."""

import asyncio
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import Annotated, Any

from typer import Argument, Option

from callgrove.chat.replies import encode
from callgrove.chat.template import ChatTemplate
from callgrove.config import SCALE_KEYS, Config, merge
from callgrove.config.files import is_recipe
from callgrove.data.splits import Splits
from callgrove.engine.rollouts.background import Background
from callgrove.engine.rollouts.collector import Collector
from callgrove.errors import CallgroveError, InputError
from callgrove.protocols import Completion, Request
from callgrove.records import MAIN, Episode, Group, Task
from callgrove.runs.checkpoints import run_behind
from callgrove.runs.earlier_stages import recorded_before
from callgrove.runs.episodes import rows_of
from callgrove.runs.folder import RunFolder
from callgrove.runs.outcomes import outcomes
from callgrove.tools.cli.arguments import Trust, config_and_settings
from callgrove.tools.cli.output import Document, show
from callgrove.tools.collectors import load_tasks_and_functions, stand_in_collector
from callgrove.tools.edits import Edits
from callgrove.training.console import printable, say
from callgrove.training.engine import Engine
from callgrove.training.setup.components import short_name
from callgrove.training.setup.functions import BUILT_IN
from callgrove.training.setup.resolving import as_config, resolve
from callgrove.training.setup.trained import config_of_run
from callgrove.util.storage import plain

_ARGUMENTS = "A rollout, a recipe, a config file or a run, and then settings to change."
_TASK = "A task's id. A number that is no id counts the held-out tasks from 0."
_DESCRIBE = "Another description for a tool, or for TOOL/ARGUMENT. It may be repeated."


class _Screen:
    """Shows each prompt as the model reads it, without the lines that are on screen already."""

    def __init__(self, templates: Mapping[str, ChatTemplate]) -> None:
        self.templates, self._last = templates, ""

    def show(self, policy: str, prompt_ids: tuple[int, ...]) -> None:
        prompt = self.templates[policy].decode(prompt_ids)
        known = os.path.commonprefix([self._last, prompt])  # noqa: RUF071
        start = len(known) if known == self._last else known.rfind("\n") + 1
        print(printable(prompt[start:].strip("\n")), flush=True)

    def mark_shown(self, policy: str, ids: tuple[int, ...]) -> None:
        self._last = self.templates[policy].decode(ids)

    def label(self, policy: str) -> str:
        return "> " if policy == MAIN else f"{policy}> "


class _HumanSampler:
    """A sampler whose completions the user types."""

    def __init__(self, screen: _Screen, background: Background) -> None:
        self._screen, self._background = screen, background

    async def generate(self, request: Request) -> Completion:
        # The input is read on the main thread, where Ctrl-C arrives.
        return await asyncio.wrap_future(self._background.submit(self._ask, request))

    def _ask(self, request: Request) -> Completion:
        screen, template = self._screen, self._screen.templates[request.policy]
        screen.show(request.policy, request.prompt_ids)
        text, label = "", screen.label(request.policy)
        while not text or text.endswith("\\\n"):
            print("| " if text else label, end="", flush=True)
            if not (line := sys.stdin.readline()):
                raise InputError("The input ended before the episode did.")
            if not sys.stdin.isatty():
                print(printable(line), end="")
            text += line.rstrip("\r\n") + "\n"
        typed = encode(template.tokenizer, text.replace("\\\n", "\n").removesuffix("\n"))
        ids = (*typed, template.tokenizer.eos_token_id)
        screen.mark_shown(request.policy, request.prompt_ids + ids)
        return Completion(ids, (0.0,) * len(ids), (0,) * len(ids), "stop")


def play(
    arguments: Annotated[
        list[str] | None, Argument(metavar="[WHAT] [KEY=VALUE]...", help=_ARGUMENTS)
    ] = None,
    task: Annotated[str | None, Option(metavar="ID", help=_TASK)] = None,
    by_hand: Annotated[bool, Option("--by-hand", help="Type the replies yourself.")] = False,
    prompt: Annotated[str | None, Option(help="Ask this in place of the request.")] = None,
    system: Annotated[str | None, Option(help="Use this system prompt.")] = None,
    describe: Annotated[list[str] | None, Option(metavar="TOOL=TEXT", help=_DESCRIBE)] = None,
    trust: Trust = False,
) -> Document:
    """Show one episode. With --by-hand, end a line in \\ to continue the reply on the next."""
    what, given = config_and_settings(arguments)
    if wrong := [one for one in describe or () if "=" not in one]:
        raise InputError(f"--describe takes TOOL=TEXT, and {wrong[0]!r} has no equals sign.")
    edits = Edits(prompt, system, dict(one.split("=", 1) for one in describe or ()))
    config, run = _config(what, given, trust)
    recipe = f", as the recipe {what} has it" if is_recipe(what) else ""
    say(f"Playing {short_name('rollout', config.rollout)} with {config.model}{recipe}...")
    config, splits, functions = load_tasks_and_functions(
        config, recorded_before(run) if run else None
    )
    chosen = _task_named(task, splits)
    is_held_out = any(one.id == chosen.id for one in splits.held_out)
    say(f"Task {chosen.id}, which is {'held out' if is_held_out else 'a training task'}")
    episode = (_by_hand if by_hand else _by_model)(config, functions, chosen, edits)
    edits.check_applied()
    if episode.reward is None:
        raise CallgroveError(f"The episode is unscored. {episode.error}")
    reward, steps = episode.reward, [turn.reward for turn in episode.turns]
    mark = {True: ", right", False: ", wrong", None: ""}[reward.correct]
    print(f"\nReward {reward.value:g}{mark}, in {len(steps)} turns.")
    by_step = " ".join(f"{step or 0:g}" for step in steps) if any(steps) else ""
    notes = {"Ended by": episode.ended, "By step": by_step, "By role": reward.by_role}
    print(printable("".join(f"{key}: {note}\n" for key, note in notes.items() if note)), end="")
    (outcome,) = outcomes(plain(list(rows_of([Group(chosen, (episode,))])))).values()
    if outcome.expected and outcome.error:
        show(f"Expected: {outcome.expected}\nError: {outcome.error}")
    document = {"task": chosen.id, "reward": reward.value, "correct": reward.correct}
    document |= {"error": outcome.error, "reply": outcome.pieces}
    return document | {"turns": len(steps), "ended": episode.ended}


def _task_named(name: str | None, splits: Splits) -> Task:
    usual = splits.held_out or splits.train
    if name is None:
        return usual[0]
    if found := next((t for t in chain(splits.held_out, splits.train) if t.id == name), None):
        return found
    if name.isdecimal() and int(name) < len(usual):
        return usual[int(name)]
    raise InputError(
        f"There is no task {name!r}. Give an id such as {usual[0].id!r}, or a place from 0 to "
        f"{len(usual) - 1}."
    )


def _config(
    what: str | None, given: dict[str, Any], trust: bool
) -> tuple[Config, RunFolder | None]:
    run = None
    if what and (found := run_behind(what)):
        config = config_of_run(what, run := found[0], given, trust=trust)
    else:
        is_rollout = what in BUILT_IN["rollout"] or ".py" in str(what) or ":" in str(what)
        if is_rollout and not is_recipe(what):
            what, given = None, merge({"rollout": what}, given)
        config = resolve(as_config(what, given))
    kept = {key: value for key, value in config.given().items() if key not in SCALE_KEYS}
    once = {"eval.samples": 1, "limits.unscored": 1, "algorithm": "grpo"}
    return Config(**kept).updated(once), run


def _by_model(config: Config, functions: Mapping[str, Any], task: Task, edits: Edits) -> Episode:
    with closing(Engine(config, functions, trainable=False, context=edits.context())) as engine:
        episode, screen = _one_episode(engine.collector, functions, task), _Screen(engine.templates)
    for turn in episode.turns:
        screen.show(turn.policy, turn.prompt_ids)
        show(screen.label(turn.policy) + turn.reply.text)
        screen.mark_shown(turn.policy, turn.prompt_ids + turn.sampled_ids)
    return episode


def _by_hand(config: Config, functions: Mapping[str, Any], task: Task, edits: Edits) -> Episode:
    from callgrove.models.chats import load_chats  # Imports torch.

    chats = load_chats(config, functions["parser"])
    screen = _Screen({name: template for name, (template, _) in chats.items()})
    with ExitStack() as stack:
        user = partial(_HumanSampler, screen)
        collector = stand_in_collector(
            config, user, chats, functions["reward"], stack, edits.context()
        )
        return _one_episode(collector, functions, task)


def _one_episode(collector: Collector, functions: Mapping[str, Any], task: Task) -> Episode:
    (group,) = collector.collect(functions["rollout"], [task], batch=None)
    return (*group.episodes, *group.unscored)[0]
