"""The endpoint of a process's episodes. It starts when one of them first asks for it."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from callgrove.config import Limits
from callgrove.endpoint import listening
from callgrove.endpoint.forms import Answerer, Refused
from callgrove.rollouts.background import LOOPS_THAT_SERVE
from callgrove.rollouts.conversation import Conversation


class Endpoint:
    def __init__(self) -> None:
        self.episodes: dict[str, Conversation] = {}
        """By key."""
        self.address: str | None = None
        self._starting = threading.Lock()

    def admit(self, key: str, request: object = None) -> Answerer:
        if key not in self.episodes:
            raise Refused(401, "The key is not that of an open episode.", "invalid_api_key")
        return self.episodes[key]

    def base_url(
        self,
        loop: asyncio.AbstractEventLoop,
        limits: Limits,
        keep: Callable[[asyncio.Task[Any]], None],
    ) -> str:
        """From any thread. `keep` is given the server's task, to cancel when the run ends."""
        LOOPS_THAT_SERVE.add(loop)
        with self._starting:
            if self.address is None:
                listening.check_installed("ctx.base_url")
                from callgrove.endpoint.routes import model_api

                app, listener = model_api(self.admit, limits), listening.listen()
                loop.call_soon_threadsafe(
                    lambda: keep(loop.create_task(listening.serve(app, listener)))
                )
                self.address = listening.address_of(listener)
        return f"{self.address}/v1"
