"""Pick the tools to show from a large catalogue."""

import math
import re
from collections import Counter
from functools import lru_cache

from callgrove.errors import InputError
from callgrove.records import Task, Tool


def shortlist(task: Task, k: int = 8) -> list[Tool]:
    """The `k` tools that share the rarest words with the user's messages.

    It never looks at the answer, so it can miss. It has no randomness, so a group shares one list.
    """
    if k < 1:
        raise InputError(f"A shortlist of k={k} tools would show none. Set k to 1 or more.")
    request = _words(" ".join(m["content"] for m in task.messages if m["role"] == "user"))
    tools = [_words(_searchable(tool)) for tool in task.tools]
    counts = Counter(word for words in tools for word in words & request)

    def relevance(index: int) -> float:
        rarity = math.fsum(math.log1p(len(tools) / counts[w]) for w in tools[index] & request)
        return rarity / math.log(len(tools[index]) + math.e)

    best = sorted(range(len(tools)), key=relevance, reverse=True)[:k]
    # In the catalogue's order: a place gives nothing away, and more prompts share a prefix.
    return [task.tools[index] for index in sorted(best)]


def _searchable(tool: Tool) -> str:
    function = tool["function"]
    arguments = (function.get("parameters") or {}).get("properties") or {}
    return " ".join([function["name"], str(function.get("description") or ""), *arguments])


@lru_cache(maxsize=16384)
def _words(text: str) -> frozenset[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    return frozenset(word.removesuffix("s") for word in re.findall(r"[^\W_]+", spaced))
