"""The endpoint of a process's episodes. It starts when one of them first asks for it."""

import asyncio
import threading

from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.engine.rollouts.stalls import LOOPS_THAT_SERVE
from callgrove.serving.endpoint import listening
from callgrove.serving.endpoint.conversation import Conversation
from callgrove.serving.endpoint.forms import Refused


class EpisodeEndpoint:
    def __init__(self, runtime: EpisodeRuntime) -> None:
        self._runtime = runtime
        self._address: str | None = None
        self._episodes: dict[str, Conversation] = {}
        self._starting = threading.Lock()

    def open_episode(self, key: str, ctx: EpisodeContext) -> None:
        if key not in self._episodes:
            self._episodes.setdefault(key, Conversation(ctx, self._runtime))

    def close_episode(self, key: str) -> None:
        if conversation := self._episodes.pop(key, None):
            conversation.close()

    def admit(self, key: str, request: object = None) -> Conversation:
        if key not in self._episodes:
            raise Refused(401, "The key is not that of an open episode.", "invalid_api_key")
        return self._episodes[key]

    def base_url(self, loop: asyncio.AbstractEventLoop) -> str:
        limits, keep = self._runtime.config.limits, self._runtime.resources.outlast
        LOOPS_THAT_SERVE.add(loop)
        with self._starting:
            if self._address is None:
                listening.check_installed("ctx.base_url")
                from callgrove.serving.endpoint.routes import model_api

                app, listener = model_api(self.admit, limits), listening.listen()
                loop.call_soon_threadsafe(
                    lambda: keep(loop.create_task(listening.serve(app, listener)))
                )
                self._address = listening.address_of(listener)
        return f"{self._address}/v1"
