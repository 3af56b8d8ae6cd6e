"""Mend a repository from a SWE-bench row. Only the patch goes on to a fresh machine's tests."""

import shlex
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from callgrove.config import Count, Positive
from callgrove.data.task_columns import column
from callgrove.envs.programs.running import Command
from callgrove.envs.worlds import swe_grading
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
from callgrove.records import Task
from callgrove.util.confinement import SCRATCH
from callgrove.util.deadlines import in_turn
from callgrove.util.sandbox import is_inside
from callgrove.util.shell import Shell
from callgrove.util.threads import in_thread

REPOSITORY = "/testbed"
_RULES = f"Resolve this issue in the repository at {REPOSITORY}. Changes to its tests are ignored."
_SECONDS, _MOST_BYTES = 600.0, 2**26
_GIT = "git -c user.name=task -c user.email=task@localhost -c core.autocrlf=false"
_WITHOUT_HISTORY = f"""set -e
if [ -e .git ]; then git ls-files -zci --exclude-standard; else printf .; fi >{SCRATCH}/tracked
rm -rf .git; git init -q; {_GIT} add -A; xargs -0r {_GIT} add -f -- <{SCRATCH}/tracked
{_GIT} commit -qm Start; git rev-parse HEAD"""
"""A later commit would give the answer away. What was tracked despite .gitignore stays so."""
_DIFF = "git add -A 2>/dev/null; git diff --cached --binary --no-renames --no-color {} 2>/dev/null"


@dataclass(frozen=True)
class _Instance:
    task: Task
    engine: str
    prepared: Path | None
    network: bool

    async def patch_by(self, worker: Worker, ctx: Context, seconds: float) -> bytes:
        async with self._started(worker.program) as shell:
            if (start := await shell.run(_WITHOUT_HISTORY, _SECONDS)).status != 0:
                raise InputError(f"git failed in {REPOSITORY} of {self.task.id!r}. {start.output}")
            await worker.work(_with_rules(self.task), ctx, shell, seconds)
            await shell.kill_all()
            diff = _DIFF.format(start.output.split()[-1])
            return (await shell.run(diff, _SECONDS, last=_MOST_BYTES)).data

    async def tested(self, patch: bytes, seconds: float) -> Verdict:
        if not patch:
            return Verdict(0.0, "The agent changed nothing.")
        async with self._started(None) as shell:
            ran = await shell.run(swe_grading.applying(self.task), _SECONDS, given=patch)
            if ran.status != 0:
                return Verdict(0.0, ran.output)
            script, file = swe_grading.test_script(self.task).encode(), f"{shell.scratch}/tests.sh"
            ran = await shell.run(
                f"cat >{file}; bash {file}", seconds, given=script, last=_MOST_BYTES
            )
        if ran.status is None:
            return Verdict(0.0, f"{ran.output[-1200:]}\nThe tests passed rollout.seconds.")
        unmet = swe_grading.unmet(self.task, ran.output)
        return Verdict(float(not unmet), f"{ran.output[-1200:]}\nNot passed: {unmet[:3]!s:.600}")

    @asynccontextmanager
    async def _started(self, agent: Command | None) -> AsyncIterator[Shell]:
        name, kind, folder = _name_of(self.task), self.engine, None
        if kind == "bubblewrap":
            folder = self._folder(name)
        else:
            usual = f"docker.io/swebench/sweb.eval.x86_64.{name.lower().replace('__', '_1776_')}"
            await obtain(kind, image := column(self.task, "image", str, usual))
            kind = f"{kind}:{image}"
        root = folder if folder and (folder / REPOSITORY[1:]).is_dir() else None
        async with machine(kind, root, agent, network=self.network) as shell:
            path = (await shell.run('printf %s "$PATH"', _SECONDS)).output
            variables = {"PATH": f"/opt/miniconda3/envs/testbed/bin:{path}"}
            if folder and not root:
                if folder.name == name:
                    await copy_in(shell, folder, REPOSITORY)
                else:
                    await self._checked_out(folder, shell)
                # Nothing has installed it, and the host may have another version.
                variables["PYTHONPATH"] = f"{REPOSITORY}/src:{REPOSITORY}"
            await shell.set(variables, REPOSITORY)
            yield shell

    def _folder(self, name: str) -> Path:
        names = [name, column(self.task, "repo", str, name).replace("/", "__")]
        places = [self.prepared / one for one in names if self.prepared and is_inside(one)]
        if found := next((place for place in places if place.is_dir()), None):
            return found
        raise InputError(
            f"Without Docker or Podman, rollout.prepared must be a folder that holds the "
            f"repository as {names[0]}, or a clone of it as {names[1]}."
        )

    async def _checked_out(self, clone: Path, shell: Shell) -> None:
        commit = column(self.task, "base_commit", str)
        words = ["git", "-C", str(clone), "archive", "--format=tar", "--end-of-options", commit]
        made = await in_thread(lambda: subprocess.run(words, capture_output=True))
        if made.returncode:
            raise InputError(
                f"`{shlex.join(words)}` failed. {made.stderr.decode(errors='replace')}"
            )
        await shell.put(made.stdout, REPOSITORY)


def _name_of(task: Task) -> str:
    return str(column(task, "instance_id", str, task.id))


def _with_rules(task: Task) -> Task:
    if task.messages[0]["role"] == "system":
        return task
    return Task(task.id, [{"role": "system", "content": _RULES}, *task.messages])


async def swe_bench(
    task: Task,
    ctx: Context,
    *,
    agent: str | None = None,
    arguments: str = "",
    turns: Count = 50,
    seconds: Positive = 1800.0,
    at_once: Count = 8,
    sandbox: Literal["auto", "docker", "podman", "bubblewrap"] = "auto",
    prepared: Path | None = None,
    network: bool = False,
) -> bool:
    """`agent` is as `program`'s `run`. Without it, the model has a `bash` tool for `turns`."""
    engine = engine_for(sandbox, prepared)
    instance = _Instance(task, engine, prepared_folder(prepared), network)
    swe_grading.test_script(task)  # A row that lacks a column is refused before any work.
    worker, solve = Worker.of(agent, arguments, turns, engine), None
    if solution := column(task, "patch", str, ""):
        solve = partial(instance.tested, solution.removesuffix("\n").encode() + b"\n", seconds)

    async def play() -> Verdict:
        return await instance.tested(await instance.patch_by(worker, ctx, seconds), seconds)

    name = _name_of(task)
    async with in_turn("terminal", at_once):
        key = task.id, name, engine, prepared, network
        return bool(await judged(ctx, key, name, play, solve, network=network))
