"""Updates, which clients ask for on the event loop, and which are made on torch's thread."""

import asyncio
from collections.abc import Mapping
from typing import Any

from callgrove.advantages.names import compares_episodes
from callgrove.config import Config
from callgrove.protocols import Completion, Generator, Request
from callgrove.records import Group
from callgrove.serving.endpoint.forms import Refused
from callgrove.serving.service.episodes import Episodes

Metrics = Mapping[str, Any]


class Gate:
    """Holds requests while the weights that they would read are being changed."""

    def __init__(self, sampler: Generator) -> None:
        self._sampler, self._inside, self._open = sampler, 0, asyncio.Event()
        self.open = self._open.set
        self.open()

    async def generate(self, request: Request) -> Completion:
        while not self._open.is_set():
            await self._open.wait()
        self._inside += 1
        try:
            return await self._sampler.generate(request)
        finally:
            self._inside -= 1

    async def close(self) -> None:
        self._open.clear()
        while self._inside:
            await asyncio.sleep(0.01)


class Updates:
    def __init__(self, episodes: Episodes, gate: Gate, config: Config, step: int) -> None:
        self.step = step
        self._episodes, self._gate, self._config = episodes, gate, config
        self._asked = asyncio.Queue[list[Group]]()
        self._idle = asyncio.Event()
        self._idle.set()

    async def make(self, step: int | None) -> int:
        """Ask for an update and give its step. Naming the step makes a request safe to repeat."""
        while not self._idle.is_set():
            await self._idle.wait()
        if step is not None and step <= self.step:
            return step
        if step not in (None, wanted := self.step + 1):
            raise Refused(409, f"The next step is {wanted}, and not {step}.")
        least = 2 if compares_episodes(self._config) else 1
        if not (groups := self._episodes.store.take(wanted, self._episodes.busy, least)):
            raise Refused(
                409, f"No group is ready: one needs {least} rewards or more, and no open episode."
            )
        self._idle.clear()
        self._asked.put_nowait(groups)
        await self._idle.wait()
        return wanted

    async def next(self) -> list[Group]:
        """Wait for a client to ask for an update, and give the groups to train on."""
        groups = await self._asked.get()
        if not self._config.staleness:  # With it, the samplers have weights of their own.
            await self._gate.close()
        return groups

    async def done(self, step: int, safe: int) -> None:
        """No restart goes back before the step `safe`."""
        if not self._config.checkpoint.keep_episodes:
            self._episodes.store.prune(safe)
        self.step = step
        self._idle.set()
        self._gate.open()
