"""The keys of episodes. Their form is known, so that one can be struck out of any text."""

import os
import re
import secrets

_SECRETS = ("KEY", "TOKEN", "SECRET", "PASSWORD")
_EPISODE_KEY = re.compile(r"cg-episode-[0-9a-f]{32}")


def new_key() -> str:
    return f"cg-episode-{secrets.token_hex(16)}"


def is_episode_key(key: str) -> bool:
    return bool(_EPISODE_KEY.fullmatch(key))


def without_keys(text: str, *others: str | None) -> str:
    """Without episodes' keys, these others, and the secrets in this process's variables."""
    named = (value for name, value in os.environ.items() if name.endswith(_SECRETS))
    for key in (*others, *named):
        if key and len(key) >= 12:  # A shorter one is a placeholder, and may be any word.
            text = text.replace(key, "[key]")
    return _EPISODE_KEY.sub("[key]", text)
