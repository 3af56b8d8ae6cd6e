"""Run an agent's program in a shell, with a route to this episode's model."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field

from callgrove.envs.agents import opening_of
from callgrove.envs.programs.installed import Needs, needs_of
from callgrove.errors import InputError
from callgrove.protocols import Context
from callgrove.records import Task
from callgrove.util.confinement import Confinement
from callgrove.util.port_relay import MOST_PORTS
from callgrove.util.secrets import remember
from callgrove.util.shell import Ran, Shell

Ports = Annotated[Sequence[Annotated[int, Field(ge=1024, lt=2**16)]], Field(max_length=MOST_PORTS)]
OUTPUT_BYTES = 2000
_LONGEST_VARIABLE = 100_000
"""Linux does not start a program with an environment variable that is much longer."""
_HOW_TO_OPEN = (
    "It is confined to a new folder, so name your own files as $ORIGIN/PATH. To open more to it, "
    "set rollout.readable, rollout.variables, rollout.ports or rollout.network."
)


@dataclass(frozen=True)
class Command:
    text: str
    name: str
    """What a message calls it."""
    needs: Needs
    is_ready_made: bool = False
    """It reads the whole task from its input, and must see none of the user's own settings."""

    @classmethod
    def of(cls, text: str, *, data: bool = False) -> "Command":
        return cls(text, f"`{text}`", needs_of(text, data=data))

    def within(self, confinement: Confinement) -> Confinement:
        return replace(confinement, needed=sorted(self.needs.paths))

    async def run(self, shell: Shell, given: str, variables: dict[str, str], seconds: float) -> Ran:
        # The folders of the host's PATH are not shown, so a script stands for each program.
        folder, script = shlex.quote(f"{shell.scratch}/bin"), ""
        for name, file in self.needs.programs.items():
            if "/" not in name:
                stand_in = shlex.quote(f'#!/bin/sh\nexec {shlex.quote(file)} "$@"')
                path = f"{folder}/{shlex.quote(name)}"
                script += f"mkdir -p {folder}; printf %s {stand_in} >{path}; chmod +x {path}; "
        has_own_programs = shell.confinement.is_container or shell.confinement.root
        script += f'PATH="$PATH":{folder}; ' if has_own_programs else f'PATH={folder}:"$PATH"; '
        variables = {**variables, "ORIGIN": os.getcwd(), "SCRATCH": shell.scratch}
        given_bytes = given.encode(errors="replace")
        return await shell.run(
            script + self.text, seconds, given=given_bytes, variables=variables, last=OUTPUT_BYTES
        )


def named_variables(names: Sequence[str]) -> dict[str, str]:
    for name in names:
        if name not in os.environ:
            shown = name.partition("=")[0]
            raise InputError(
                f"rollout.variables takes names of variables that are set, and {shown} is not one."
            )
        remember(os.environ[name], name)
    return {name: os.environ[name] for name in names}


def task_variables(task: Task) -> dict[str, str]:
    opening = {key.upper(): text or "" for key, text in opening_of(task).items()}
    return {key: text for key, text in opening.items() if len(text.encode()) < _LONGEST_VARIABLE}


async def run_agent(
    agent: Command,
    task: Task,
    ctx: Context,
    shell: Shell,
    seconds: float,
    ports: Sequence[int] = (),
) -> str | None:
    """Run it to its end. Gives what went wrong if it failed, and raises if it never called us."""
    opening = opening_of(task)
    texts = [opening["system"], opening["prompt"]] if agent.is_ready_made else [opening["prompt"]]
    variables = task_variables(task) | _endpoint(ctx)
    # No proxy must stand between the program and the endpoint.
    direct = 'export NO_PROXY="127.0.0.1,$NO_PROXY" no_proxy="127.0.0.1,$no_proxy"; '
    agent = replace(agent, text=direct + agent.text)
    async with shell.reaching([urlsplit(ctx.base_url).port or 80, *ports]):
        ran = await agent.run(shell, "\n\n".join(filter(None, texts)), variables, seconds)
    how = "ran out of time" if ran.status is None else f"ended with status {ran.status}"
    failure = f"{agent.name} {how}, after {len(ctx.turns)} turns. {ran.output}".strip()
    if not ctx.turns:
        can_open = shell.confinement.kind != "unsafe" and not shell.confinement.writable
        raise InputError(f"{failure}\n{_HOW_TO_OPEN}" if can_open and not ctx.ended else failure)
    if ran.status is None:
        ctx.end("time")
    return failure if ran.status else None


def reached_a_limit(ctx: Context) -> bool:
    """An agent fails when its next request is refused, but its work so far can still be scored."""
    return ctx.ended in ("context", "turns")


def _endpoint(ctx: Context) -> dict[str, str]:
    """These variables replace the user's own, so that no call goes to a real provider."""
    urls = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
    keys = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "GOOGLE_API_KEY")
    return dict.fromkeys(urls, ctx.base_url) | dict.fromkeys(keys, ctx.api_key)
