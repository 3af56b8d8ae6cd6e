"""Who may use a server."""

import hmac
import ipaddress
import os
import re
import secrets
from contextlib import suppress
from typing import Any

from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.errors import InputError
from callgrove.serving.endpoint.conversation import Conversation
from callgrove.serving.endpoint.for_rollouts import EpisodeEndpoint
from callgrove.serving.endpoint.forms import Refused
from callgrove.serving.endpoint.recall import StoredResponses
from callgrove.util.deadlines import Clock
from callgrove.util.secrets import is_episode_key

KEY_VARIABLE = "CALLGROVE_API_KEY"
_SHORTEST_KEY = 16
_FOR_AN_EPISODE = re.compile(r"/v1(beta)?/(models|chat/completions|responses|messages)(/.*)?")
_SEEDS = 1024
"""A pool of samplers remembers a home for each seed, so there are only so many."""


def key_for(host: str) -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if (key or not is_loopback(host)) and len(key) < _SHORTEST_KEY:
        raise InputError(
            f"Set {KEY_VARIABLE} to a secret of {_SHORTEST_KEY} characters or more. "
            f"{'It is shorter.' if key else f'Others can reach {host}, so it needs one.'}"
        )
    return key or None


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


class Access:
    def __init__(self, runtime: EpisodeRuntime, endpoint: EpisodeEndpoint, key: str | None) -> None:
        self._runtime, self._episodes, self._key = runtime, endpoint, key
        self._responses = StoredResponses()

    def __call__(self, key: str, request: Any) -> Conversation:
        if is_episode_key(key):  # One that has expired must not go on as plain use.
            conversation = self._episodes.admit(key)
            if not _FOR_AN_EPISODE.fullmatch(request.scope["path"]):
                raise Refused(403, "An episode's key reaches its model, and nothing else.")
            return conversation
        if self._key and not hmac.compare_digest(key.encode(errors="replace"), self._key.encode()):
            raise Refused(401, f"The key is not the server's {KEY_VARIABLE}.", "invalid_api_key")
        # Any web page can make a browser send a request to this machine.
        host = request.headers.get("host", "").removeprefix("[")
        host = re.sub(r"\](:\d+)?\Z|(?<=[^:]):\d+\Z", "", host)
        if not self._key and ("origin" in request.headers or not is_loopback(host)):
            raise Refused(403, f"For a browser, or another host name, set {KEY_VARIABLE}.")
        return Conversation(self._context(), self._runtime, self._responses)

    def _context(self) -> EpisodeContext:
        clock, seed = Clock(None), secrets.randbelow(_SEEDS)
        sample = secrets.randbits(64)
        return EpisodeContext(self._runtime, training=False, seed=seed, sample=sample, clock=clock)
