"""Run what a model wrote: with no network, and with limits on time, memory and output.

Files go in and come back through pipes, so no folder of the host is ever open to the command.
"""

import asyncio
import io
import os
import signal
import subprocess
import tarfile
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from callgrove.errors import CallgroveError, InputError
from callgrove.util import private_apis
from callgrove.util.confinement import Confinement
from callgrove.util.deadlines import in_turn
from callgrove.util.threads import usable_cores

Files = Mapping[str, str | bytes]
DISK_BYTES = 64 * 2**20
# The `+` tells a sandbox that did not start from a command that failed.
_START = 'tar xof - && ulimit -v "$2" && ulimit -f "$3" && ulimit -c 0 && printf + || exit; '
_RUN = 'exec sh -c "$1" </dev/null >&2'
_RUN_AND_KEEP = 'sh -c "$1" </dev/null >&2; status=$?; tar cf - . 2>/dev/null; exit $status'


@dataclass(frozen=True)
class CommandResult:
    status: int | None
    """The exit status, or None if the command was stopped at a limit."""
    output: str
    """Standard output and standard error."""
    files: Files
    """The files as the command left them, with `keep` and if it ended. Otherwise, as given."""


@dataclass(frozen=True)
class Sandbox:
    """`kind` is `auto`, `bubblewrap`, `docker:IMAGE`, `podman:IMAGE`, or `unsafe` for none."""

    kind: str = "auto"
    seconds: float = 10.0
    megabytes: int = 1024
    output_bytes: int = 100_000
    readable: Sequence[str] = ()
    """Further folders to show, such as a toolchain's. Their `bin` is on the path."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", self._confinement.kind)

    @property
    def _confinement(self) -> Confinement:
        return Confinement(self.kind, self.readable, self.megabytes, DISK_BYTES)

    async def run(
        self, command: str, files: Files | None = None, *, keep: bool = False
    ) -> CommandResult:
        """Run a shell command in a new folder that holds `files`."""
        files = files or {}
        script, name = _START + (_RUN_AND_KEEP if keep else _RUN), f"callgrove-{uuid.uuid4()}"
        argv = [*self._confinement.launcher(name), "sh", "-c", script, "sh", command]
        argv += [str(self.megabytes * 1024), str(DISK_BYTES // 512)]
        # One runs on each core, or a busy machine would push commands past the time limit.
        async with in_turn("sandbox", usable_cores()):
            status, archive, output = await self._watch(argv, packed(files), name)
        text = output[: self.output_bytes].decode(errors="replace")
        if not archive.startswith(b"+"):
            raise CallgroveError(f"The sandbox ({self.kind}) did not start. {text}")
        if status is None:
            text += f"\n[Stopped: it passed {self.seconds:g} s, or wrote too much]"
        elif keep:
            with suppress(tarfile.TarError, ValueError):
                files = _unpacked(archive[1:])
        return CommandResult(status, text, files)

    async def _watch(
        self, argv: Sequence[str], given: bytes, name: str
    ) -> tuple[int | None, bytearray, bytearray]:
        status, archive, output, pipe = None, bytearray(), bytearray(), subprocess.PIPE
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=pipe,  # A file could be read again, through the sandbox's first process.
                stdout=pipe,
                stderr=pipe,
                cwd=folder,
                env=self._confinement.environment(),
                start_new_session=True,
            )
            assert process.stdin
            process.stdin.write(given)
            process.stdin.close()
            try:
                with suppress(TimeoutError, ExceptionGroup):
                    async with asyncio.timeout(self.seconds), asyncio.TaskGroup() as reading:
                        reading.create_task(_read(process.stdout, archive, 2 * DISK_BYTES))
                        reading.create_task(_read(process.stderr, output, self.output_bytes))
                        ended = await process.wait()
                    status = ended
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                private_apis.close_pipes(process)
                if status is None:
                    self._confinement.remove(name)
        return status, archive, output


async def _read(stream: asyncio.StreamReader | None, into: bytearray, limit: int) -> None:
    while stream and (chunk := await stream.read(2**16)):
        into += chunk
        if len(into) > limit:
            raise OverflowError


def packed(files: Files, mode: int = 0o755) -> bytes:
    with io.BytesIO() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name, content in files.items():
                if not is_inside(name):
                    raise InputError(f"The file {name!r} is outside its folder.")
                data = content.encode(errors="replace") if isinstance(content, str) else content
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(data), mode
                archive.addfile(entry, io.BytesIO(data))
        return buffer.getvalue()


def _unpacked(data: bytes | bytearray) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        entries = [e for e in archive if e.isfile() and is_inside(e.name)]
        if sum(entry.size for entry in entries) > DISK_BYTES:  # Sparse files are that large.
            raise ValueError
        found = {str(PurePosixPath(e.name)): archive.extractfile(e) for e in entries}
        return {name: file.read() for name, file in found.items() if file}


def is_inside(name: str) -> bool:
    return bool(name) and not name.startswith("/") and ".." not in name.split("/")
