"""Play a task in Harbor's format. Its tests are copied in only when the agent has finished."""

import hashlib
import json
import math
import re
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from callgrove.config import Count, Positive
from callgrove.data.task_columns import column
from callgrove.envs.programs.running import Command, named_variables
from callgrove.envs.tasks import with_tasks
from callgrove.envs.worlds import dockerfile
from callgrove.envs.worlds.harbor_tasks import Environment, Settings, settings_of, task_folders
from callgrove.envs.worlds.terminal import (
    Verdict,
    Worker,
    copy_in,
    engine_for,
    judged,
    machine,
    obtain,
    prepared_folder,
)
from callgrove.errors import InputError
from callgrove.protocols import Context
from callgrove.records import Reward, Task
from callgrove.util.deadlines import in_turn
from callgrove.util.sandbox import is_inside
from callgrove.util.shell import MOST_BYTES, Shell

_SECONDS = 120.0
"""For our own small commands."""
_LOGS = "mkdir -p /logs/agent /logs/verifier /logs/artifacts"
_READ_REWARD = """exec 2>/dev/null; cd /logs/verifier
{ grep -rqF reward.json /tests && cat reward.json; } || cat reward.txt || cat reward.json
rm -f reward.json reward.txt; sleep 0.2; [ ! -e reward.json ] && [ ! -e reward.txt ]"""
"""The agent's servers must still run, so this fails if one of its processes writes rewards."""


@dataclass(frozen=True)
class _Trial:
    folder: Path
    settings: Settings
    engine: str
    prepared: Path | None
    network: bool
    variables: Mapping[str, str]

    async def scored(
        self, act: Callable[[Shell], Awaitable[object]], agent: Command | None = None
    ) -> Verdict:
        verifier, own = self.settings.verifier, self.settings.environment
        async with self._started("environment", own, agent) as shell:
            await act(shell)
            if not verifier.is_separate:
                return await self._tested(shell)
            given = (one if isinstance(one, str) else one.source for one in self.settings.artifacts)
            paths = shlex.join(["logs/artifacts", *(path.lstrip("/") for path in given)])
            kept = await shell.run(
                f"tar cf - -C / -- {paths} 2>/dev/null", _SECONDS, last=MOST_BYTES
            )
        theirs = verifier.environment or own.model_copy(update={"docker_image": None})
        has_image = theirs.docker_image or (self.folder / "tests" / "Dockerfile").exists()
        place = ("tests", theirs) if has_image else ("environment", own)
        async with self._started(*place, None) as shell:
            await shell.put(kept.data, "/")
            return await self._tested(shell)

    async def solved(self) -> Verdict:
        said = []

        async def solve(shell: Shell) -> None:
            await copy_in(shell, self.folder / "solution", "/solution")
            variables = self._filled(self.settings.solution.env)
            seconds = self.settings.agent.timeout_sec
            ran = await shell.run(_script("/solution/solve.sh"), seconds, variables=variables)
            said.append(f"\nsolve.sh failed: {ran.output[-700:]}" if ran.status != 0 else "")

        verdict = await self.scored(solve)
        return Verdict(verdict.reward, verdict.output + said[0])

    @asynccontextmanager
    async def _started(
        self, name: str, environment: Environment, agent: Command | None
    ) -> AsyncIterator[Shell]:
        context, kind, prepared = self.folder / name, self.engine, None
        if kind != "bubblewrap":
            image = environment.docker_image or f"localhost/callgrove-{_digest(context)}"
            await obtain(kind, image, None if environment.docker_image else context)
            kind = f"{kind}:{image}"
        elif name == "environment":
            prepared = self.prepared
        is_followed = kind == "bubblewrap" and (context / "Dockerfile").exists()
        if kind == "bubblewrap" and environment.docker_image and not (is_followed or prepared):
            raise InputError(
                f"{self.folder} needs the image {environment.docker_image}. {dockerfile.INSTEAD}"
            )
        size = environment.megabytes
        async with machine(kind, prepared, agent, network=self.network, megabytes=size) as shell:
            if is_followed:
                await dockerfile.follow(context / "Dockerfile", shell, is_built=bool(prepared))
            await shell.set(
                {**self.variables, **self._filled(environment.env)}, environment.workdir or "."
            )
            await shell.run(_LOGS, _SECONDS)
            yield shell

    async def _tested(self, shell: Shell) -> Verdict:
        # What the agent put in either folder must not count.
        cleared = await shell.run(f"rm -rf /tests /logs/verifier && {_LOGS}", _SECONDS)
        try:
            await copy_in(shell, self.folder / "tests", "/tests")
        except InputError as error:
            return Verdict(0.0, f"{cleared.output}{error}")
        verifier = self.settings.verifier
        variables = self._filled(verifier.env)
        ran = await shell.run(_script("/tests/test.sh"), verifier.timeout_sec, variables=variables)
        written = await shell.run(_READ_REWARD, _SECONDS)
        is_sound = cleared.status == written.status == 0 and ran.status is not None
        return Verdict(_reward(written.output) if is_sound else math.nan, ran.output)

    def _filled(self, given: Mapping[str, str]) -> dict[str, str]:
        """A task's `${NAME}` gets a variable of the user's only if the user has named it."""

        def value(found: re.Match[str]) -> str:
            if (text := self.variables.get(found[1], found[2])) is None:
                raise InputError(f"{self.folder} needs {found[1]}. Name it in rollout.variables.")
            return text

        return {
            key: re.sub(r"\A\$\{(\w+)(?::-(.*))?\}\Z", value, text) for key, text in given.items()
        }


