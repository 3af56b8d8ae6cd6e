"""Pick the tools to show from a large catalogue."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import ClassVar, Protocol

import numpy as np

from callgrove.chat.messages import as_message
from callgrove.chat.tools import tool_name
from callgrove.config.retrieval import DEFAULT_RETRIEVER, KEYWORDS
from callgrove.data.missing_arguments import needed_arguments
from callgrove.data.recordings import is_among
from callgrove.errors import InputError
from callgrove.records import Message, Reply, Task, Tool
from callgrove.rewards.function_calls import calls_in
from callgrove.util.deadlines import in_turn, off_the_clock
from callgrove.util.threads import in_thread

Messages = Sequence[Message | Reply]
_LARGE_CATALOGUE = 256
"""Embedding fewer tools holds up the event loop for a second or two at most."""
_KEYWORD_WEIGHT = 0.5
"""An embedding blurs a request that needs several tools, where its rare words still find each."""


def shortlist(
    task: Task, k: int = 8, *, model: str | None = None, needed: bool = False
) -> list[Tool]:
    """The `k` tools that best fit the user's messages. All episodes of a group get the same list.

    `model` is an embedding model or `keywords`, and by default the run's `retriever.model`. The
    list can miss a tool that the answer calls, unless `needed` puts those in, for training only.
    """
    _, training = _in_rollout.get()
    if needed and training is None:
        raise InputError(
            "needed=True is for training, and it is not known here whether this is evaluation. "
            "Call cg.shortlist in a rollout, or in a thread from asyncio.to_thread."
        )
    first = needed_tools(task) if needed and training else ()
    retriever = _retriever(model)
    if training is False and retriever is not _retriever(None):
        retriever.check_is_new(task)
    return retriever.nearest(query_of(task.messages), task.tools, k, first)


def by_retriever(
    k: int = 8, *, model: str | None = None
) -> Callable[[Messages, Sequence[Tool]], Awaitable[list[Tool]]]:
    """A `pick` for `use_tools` that shortlists by the user's messages and the newest result."""

    async def pick(messages: Messages, tools: Sequence[Tool]) -> list[Tool]:
        retriever = _retriever(model)
        if len(tools) > k:
            await retriever.prepare(tools)
        return retriever.nearest(query_of(messages, newest=True), tools, k)

    return pick


def by_keywords(k: int = 8) -> Callable[[Messages, Sequence[Tool]], list[Tool]]:
    """As `by_retriever`, but always by keywords."""
    retriever = ToolRetriever(KEYWORDS)
    return lambda messages, tools: retriever.nearest(query_of(messages, newest=True), tools, k)


class Index(Protocol):
    def scores(self, query: str, tools: tuple[str, ...]) -> list[float]: ...


