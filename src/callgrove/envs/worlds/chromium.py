"""A pool of pages in one Chromium, which has no network and is started again if it dies."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from callgrove.envs.adapters import library
from callgrove.errors import CallgroveError, InputError

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_NO_NETWORK = "--host-resolver-rules=MAP * ~NOTFOUND"


class Pages:
    def __init__(self, playwright: Any, error: type[Exception]) -> None:
        self._playwright, self.error = playwright, error
        self.browser: Any = None
        self._idle: list[Any] = []
        self._starting = asyncio.Lock()

    @asynccontextmanager
    async def page(self) -> AsyncIterator[Any]:
        """A page goes back to the pool only if all went well, so a crash costs one episode."""
        try:
            page = await self._take()
            try:
                yield page
            except BaseException:
                with suppress(self.error, TimeoutError):
                    await asyncio.wait_for(page.context.close(), 5)
                raise
        except self.error as error:
            raise self.failure(error) from None
        self._idle.append(page)

    def failure(self, error: Exception) -> CallgroveError:
        return CallgroveError(f"The browser failed: {str(error).splitlines()[0]}")

    async def _take(self) -> Any:
        async with self._starting:
            if not (self.browser and self.browser.is_connected()):
                self.browser, self._idle = await self._launch(), []
        if self._idle:
            return self._idle.pop()
        return await (await self.browser.new_context(offline=True)).new_page()

    async def _launch(self) -> Any:
        chromium = self._playwright.chromium
        program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
        if not program and not os.path.exists(chromium.executable_path):
            raise InputError(
                "There is no Chromium. Install it, or run: playwright install chromium"
            )
        signals = dict.fromkeys(("handle_sigint", "handle_sigterm"), False)  # The run ends it.
        return await chromium.launch(executable_path=program, args=[_NO_NETWORK], **signals)


@asynccontextmanager
async def pool() -> AsyncIterator[Pages]:
    api = library("playwright.async_api", "browser")
    async with api.async_playwright() as playwright:
        yield Pages(playwright, api.Error)
