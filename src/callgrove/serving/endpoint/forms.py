"""The one form that every dialect's request and answer is translated to."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from callgrove.chat.constraints.options import OutputOptions
from callgrove.records import Message, Reply, Tool


class Refused(Exception):
    """An error with an HTTP status. Each dialect gives it its own shape."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    model: str
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    strict: Sequence[str] = ()
    """The tools whose calls must fit their schemas."""
    output: OutputOptions = field(default_factory=OutputOptions)
    sampling: Mapping[str, float | None] = field(default_factory=dict)
    """Any of `max_tokens`, `temperature`, `top_p`, `top_k` and `seed`."""
    stop: Sequence[str] = ()
    n: int = 1
    logprobs: bool = False
    template_options: Mapping[str, Any] = field(default_factory=dict)
    sets_effort: bool = False
    """It says how much to write or to think, which the run's own settings decide."""
    notices: Sequence[str] = ()
    """What the user should know, once, of how it is treated."""
    previous: str | None = None
    """The id of an answer whose messages come before these."""
    instructions: str | None = None
    """A system message that a later request does not inherit."""
    keep: bool = False
    """Whether a later request may name this one's answer as `previous`."""


@dataclass(frozen=True)
class Attempt:
    """One sending of a request, and what its client says of whether it was sent before."""

    id: str
    """The id that its answer will have."""
    key: str | None = None
    is_retry: bool | None = None


@dataclass(frozen=True)
class Token:
    spelling: bytes
    logprob: float

    @property
    def text(self) -> str:
        return self.spelling.decode(errors="replace")


@dataclass(frozen=True)
class Answer:
    id: str
    reply: Reply
    prompt_tokens: int
    reply_tokens: int
    cut_off: bool
    stopped_by: str | None = None
    tokens: Sequence[Token] = ()
    """What was sampled before the stop token, if `logprobs` were asked for."""
    others: Sequence["Answer"] = ()
    """With `n` over 1, the further samples."""

    @property
    def choices(self) -> list["Answer"]:
        return [self, *self.others]


class AnswerStream:
    """An answer while it is being sampled."""

    def __init__(self, id: str, answering: Callable[..., Coroutine[Any, Any, Answer]]) -> None:
        """`answering` may give its `on_text` the beginning of the content, piece by piece."""
        self.id = id
        self._unread, self._news = "", asyncio.Event()
        self._job = asyncio.create_task(answering(on_text=self._hear))
        self._job.add_done_callback(lambda _: self._news.set())
        self.cancel = self._job.cancel

    async def begun(self) -> None:
        """Wait for the first text, since a failure before that can still have an HTTP status."""
        await self._news.wait()
        if self._job.done():
            self._job.result()

    @property
    def known(self) -> Answer | None:
        return self._job.result() if self._job.done() else None

    @property
    def answer(self) -> Answer:
        """The whole answer, once `pieces` has ended."""
        return self._job.result()

    async def pieces(self) -> AsyncIterator[str]:
        """Yield the reply's content as it is sampled."""
        sent = 0
        while not self._job.done():
            self._news.clear()
            if piece := self._unread:
                self._unread, sent = "", sent + len(piece)
                yield piece
            await self._news.wait()
        if rest := self.answer.reply.content[sent:]:
            yield rest

    def _hear(self, piece: str) -> None:
        self._unread += piece
        self._news.set()