def _script(path: str) -> str:
    """Its first line is not relied on, since a file that was saved on Windows has a CR there."""
    return f"sed -i 's/\\r$//' {path} && chmod +x {path} && exec bash -c {path}"


def _digest(folder: Path) -> str:
    """An image is built again when its files have changed."""
    digest = hashlib.sha256()
    for file in sorted(one for one in folder.rglob("*") if one.is_file()):
        digest.update(file.relative_to(folder).as_posix().encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def _reward(written: str) -> float:
    """A number, an object's `reward`, or the mean of its scores from 0 to 1. Otherwise NaN."""
    try:
        found: Any = (
            json.loads(written) if written.lstrip().startswith("{") else {"reward": written}
        )
        if "reward" not in found and all(0 <= score <= 1 for score in found.values()):
            return float(sum(found.values()) / len(found))
        return reward if math.isfinite(reward := float(found["reward"])) else math.nan
    except (ValueError, TypeError, KeyError, ZeroDivisionError):
        return math.nan


@with_tasks(task_folders)
async def harbor(
    task: Task,
    ctx: Context,
    *,
    folder: Path,
    agent: str | None = None,
    arguments: str = "",
    turns: Count = 30,
    seconds: Positive | None = None,
    at_once: Count = 8,
    sandbox: Literal["auto", "docker", "podman", "bubblewrap"] = "auto",
    prepared: Path | None = None,
    variables: Sequence[str] = (),
    network: bool = False,
) -> Reward:
    """`agent` is as `program`'s `run`. Without it, the model has a `bash` tool for `turns`."""
    trial = _trial(task, Path(folder), prepared, sandbox, network, named_variables(variables))
    worker = Worker.of(agent, arguments, turns, trial.engine)
    limit = seconds or trial.settings.agent.timeout_sec
    play = partial(trial.scored, partial(worker.work, task, ctx, seconds=limit), worker.program)
    solve = trial.solved if (trial.folder / "solution" / "solve.sh").exists() else None
    async with in_turn("terminal", at_once):
        earned = await judged(ctx, repr(trial), task.id, play, solve, network=network)
    return Reward(earned, earned >= 1)


def _trial(
    task: Task,
    folder: Path,
    prepared: Path | None,
    sandbox: str,
    network: bool,
    variables: Mapping[str, str],
) -> _Trial:
    if not is_inside(name := column(task, "task_folder", str)):
        raise InputError(f"The task folder {name!r} is outside rollout.folder.")
    own = (folder / name).expanduser().resolve()
    built = (prepared := prepared_folder(prepared)) and prepared / own.name
    engine = engine_for(sandbox, prepared)
    return _Trial(
        own,
        settings_of(own),
        engine,
        built if built and built.is_dir() else None,
        network,
        variables,
    )
