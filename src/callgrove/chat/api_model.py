"""A model behind an OpenAI-compatible API, and the request that it shares with reward servers."""

import asyncio
import json
import logging
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from itertools import count
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator

from callgrove.errors import CallgroveError, InputError
from callgrove.util.deadlines import in_turn, off_the_clock
from callgrove.util.notices import WarnOnce
from callgrove.util.secrets import remember, without_keys

T = TypeVar("T")
ATTEMPTS = 5
LONGEST_PAUSE = 120.0
PATIENCE = 600.0
"""How long a rate limit is waited out, in all. Most are counted by the minute."""
THINKING_TOKENS = 25_000
"""What a reasoning model gets beyond `max_tokens`, since its hidden thinking counts too."""
_FIRST_PAUSE = 0.5
_WORTH_SAYING = 30.0
_OPTIONAL = ("max_tokens", "temperature", "top_p")
_refused: dict[tuple[str, str], set[str]] = {}
"""Which of those each model has refused."""
_warn_once = WarnOnce(logging.getLogger(__name__))


def check_storable(url: str, otherwise: str) -> None:
    """Refuse a URL that may hold a secret, without quoting it."""
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query:
        raise ValueError(f"the run stores it, so it can have no password or query; {otherwise}")


def base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("write it as a client's base URL, such as http://HOST:PORT/v1")
    check_storable(url, "put any key in an environment variable")
    base = url.rstrip("/").removesuffix("/chat/completions")
    return base if parts.path.strip("/") else f"{base}/v1"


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
        """Request a completion, and return its first choice. Waiting counts against no deadline."""
        key = os.environ.get(self.key_variable, "").strip()
        remember(key, "api_key")  # Its variable may have any name.
        try:
            # A request keeps its slot while it waits to retry, so a busy server gets fewer.
            async with in_turn((self.url, self.model), self.at_once):
                return await self._adapting({"model": self.model, **body}, key)
        except RequestFailed as error:
            hint = ""
            if error.status in (401, 403):
                unset = "" if key else ", which is not set"
                hint = f"Its key is read from {self.key_variable}{unset}. "
            text = f"{self.model} at {self.url} {error} {hint}"
            raise CallgroveError((text + error.text)[:600].strip()) from None

    async def _adapting(self, body: dict[str, Any], key: str) -> dict[str, Any]:
        """Only a model's refusal says that it is a reasoning model, so learn from that."""
        refused = _refused.setdefault((self.url, self.model), set())
        while True:
            sent = {name: value for name, value in body.items() if name not in refused}
            if "max_tokens" in refused and body.get("max_tokens"):
                sent.setdefault("max_completion_tokens", body["max_tokens"] + THINKING_TOKENS)
            try:
                return await post(f"{self.url}/chat/completions", sent, _first_choice, key=key)
            except RequestFailed as error:
                named = {name for name in _OPTIONAL if name in sent and name in error.text}
                is_unsupported = re.search(r"(?i)unsupported|not support|deprecated", error.text)
                if not (error.status in (400, 422) and named and is_unsupported):
                    raise
                for name in named - {"max_tokens"}:
                    _warn_once(f"{self.model} refuses `{name}`, so it uses its own.")
                refused |= named


def _first_choice(answer: Any) -> dict[str, Any]:
    choice = answer["choices"][0]
    return {**choice, "message": {**choice["message"]}}


class RequestFailed(Exception):
    """Its message is written to follow the server's name. `text` is the response's body."""

    def __init__(self, cause: str, status: int | None = None, text: str = "") -> None:
        super().__init__(cause)
        # Keys are hidden before the text is cut short, since half a key would not be recognised.
        self.status, self.text = status, without_keys(text)


async def post(
    url: str, body: Any, read: Callable[[Any], T], *, key: str = "", seconds: float = 600.0
) -> T:
    """Post JSON and return `read(response)`, with retries if the server is down or busy."""
    import httpx2

    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    content = json.dumps(body, default=str)
    options = {"timeout": httpx2.Timeout(seconds, connect=10), "verify": certificates()}
    local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")  # A proxy has its own.
    waited = 0.0
    for attempt in count():
        try:
            async with httpx2.AsyncClient(trust_env=not local, **options) as web:
                answer = await web.post(url, content=content, headers=headers)
        except httpx2.HTTPError as error:
            failure = RequestFailed(f"did not answer ({type(error).__name__}). Is it running?")
            pause = 0.0
        else:
            if answer.is_success:
                with suppress(ValueError, LookupError, TypeError):
                    return read(answer.json())
            status, pause = answer.status_code, _pause(answer.headers)
            failure = RequestFailed(f"answered {status}.", status, answer.text)
            if (status < 500 and status not in (408, 409, 429)) or pause > LONGEST_PAUSE:
                break
        # At random, so that requests that were turned away together do not come back together.
        pause = pause or _FIRST_PAUSE * 2 ** min(attempt, 6) * random.SystemRandom().uniform(1, 1.5)
        is_limited = failure.status == 429 and "insufficient_quota" not in failure.text
        if waited > PATIENCE if is_limited else attempt + 1 >= ATTEMPTS:
            break
        if is_limited and waited < _WORTH_SAYING <= waited + pause:
            _warn_once(f"{urlsplit(url).hostname} limits the rate of requests. Waiting for it.")
        waited += pause
        with off_the_clock():
            await asyncio.sleep(pause)
    raise failure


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
    """The SSL context, cached because loading it takes longer than most requests."""
    import httpx2

    return httpx2.create_ssl_context()
