"""What a run keeps of settings and episodes that hold a secret."""

import re
from collections.abc import Mapping
from typing import Any

from callgrove.config import FUNCTION_KEYS
from callgrove.config.overrides import flatten
from callgrove.errors import InputError
from callgrove.util.secrets import WITHHELD, withheld, without_keys
from callgrove.util.storage import plain

STRUCK_ID = -1
"""Stands for each id of a prompt or a reply that spells a secret."""
_SPELLED_BY = {"added_ids": ("added_messages", "tools", "prefill"), "sampled_ids": ("reply",)}


def settings_to_keep(settings: Mapping[str, Any]) -> dict[str, Any]:
    functions = {role: withheld(settings[role]) for role in FUNCTION_KEYS if role in settings}
    kept: dict[str, Any] = without_keys({**settings, **functions}, WITHHELD)
    return kept


def episodes_to_keep(rows: Any) -> list[dict[str, Any]]:
    """Strike secrets from the text, and the ids that spell them, which a tokenizer could read."""
    whole = plain(rows)
    kept: list[dict[str, Any]] = without_keys(whole)
    for row, struck_row in zip(whole, kept, strict=True):
        for turn, struck in zip(row["turns"], struck_row["turns"], strict=True):
            for ids, texts in _SPELLED_BY.items():
                if any(turn.get(text) != struck.get(text) for text in texts):
                    struck[ids] = [STRUCK_ID] * len(turn[ids])
    return kept


def check_none_withheld(settings: Mapping[str, Any]) -> None:
    """Nothing may run with the placeholder in the place of a key."""
    if missing := [key for key, value in flatten(settings).items() if WITHHELD in str(value)]:
        names = [key.removesuffix(".use").removesuffix(".of") for key in missing]
        again = " ".join(f"{name}=..." for name in names)
        raise InputError(
            f"A run stores no secret, and {' and '.join(names)} held one. Give it again, as "
            f"{again}, or in Python as it was first given."
        )


def agrees(stored: Any, given: Any) -> bool:
    """Whether two values of a setting are equal, but for what was withheld from the first."""
    if isinstance(stored, Mapping) and isinstance(given, Mapping):
        return stored.keys() == given.keys() and all(agrees(stored[k], given[k]) for k in stored)
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(agrees, stored, given))
    if isinstance(stored, str) and isinstance(given, str):
        return bool(re.fullmatch(".+".join(map(re.escape, stored.split(WITHHELD))), given, re.S))
    return bool(stored == given or (stored == WITHHELD and given is not None))
