"""`callgrove chat`."""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from callgrove.chat.media import as_media
from callgrove.chat.tools import tool_name
from callgrove.config import Config
from callgrove.config.overrides import parse_overrides
from callgrove.data.catalogue import Catalogue
from callgrove.envs.toolbox import Toolbox
from callgrove.errors import InputError
from callgrove.protocols import Context
from callgrove.records import MAIN, Media, Message, Reply, Task, Tool, ToolCall
from callgrove.runs.checkpoints import run_behind
from callgrove.tools.cli.arguments import Model, Overrides, Trust
from callgrove.tools.cli.output import show
from callgrove.training.console import say
from callgrove.training.engine import Engine
from callgrove.training.setup.prepare import load_functions
from callgrove.training.setup.resolving import resolve
from callgrove.training.setup.trained import model_settings
from callgrove.util.lookup import find

_BASE = "base"
_HELP = "/new starts again, /image FILE shows an image with your next message, and /quit ends."
_MAX_TOOL_ROUNDS = 10
_TOOLS = "A file of schemas, or FILE.py:FUNCTION to run. It may be repeated. By default, the run's."


@dataclass
class _Conversation:
    engine: Engine
    opening: Sequence[Message]
    tools: Sequence[Tool]
    toolbox: Toolbox
    history: list[Message | Reply] = field(default_factory=list)
    images: list[Media] = field(default_factory=list)

    def handle(self, line: str) -> None:
        word, _, rest = line.partition(" ")
        if word == "/new":
            self.history, self.images = [], []
        elif word == "/image":
            self.images.append(as_media(rest.strip().strip("'\"").replace("\\ ", " ")))
        elif word.startswith("/") and word[1:].isalpha():
            say(_HELP)
        else:
            images, self.images = self.images, []
            self._answer({"role": "user", "content": line, "images": images})

    def _answer(self, message: Message) -> None:
        added = [message]
        for _ in range(_MAX_TOOL_ROUNDS):
            replies = self._replies([*self.opening, *self.history, *added])
            for name, reply in replies.items():
                show(f"{name:>7}: {_format_reply(reply)}")
            self.history += [*added, own := next(iter(replies.values()))]
            if not (added := self._results(own.tool_calls)):
                return

    def _replies(self, messages: Sequence[Message | Reply]) -> dict[str, Reply]:
        async def rollout(task: Task, ctx: Context) -> float:
            for policy in ctx.policies:
                await ctx.chat(messages, self.tools, policy=policy)
            return 0.0

        (group,) = self.engine.collector.collect(rollout, [Task("chat", ())], batch=None)
        names = {MAIN: "trained" if self.engine.config.policies else "model", _BASE: _BASE}
        return {names[turn.policy]: turn.reply for turn in group.episodes[0].turns}

    def _results(self, calls: Sequence[ToolCall]) -> list[Message]:
        """The calls' results, or an empty list if the user leaves one without a result."""
        results: list[Message] = []
        runnable, background = list(map(tool_name, self.toolbox.schemas)), self.engine.background
        for call in calls:
            if call.name in runnable:
                work = background.start(self.toolbox.result(call, runnable))
                results.append(background.wait(work, lambda: None))
                show(f"{'result':>7}: {results[-1]['content']}")
            elif sys.stdin.isatty() and (text := _read(f"Result of {call.name}, or Enter: ")):
                results.append({"role": "tool", "tool_call_id": call.id, "content": text})
            else:
                return []
        return results


def chat(
    run: Model,
    overrides: Overrides = None,
    tools: Annotated[list[str] | None, Option(help=_TOOLS)] = None,
    system: Annotated[str | None, Option(help="A system prompt, in place of the run's.")] = None,
    alone: Annotated[bool, Option("--alone", help="Do not load the base model.")] = False,
    trust: Trust = False,
) -> None:
    """Chat with a trained model, and see its base model's replies beside its own."""
    found = run_behind(run)
    given = parse_overrides(overrides or [])
    config = Config(**{"model": run, "limits.unscored": 0})
    if found and not alone:
        config = config.updated({f"policies.{_BASE}": _base_of(found[0].settings())})
    config = config.updated(given)
    config = config.updated(model_settings(found[0], given, trust=trust) if found else {})
    seen = found[0].latest_episodes(1) if found else []
    turn: Any = next((turn for episode in seen for turn in episode["turns"]), {})
    opening = [m for m in turn.get("added_messages", [])[:1] if m["role"] == "system"]
    if system is not None:
        opening = [{"role": "system", "content": system}] if system else []
    files = [name for name in tools or () if not re.search(r":[\w.]+$|\.py$", name)]
    toolbox = Toolbox([find(n, "--tools") for n in tools or () if n not in files], 60, 4000)
    listed = [*(tool for file in files for tool in Catalogue(file).all), *toolbox.schemas]
    offered = list({tool_name(tool): tool for tool in listed}.values())
    functions = load_functions(config, ["reward", "parser", "load_model"])
    config = resolve(config, has_tasks=False)
    with closing(Engine(config, functions, trainable=False)) as engine:
        conversation = _Conversation(engine, opening, offered or turn.get("tools", []), toolbox)
        say(f"Tools: {', '.join(map(tool_name, conversation.tools)) or 'none'}\n{_HELP}")
        while (line := _read("> ")) not in (None, "/quit", "/exit"):
            try:
                if line:
                    conversation.handle(line)
            except InputError as error:
                say(f"Error: {str(error).rpartition('The rollout failed: ')[2]}")


def _base_of(stored: dict[str, Any]) -> dict[str, Any]:
    if Path(stored["model"]).is_absolute() and not Path(stored["model"]).exists():
        raise InputError(f"The base model {stored['model']} is gone. Add --alone.")
    return {"trainable": False, **{key: stored[key] for key in ("model", "chat", "vision")}}


def _read(prompt: str) -> str | None:
    """Read a line from the user. Returns None at the end of the input."""
    try:
        line = input(prompt).strip().encode(errors="replace").decode()
    except EOFError:
        return None
    if not sys.stdin.isatty():
        show(line)
    return line


def _format_reply(reply: Reply) -> str:
    calls = [
        f"calls {call.name} with {json.dumps(call.arguments, ensure_ascii=False, default=str)}"
        for call in reply.tool_calls
    ]
    broken = f"(a malformed call: {reply.parse_error})" if reply.parse_error else ""
    return " ".join(filter(None, [reply.content, *calls, broken]))
