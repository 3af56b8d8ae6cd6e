"""For a worker to hold. It imports no torch, and so starts quickly."""

import asyncio
import os

from callgrove.protocols import Completion


class Echo:
    POISON = (6, 6, 6)
    index = None

    def __init__(self, background, index):
        Echo.index, self._calls, self._delay = index, [], 0

    async def generate(self, request, *burst):
        self._calls.append("generate")
        if request.prompt_ids == self.POISON:
            os._exit(9)
        await asyncio.sleep(self._delay)
        return Completion((self.index,), (0.0,), (0,), "length")

    def release(self):
        self._calls.append("release")

    def sleep(self):
        self._calls.append("sleep")

    def wake(self):
        self._calls.append("wake")

    def run(self, function):
        return function()

    def history(self):
        return self._calls

    def stop_answering(self):
        self._delay = 3600
