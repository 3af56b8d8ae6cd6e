"""The rollouts that run a program in a new folder, and then a command that checks its work."""

import inspect
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from callgrove.config import Count, Positive
from callgrove.data.task_columns import files_of
from callgrove.envs.programs.ready_made import agent_command
from callgrove.envs.programs.running import (
    Command,
    Ports,
    named_variables,
    reached_a_limit,
    run_agent,
    task_variables,
)
from callgrove.errors import InputError
from callgrove.protocols import Context, Rollout
from callgrove.records import Episode, Reward, Task
from callgrove.util.confinement import Confinement
from callgrove.util.deadlines import in_turn
from callgrove.util.notices import WarnOnce
from callgrove.util.sandbox import packed
from callgrove.util.shell import MOST_BYTES, Ran, Shell, open_shell

_NOT_STARTED = (126, 127)
_warn_once = WarnOnce(logging.getLogger(__name__))


async def program(
    task: Task,
    ctx: Context,
    *,
    run: str,
    arguments: str = "",
    check: str | None = None,
    seconds: Positive = 600.0,
    at_once: Count = 8,
    failure: float | None = None,
    sandbox: str = "auto",
    readable: Sequence[str] = (),
    variables: Sequence[str] = (),
    ports: Ports = (),
    network: bool = False,
) -> Reward | bool | None:
    """`run` and then `check` are shell commands, in a new folder that holds the task's `files`.

    `check` reads the last reply, and ends with status 0 if the work is right.
    """
    confinement, named = Confinement(sandbox, readable, network=network), named_variables(variables)
    agent = agent_command(run, arguments, on_the_host=":" not in sandbox)
    async with (
        in_turn("program", at_once),
        open_shell(agent.within(confinement), inherit=not agent.is_ready_made) as shell,
    ):
        await _prepare(shell, packed(files_of(task), mode=0o644), named)
        if failed := await run_agent(agent, task, ctx, shell, seconds, ports):
            if failure is not None:
                _warn_once(f"This earns rollout.failure: {failed}", agent.name)
                ctx.end("failed")
                return Reward(failure, False)
            if not reached_a_limit(ctx):
                raise InputError(failed)
        if check is None:
            return None
        await shell.kill_all()
        checker = Command.of(check, data=True)
        if confinement.kind == "unsafe":
            return _verdict(checker, await _check(checker, task, ctx, shell, seconds))
        for path in checker.needs.paths - agent.needs.paths:
            if any(map(Path(path).is_relative_to, confinement.readable)):
                _warn_once(f"rollout.readable shows the agent {path}, which the check uses.")
        # The check has a sandbox of its own, so that the agent never sees the files that it names.
        work = await shell.run("tar cf - . 2>/dev/null", seconds, last=MOST_BYTES)
        if work.status is None:  # It has destroyed its sandbox.
            return False
        if len(work.data) == MOST_BYTES:
            raise InputError(f"{agent.name} left over {MOST_BYTES >> 20} MB, too much to check.")
        async with open_shell(checker.within(confinement)) as apart, apart.reaching(ports):
            await _prepare(apart, work.data, named)
            return _verdict(checker, await _check(checker, task, ctx, apart, seconds))


async def _prepare(shell: Shell, archive: bytes, variables: dict[str, str]) -> None:
    if (ran := await shell.put(archive)).status != 0:
        raise InputError(f"The task's files could not be written. {ran.output}")
    await shell.set(variables)


async def _check(checker: Command, task: Task, ctx: Context, shell: Shell, seconds: float) -> Ran:
    variables = task_variables(task) | {"ANSWER": "" if task.answer is None else str(task.answer)}
    return await checker.run(shell, Episode("", ctx.turns).reply.content, variables, seconds)


def _verdict(checker: Command, ran: Ran) -> bool:
    # The agent's own code can loop, or call what does not exist, and that must count against it.
    if ran.status in _NOT_STARTED and any(f" {n}: " in ran.output for n in checker.needs.called):
        raise InputError(f"{checker.name} could not be run. {ran.output}".strip())
    if ran.status != 0:  # A check that is itself broken looks just the same.
        how = "passed rollout.seconds" if ran.status is None else "failed"
        _warn_once(
            f"{checker.name} runs in the agent's folder, and finds your own files as $ORIGIN/PATH. "
            f"The first time that it {how}, it wrote: {ran.output or 'nothing'}",
            checker.name + how,
        )
    return ran.status == 0


def _ready_made(name: str) -> Rollout:
    """`program`, with this agent as `run`."""

    async def rollout(task: Task, ctx: Context, **settings: Any) -> Any:
        return await program(task, ctx, run=name, **settings)

    parameters = [
        one for one in inspect.signature(program).parameters.values() if one.name != "run"
    ]
    vars(rollout)["__signature__"] = inspect.Signature(parameters)
    rollout.__name__ = rollout.__qualname__ = name
    return rollout


claude_code = _ready_made("claude_code")
codex = _ready_made("codex")
gemini_cli = _ready_made("gemini_cli")
opencode = _ready_made("opencode")
mini_swe_agent = _ready_made("mini_swe_agent")
