"""A confined shell that lasts for a whole episode, with its files and its background processes.

Commands, files and results pass through the shell's own input and output, so no folder of the host
can be written from inside, and the same code drives bubblewrap and containers.
"""

import asyncio
import base64
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from callgrove.errors import CallgroveError
from callgrove.util.confinement import SCRATCH, Confinement
from callgrove.util.deadlines import off_the_clock
from callgrove.util.port_relay import HANDOVER, relayed

MOST_BYTES = 2**28
"""The most that one command can give back."""
_GRACE_SECONDS = 60.0
_KILL_ALL = "[ $$ = 1 ] && kill -9 -1"
"""Only process 1 of a namespace of its own may do this, and it is itself spared."""


@dataclass(frozen=True)
class Ran:
    status: int | None
    """None if the command ran out of time, or the shell has been destroyed."""
    data: bytes
    """The end of its standard output and standard error."""

    @property
    def output(self) -> str:
        return self.data.decode(errors="replace")


class Shell:
    def __init__(
        self,
        confinement: Confinement,
        process: subprocess.Popen[bytes],
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        private: Path,
    ) -> None:
        self.confinement, self._process, self._private = confinement, process, private
        self._reader, self._writer = streams
        self._is_confined = confinement.kind != "unsafe"
        self.scratch = SCRATCH if self._is_confined else str(private)
        """A folder for what is no part of the work."""
        self._one_at_a_time = asyncio.Lock()

    async def run(
        self,
        command: str,
        seconds: float,
        *,
        given: bytes = b"",
        variables: Mapping[str, str] | None = None,
        last: int = 100_000,
    ) -> Ran:
        """Run a command, and keep its `last` bytes. When time runs out, all that runs is killed."""
        name = shlex.quote(f"{self.scratch}/{uuid.uuid4().hex}")
        # A command in the background would ignore SIGINT, so it is the timer that runs there.
        timer = f"sleep {seconds:f} & trap 'kill $!; exit' TERM; wait $! && {_KILL_ALL}"
        script = f"""base64 -d >{name}.in <<'.'
{base64.encodebytes(given).decode()}.
({timer if self._is_confined else ":"}) </dev/null >/dev/null 2>&1 &
({_exports(variables or {})} exec sh -c {_quoted(command)}) <{name}.in >{name} 2>&1
status=$?; kill $! 2>/dev/null; tail -c {last} {name}; rm -f {name} {name}.in; (exit $status)"""
        async with self._one_at_a_time:
            started = time.monotonic()
            on_the_host = asyncio.get_running_loop().call_later(seconds, self._kill_unconfined)
            try:
                ran = await self._ask(script, seconds)
            finally:
                on_the_host.cancel()
        is_late = ran.status == 128 + signal.SIGKILL and time.monotonic() - started >= seconds
        return replace(ran, status=None) if is_late else ran

    async def put(self, archive: bytes, folder: str = ".") -> Ran:
        """Unpack a tar archive."""
        place = _quoted(folder)
        return await self.run(f"mkdir -p {place} && tar xof - -C {place}", 600, given=archive)

    async def set(self, variables: Mapping[str, str], folder: str = ".") -> None:
        """Give every later command these variables, and start it in this folder."""
        await self._ask(
            f"{_exports(variables)} mkdir -p {_quoted(folder)}; cd {_quoted(folder)}", 0
        )

    async def kill_all(self) -> None:
        """End whatever earlier commands left running."""
        self._kill_unconfined()
        if self._is_confined:
            await self._ask(_KILL_ALL, 0)

    @asynccontextmanager
    async def reaching(self, ports: Sequence[int]) -> AsyncIterator[None]:
        """Inside, these ports of 127.0.0.1 lead to the host's."""
        if self.confinement.shares_ports or not ports:
            yield
            return

        async def hand_over(address: Path) -> None:
            words = ["python3", "-ISc", HANDOVER, str(address), *map(str, sorted({*ports}))]
            if (ran := await self.run(shlex.join(words), _GRACE_SECONDS)).status != 0:
                raise CallgroveError(
                    f"The sandbox ({self.confinement.kind}) got no route to the model, which takes "
                    f"python3 inside it and a Linux host. {ran.output}"
                )

        async with relayed(self._private / "shown" / "route", hand_over):
            yield

    async def _ask(self, script: str, seconds: float) -> Ran:
        mark = uuid.uuid4().hex
        with suppress(OSError, EOFError, asyncio.LimitOverrunError), off_the_clock():
            self._writer.write(f"{script}\necho {mark} $?\n".encode(errors="replace"))
            async with asyncio.timeout(seconds + _GRACE_SECONDS):
                said = await self._reader.readuntil(mark.encode())
                return Ran(int(await self._reader.readline()), said.removesuffix(mark.encode()))
        self._writer.transport.abort()  # What it says next would be taken for another's answer.
        return Ran(None, b"[The sandbox has stopped working]")

    def _kill_unconfined(self) -> None:
        """Kill the shell's descendants, and the orphans that are still in its session."""
        if self._is_confined:
            return
        with suppress(psutil.Error):
            shell = psutil.Process(self._process.pid)
            descendants = shell.children(recursive=True)
            for one in psutil.process_iter():
                with suppress(psutil.Error, OSError):
                    if one in descendants or (one != shell and os.getsid(one.pid) == shell.pid):
                        one.kill()


@asynccontextmanager
async def open_shell(confinement: Confinement, *, inherit: bool = False) -> AsyncIterator[Shell]:
    """Start a shell in a new folder. With `inherit`, one that is not confined has our variables."""
    async with AsyncExitStack() as stack:
        made = tempfile.TemporaryDirectory(prefix="callgrove-", ignore_cleanup_errors=True)
        private, name = Path(stack.enter_context(made)), f"callgrove-{uuid.uuid4()}"
        for folder in ("shown", "work"):
            (private / folder).mkdir()
        shown = replace(confinement, needed=[*confinement.needed, str(private / "shown")])
        errors = stack.enter_context((private / "errors").open("wb"))
        ours, theirs = socket.socketpair()  # Unlike a pipe, it cannot be opened through /proc.
        with theirs:
            process = subprocess.Popen(
                [*shown.launcher(name, as_init=True), "sh"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=errors,
                cwd=private / "work",
                env=None if inherit and shown.kind == "unsafe" else confinement.environment(),
                start_new_session=True,
            )
        stack.callback(_end, process, confinement, name)
        streams = await asyncio.open_connection(sock=ours, limit=2 * MOST_BYTES)
        stack.callback(streams[1].transport.abort)
        shell = Shell(confinement, process, streams, private)
        stack.callback(shell._kill_unconfined)
        if (await shell._ask("exec 2>/dev/null; ulimit -c 0", 0)).status is None:
            cause = (private / "errors").read_text(errors="replace")[-2000:]
            raise CallgroveError(f"The sandbox ({confinement.kind}) did not start. {cause}")
        yield shell


def _end(process: subprocess.Popen[bytes], confinement: Confinement, name: str) -> None:
    confinement.remove(name)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _quoted(text: str) -> str:
    return shlex.quote(text.replace("\0", ""))


def _exports(variables: Mapping[str, str]) -> str:
    # `command` keeps a bad name from ending the shell.
    return "".join(f"command export {_quoted(f'{k}={v}')}; " for k, v in variables.items())