class ToolRetriever:
    """Ranks tools with one model, which is loaded at first use."""

    load_index: ClassVar[Callable[[str], Index]]
    trained_keys_of: ClassVar[Callable[[str], set[str]]]
    """`envs` does not import `models` or `training`, so `callgrove/__init__.py` hands these in."""

    def __init__(self, model: str, index: Index | None = None) -> None:
        self.model, self._index = model, _Keywords() if model == KEYWORDS else index
        self._failure: str | None = None
        self._prepared: set[int] = set()
        self._named: dict[str, ToolRetriever] = {model: self}

    def ranked(
        self,
        query: str,
        tools: Sequence[Tool],
        k: int,
        first: Collection[str] = (),
        keywords: float = _KEYWORD_WEIGHT,
    ) -> list[int]:
        """The places of the best `k` tools, best first. Those named in `first` lead."""
        scores = self._loaded().scores(query, texts := tuple(map(text_of, tools)))
        if keywords and self.model != KEYWORDS:
            shared = _standardised(_Keywords().scores(query, texts))
            scores = (_standardised(scores) + keywords * shared).tolist()
        merits = [(tool_name(t) in first, s) for t, s in zip(tools, scores, strict=True)]
        return heapq.nlargest(k, range(len(tools)), key=merits.__getitem__)

    def nearest(
        self, query: str, tools: Sequence[Tool], k: int, first: Collection[str] = ()
    ) -> list[Tool]:
        if k < 1:
            raise InputError(f"A shortlist of k={k} tools would show none. Set k to 1 or more.")
        if len(tools) <= (k := max(k, len(first))):
            return list(tools)
        # In the catalogue's order, a position gives nothing away and more prefixes are shared.
        return [tools[place] for place in sorted(self.ranked(query, tools, k, first))]

    async def prepare(self, tools: Sequence[Tool]) -> None:
        """Embed a large catalogue on another thread, so that `nearest` will be quick."""
        if self.model == KEYWORDS or len(tools) < _LARGE_CATALOGUE:
            return
        # The rollout may never shortlist. If it does, it meets any error itself.
        with suppress(InputError, LookupError):
            key = hash(tuple(map(text_of, tools)))
            async with in_turn(self, 1):
                if key not in self._prepared:
                    self._prepared.add(key)
                    with off_the_clock():
                        await in_thread(lambda: self.ranked("", tools, 1))

    @contextmanager
    def in_use(self, *, training: bool) -> Iterator[None]:
        """Make this the retriever of the rollouts that this block starts."""
        token = _in_rollout.set((self, training))
        _in_use.append(self)
        try:
            yield
        finally:
            _in_use.remove(self)
            _in_rollout.reset(token)

    def other(self, model: str) -> "ToolRetriever":
        """The retriever for a model that a rollout names. It lasts as long as this one."""
        return self._named.setdefault(model, ToolRetriever(model))

    def check_is_new(self, task: Task) -> None:
        """The run's split knows only of `retriever.model`, and not of one that a rollout names."""
        if is_among(task, self._trained_on):
            raise InputError(
                f"The retriever {self.model} was trained on this held-out task, which would "
                f"flatter the result. Set retriever.model={self.model}, so that no such task is "
                "held out."
            )

    @cached_property
    def _trained_on(self) -> set[str]:
        return ToolRetriever.trained_keys_of(self.model)

    def _loaded(self) -> Index:
        if self._failure:  # With no network, each new attempt would take half a minute.
            raise InputError(self._failure)
        try:
            self._index = self._index or ToolRetriever.load_index(self.model)
        except InputError as error:
            self._failure = f"{error}\nTo shortlist with no model, use `{KEYWORDS}` as the model."
            raise InputError(self._failure) from None
        return self._index


_in_rollout: ContextVar[tuple[ToolRetriever | None, bool | None]]
_in_rollout = ContextVar("retriever_and_training", default=(None, None))
_in_use: list[ToolRetriever] = []


def _retriever(model: str | None) -> ToolRetriever:
    # A thread that a rollout starts may not have its context, and still means the run's model.
    current = _in_rollout.get()[0] or next(iter(_in_use[-1:]), ToolRetriever(DEFAULT_RETRIEVER))
    return current.other(str(model)) if model else current


def needed_tools(task: Task) -> set[str]:
    """The tools that the answer calls, or whose argument it asks for."""
    asked_about = (one.tools[0] for one in needed_arguments(task) if len(one.tools) == 1)
    return {call.name for call in calls_in(task.answer) or ()}.union(map(tool_name, asked_about))


def recall(task: Task, shown: Iterable[Tool]) -> float:
    """The share of a task's needed tools that are among these. It must need at least one."""
    needed = needed_tools(task)
    return len(needed.intersection(map(tool_name, shown))) / len(needed)


def query_of(messages: Messages, *, newest: bool = False) -> str:
    """The user's messages, and with `newest` the last one, whoever it is from.

    They go latest first, since an embedding model reads only the beginning of a long text.
    """
    plain = [as_message(message) for message in messages if not isinstance(message, Reply)]
    kept = [m for m in plain if m["role"] == "user" or (newest and m is plain[-1])]
    return "\n".join(message["content"] for message in reversed(kept))


def text_of(tool: Tool) -> str:
    function = tool["function"]
    arguments = (function.get("parameters") or {}).get("properties") or {}
    return " ".join([_spaced(function["name"]), str(function.get("description") or ""), *arguments])


class _Keywords:
    def scores(self, query: str, tools: tuple[str, ...]) -> list[float]:
        """A tool scores by the rarity of the words that it shares, and less if it has many."""
        request, catalogue = _words(query), list(map(_words, tools))
        counts = Counter(word for words in catalogue for word in words & request)
        return [
            math.fsum(math.log1p(len(tools) / counts[word]) for word in words & request)
            / math.log(len(words) + math.e)
            for words in catalogue
        ]


def _standardised(scores: Sequence[float]) -> np.ndarray:
    values = np.array(scores)
    return np.asarray((values - values.mean()) / (values.std() or 1))


@lru_cache(maxsize=16384)
def _words(text: str) -> frozenset[str]:
    words = re.findall(r"[^\W_]+", _spaced(text).lower())
    return frozenset(word.removesuffix("s") for word in words)


@lru_cache(maxsize=16384)
def _spaced(text: str) -> str:
    """A tokenizer that ignores case would not find the words of `getStockPrice`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
