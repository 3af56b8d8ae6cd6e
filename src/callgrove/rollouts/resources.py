"""What is costly to set up, and so is shared by all the episodes that a process plays."""

import asyncio
import logging
from collections.abc import Callable, Hashable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    closing,
    suppress,
)
from typing import Any

from callgrove.errors import InputError, describe
from callgrove.rollouts.background import Background
from callgrove.threads import OwnThread

MAX_RESOURCES = 256
CLOSING_SECONDS = 10.0
_log = logging.getLogger(__name__)


class Resources:
    def __init__(self) -> None:
        self._users: set[asyncio.Task[Any]] = set()
        self._held: dict[Hashable, tuple[asyncio.Future[Any], asyncio.Task[None]]] = {}

    async def get(self, make: Callable[..., Any], *arguments: Hashable) -> Any:
        if (key := (make, arguments)) not in self._held:
            if len(self._held) == MAX_RESOURCES:
                raise InputError(
                    f"ctx.resource keeps up to {MAX_RESOURCES} values or context managers, each "
                    "known by its function and arguments. Define the function outside the rollout."
                )
            ready = asyncio.get_running_loop().create_future()
            self._held[key] = ready, asyncio.create_task(self._hold(key, ready))
        return await asyncio.shield(self._held[key][0])

    def outlast(self, episode: asyncio.Task[Any]) -> None:
        self._users.add(episode)
        episode.add_done_callback(self._users.discard)

    async def close(self) -> None:
        """Episodes end first, and so close their environments."""
        for tasks in (list(self._users), [holder for _, holder in self._held.values()]):
            for task in tasks:
                if not task.cancelling():  # A second time would interrupt its tidying up.
                    task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=CLOSING_SECONDS)

    def close_on(self, background: Background) -> None:
        if self._held or self._users:
            with suppress(TimeoutError):  # The loop itself may be stuck.
                background.start(self.close()).result(2 * CLOSING_SECONDS + 1)

    async def _hold(self, key: Any, ready: asyncio.Future[Any]) -> None:
        """In a task of its own, since many clients must be left by the task that entered them."""
        try:
            async with AsyncExitStack() as stack:
                thread = stack.enter_context(closing(OwnThread()))
                value = await thread.call(key[0], *key[1])
                if isinstance(value, AbstractAsyncContextManager):
                    value = await stack.enter_async_context(value)
                elif isinstance(manager := value, AbstractContextManager):
                    value = await thread.call(manager.__enter__)
                    stack.push_async_callback(thread.call, manager.__exit__, None, None, None)
                ready.set_result(value)
                # Cancelling ends the wait and no more, so that what follows a `yield` runs too.
                with suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()
        except Exception as error:
            if ready.done():
                _log.warning("A resource failed, or did not close: %s", describe(error))
            else:
                ready.set_exception(error)
        finally:
            ready.cancel()
            del self._held[key]  # The next episode tries again.
