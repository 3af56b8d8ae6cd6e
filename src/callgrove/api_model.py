"""A model behind an OpenAI-compatible API: a judge, a proposer of prompts, or one to prompt."""

import asyncio
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator

from callgrove.deadlines import in_turn, off_the_clock
from callgrove.errors import CallgroveError, InputError
from callgrove.keys import without_keys

ATTEMPTS = 5
LONGEST_PAUSE = 120.0
_FIRST_PAUSE = 0.5


def base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("write it as a client's base URL, such as http://HOST:PORT/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError("the run stores it, so put any key in an environment variable")
    return url.rstrip("/").removesuffix("/chat/completions") + "/v1" * (not parts.path.strip("/"))


def variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", name):
        raise InputError(
            "A key's variable has a name such as OPENAI_API_KEY. Never give the key itself."
        )
    return name


BaseUrl = Annotated[str, AfterValidator(base_url)]
Variable = Annotated[str, AfterValidator(variable_name)]


@dataclass(frozen=True)
class ApiModel:
    url: str
    model: str
    key_variable: str = "OPENAI_API_KEY"
    at_once: int = 8

    def __post_init__(self) -> None:
        variable_name(self.key_variable)

    async def complete(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """The first choice. Neither the queue nor a pause counts against a deadline."""
        async with in_turn((self.url, self.model), self.at_once):
            for attempt in range(ATTEMPTS):
                choice, cause, pause = await self._post({"model": self.model, **body})
                if choice is not None:
                    return dict(choice)
                if pause is None or pause > LONGEST_PAUSE or attempt + 1 == ATTEMPTS:
                    break
                with off_the_clock():  # Its place is kept, so a server that is busy gets fewer.
                    await asyncio.sleep(pause or _FIRST_PAUSE * 2**attempt)
        text = f"{self.model} at {self.url} {cause}"
        raise CallgroveError(without_keys(text, os.environ.get(self.key_variable))[:600])

    async def _post(self, body: Mapping[str, Any]) -> tuple[Any, str, float | None]:
        """The choice; or else why not, and the pause that it asks for. None is not to retry."""
        import httpx2

        key = os.environ.get(self.key_variable, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        options = {"timeout": httpx2.Timeout(600, connect=10), "verify": certificates()}
        local = urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")
        try:
            async with httpx2.AsyncClient(trust_env=not local, **options) as web:
                answer = await web.post(f"{self.url}/chat/completions", json=body, headers=headers)
        except httpx2.HTTPError as error:
            return None, f"did not answer ({type(error).__name__}). Is it running?", 0.0
        status = answer.status_code
        with suppress(ValueError, LookupError, TypeError):
            if status == 200 and isinstance(
                (choice := answer.json()["choices"][0])["message"], dict
            ):
                return choice, "", None
        hint = f"Its key is read from {self.key_variable}{', which is not set' * (not key)}. " * (
            status in (401, 403)
        )
        pause = _pause(answer.headers) if status in (408, 409, 429) or status >= 500 else None
        return None, f"answered {status}. {hint}{answer.text}", pause


def _pause(headers: Mapping[str, str]) -> float:
    """Retry-After is seconds, or a date."""
    given = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(given))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(given).timestamp() - time.time())
    return 0.0


@cache
def certificates() -> Any:
    """Loading them takes longer than most requests."""
    import httpx2

    return httpx2.create_ssl_context()
