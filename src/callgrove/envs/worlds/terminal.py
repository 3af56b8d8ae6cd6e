"""What Harbor's and SWE-bench's tasks share: a machine of their own, and an agent in it."""

import io
import logging
import math
import os
import shlex
import subprocess
import tarfile
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from filelock import AsyncFileLock

from callgrove.envs.programs.ready_made import agent_command
from callgrove.envs.programs.running import Command, reached_a_limit, run_agent
from callgrove.envs.tool_loop import use_tools
from callgrove.errors import InputError
from callgrove.protocols import Context
from callgrove.records import Task
from callgrove.util.confinement import SYSTEM_FOLDERS, Confinement
from callgrove.util.deadlines import in_turn, off_the_clock
from callgrove.util.notices import WarnOnce
from callgrove.util.shell import Shell, open_shell
from callgrove.util.threads import in_thread

_COMMAND_SECONDS, _RESULT_BYTES = 180.0, 8000
_NOT_COPIED = (*SYSTEM_FOLDERS, "proc", "sys", "dev", "boot", "run")
_warn_once = WarnOnce(logging.getLogger(__name__))


@cache
def engine_for(sandbox: str, prepared: Path | None) -> str:
    """For `auto`, Docker or Podman if one answers and nothing is prepared, else bubblewrap."""
    for engine in ("docker", "podman") if sandbox == "auto" and not prepared else ():
        try:
            subprocess.run([engine, "info"], capture_output=True, check=True, timeout=30)
        except (OSError, subprocess.SubprocessError):
            continue
        return engine
    return "bubblewrap" if sandbox == "auto" else sandbox


async def obtain(engine: str, image: str, context: Path | None = None) -> None:
    """Pull the image, or build it from `context`, unless it is here already."""

    def call(*words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([engine, *words], capture_output=True, text=True, errors="replace")

    async with in_turn(image, 1):
        with off_the_clock():
            if (await in_thread(partial(call, "image", "inspect", image))).returncode:
                words = (
                    ["build", "--tag", image, str(context)] if context else ["pull", "--", image]
                )
                if (done := await in_thread(partial(call, *words))).returncode:
                    raise InputError(
                        f"`{engine} {shlex.join(words)}` failed. To do without images, set "
                        f"rollout.sandbox=bubblewrap. {done.stderr[-1000:]}"
                    )


@asynccontextmanager
async def machine(
    kind: str, prepared: Path | None, agent: Command | None, *, network: bool, megabytes: int = 4096
) -> AsyncIterator[Shell]:
    """`prepared` is laid over the host's programs, or replaces them if it has `usr/bin/env`."""
    root = prepared if prepared and (prepared / "usr/bin/env").exists() else None
    made = partial(
        Confinement, kind, megabytes=megabytes, network=network, writable=True, root=root
    )
    confinement = await in_thread(made)
    async with (
        _alone() if confinement.shares_ports else nullcontext(),
        open_shell(agent.within(confinement) if agent else confinement) as shell,
    ):
        if kind == "bubblewrap":
            await shell.run("mkdir -p /root", _COMMAND_SECONDS)
            await shell.set({"HOME": "/root"})
        if prepared:
            await copy_in(shell, prepared, "/", without=_NOT_COPIED if root else ())
        yield shell


@asynccontextmanager
async def _alone() -> AsyncIterator[None]:
    """On the host's ports, one episode's tests would reach another's server."""
    lock = AsyncFileLock(Path(tempfile.gettempdir(), f"callgrove-ports-{os.getuid()}.lock"))
    async with in_turn(lock.lock_file, 1), AsyncExitStack() as stack:
        with off_the_clock():
            await stack.enter_async_context(lock)
        yield


async def copy_in(shell: Shell, source: Path, target: str, without: Sequence[str] = ()) -> None:
    """Put a folder's contents in `target`. Links stay links, so they lead nowhere on the host."""

    def packed() -> bytes:
        with io.BytesIO() as buffer:
            with tarfile.open(fileobj=buffer, mode="w") as archive:
                for entry in sorted(source.iterdir()):
                    if entry.name not in without:
                        archive.add(entry, entry.name)
            return buffer.getvalue()

    if (ran := await shell.put(await in_thread(packed), target)).status != 0:
        raise InputError(f"{source} could not be copied to {target} in the sandbox. {ran.output}")


@dataclass(frozen=True)
class Worker:
    """The model with a shell as its tool, or else a program that calls the model."""

    program: Command | None
    turns: int

    @classmethod
    def of(cls, agent: str | None, arguments: str, turns: int, engine: str) -> "Worker":
        if agent is None:
            return cls(None, turns)
        return cls(agent_command(agent, arguments, on_the_host=engine == "bubblewrap"), turns)

    async def work(self, task: Task, ctx: Context, shell: Shell, seconds: float) -> None:
        if self.program:
            failed = await run_agent(self.program, task, ctx, shell, seconds)
            if failed and not reached_a_limit(ctx):  # The benchmarks score what it has left.
                _warn_once(f"Its work is scored all the same, but {failed}", self.program.name)
                ctx.end("failed")
            return

        async def bash(command: str) -> str:
            """Run a command in a new shell. Files and background processes are kept."""
            limit = min(seconds, _COMMAND_SECONDS)
            ran = await shell.run(f"exec bash -c {shlex.quote(command)}", limit, last=_RESULT_BYTES)
            is_cut = len(ran.data) == _RESULT_BYTES
            text = f"[Only the end is shown]\n{ran.output}" if is_cut else ran.output
            if ran.status is None:
                return f"{text}\n[Stopped after {limit:g} s, with all else that was running]"
            return f"{text}\n[Status {ran.status}]" if ran.status else text

        limits = {
            "total_seconds": seconds,
            "call_seconds": math.inf,
            "result_characters": 2 * _RESULT_BYTES,
        }
        await use_tools(task.messages, ctx, [bash], turns=self.turns, **limits)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Verdict:
    reward: float
    """NaN if the tests gave none."""
    output: str


async def judged(
    ctx: Context,
    key: Hashable,
    name: str,
    play: Callable[[], Awaitable[Verdict]],
    solve: Callable[[], Awaitable[Verdict]] | None,
    *,
    network: bool,
) -> float:
    """Tests that cannot run here fail every agent, so the task's own solution goes first."""
    hint = "" if network else " If it has to download something, set rollout.network=true."
    if solve:
        known: dict[Hashable, Verdict] = await ctx.resource(_verdicts)
        async with in_turn(key, 1):
            if key not in known:
                known[key] = await solve()
        if not known[key].reward > 0:
            raise InputError(
                f"The task's own solution fails here, so no episode of {name!r} is scored.{hint} "
                f"{known[key].output[-2000:]}"
            )
    verdict = await play()
    if not solve and not verdict.reward > 0:
        if math.isnan(verdict.reward):
            raise InputError(f"The tests of {name!r} wrote no reward. {verdict.output[-1500:]}")
        _warn_once(
            f"{name!r} has no solution to show that its tests can pass here.{hint} The first such "
            f"task to fail wrote: {verdict.output[-1500:]}",
            "no solution",
        )
    return 0.0 if math.isnan(verdict.reward) else verdict.reward


def prepared_folder(given: Path | None) -> Path | None:
    if given and not (given := Path(given).expanduser().resolve()).is_dir():
        raise InputError(f"rollout.prepared is {given}, which is not a folder.")
    return given


def _verdicts() -> dict[Hashable, Verdict]:
    return {}
