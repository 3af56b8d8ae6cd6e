"""An agent's requests as the turns of one episode.

The history that it sends back is turned into our own replies again, whose ids are then reused.
"""

import asyncio
import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from callgrove.chat.messages import as_call
from callgrove.chat.parsing import split_thinking
from callgrove.chat.schemas import misfit
from callgrove.chat.tools import parameters_of
from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.engine.rollouts.requests import SamplingParams
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.envs.memory import Messages
from callgrove.errors import suggest
from callgrove.records import MAIN, Message, Reply, Turn, images_in
from callgrove.serving.endpoint.forms import Answer, Attempt, ChatRequest, Refused

MAX_RESPONSES = 1024
MAX_CHARACTERS = 2**27


class StoredResponses:
    """The conversations that `previous_response_id` can name. The oldest are dropped."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[Messages, int]] = OrderedDict()
        self._characters = 0

    def get(self, id: str | None) -> Messages:
        if id and id not in self._kept:
            advice = "Send the whole conversation."
            raise Refused(
                400, f"That response is not kept. {advice}", "previous_response_not_found"
            )
        return self._kept[id][0] if id else ()

    def add(self, id: str, messages: Messages) -> None:
        media = images_in(message for message in messages if not isinstance(message, Reply))
        self._kept[id] = messages, len(repr(messages)) + sum(len(one.data) for one in media)
        self._characters += self._kept[id][1]
        while len(self._kept) > MAX_RESPONSES or self._characters > MAX_CHARACTERS:
            self._characters -= self._kept.popitem(last=False)[1][1]

    def add_alias(self, id: str, known: str) -> None:
        if known in self._kept:
            self.add(id, self._kept[known][0])


class ReplyMatcher:
    """Recognises an episode's replies, though clients change spacing, JSON, ids and thinking."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self._by_length: dict[int, list[tuple[list[Message | Reply], Reply]]] = defaultdict(list)
        """Each reply with the history that it answered, keyed by the length of that history."""

    def add(self, history: Messages, reply: Reply) -> None:
        self._replies.append(reply)
        self._by_length[len(history)].append((list(history), reply))

    def restored(self, messages: Sequence[Message]) -> Messages:
        history: list[Message | Reply] = []
        ids: dict[object, str | None] = {}
        for message in messages:
            if message["role"] == "assistant" and (reply := self._find(message, history)):
                theirs = (call.get("id") for call in message.get("tool_calls", ()))
                ids = {id: call.id for id, call in zip(theirs, reply.tool_calls, strict=True) if id}
                history.append(reply)
            elif message.get("tool_call_id") in ids:
                history.append({**message, "tool_call_id": ids[message["tool_call_id"]]})
            else:
                history.append(message)
        return history

    def _find(self, message: Message, history: list[Message | Reply]) -> Reply | None:
        calls, words = list(map(as_call, message.get("tool_calls", ()))), message["content"].split()

        def is_alike(reply: Reply) -> bool:
            return reply.tool_calls == calls and reply.content.split() == words

        # The same call may have been made twice, in other tokens.
        for asked, reply in reversed(self._by_length.get(len(history), ())):
            if is_alike(reply) and asked == history:
                return reply
        return next(filter(is_alike, reversed(self._replies)), None)


class Conversation:
    def __init__(
        self, ctx: EpisodeContext, runtime: EpisodeRuntime, responses: StoredResponses | None = None
    ) -> None:
        """With `responses`, it is one request to a plain server, whose sampling parameters hold."""
        self.models = ctx.policies
        self._ctx, self._runtime, self._serving = ctx, runtime, responses is not None
        self._responses, self._replies = responses or StoredResponses(), ReplyMatcher()
        self._sent: dict[bytes, asyncio.Task[tuple[Turn, Answer]]] = {}
        self._jobs: list[asyncio.Task[Any]] = []

    async def answer(
        self, request: ChatRequest, attempt: Attempt, on_text: Callable[[str], None] | None = None
    ) -> Answer:
        """Sample a reply. A retry gets the first reply again, or takes its place in the episode."""
        content = hashlib.sha256(repr((request, attempt.key)).encode()).digest()
        earlier = self._sent.get(content)
        if earlier and (attempt.is_retry or attempt.key):
            await asyncio.wait([earlier])
            if _succeeded(earlier):
                answer = earlier.result()[1]
                self._responses.add_alias(attempt.id, answer.id)
                return replace(answer, id=attempt.id)
        replaces = earlier and attempt.is_retry is None and self._is_newest(earlier)
        self._jobs.append(job := asyncio.create_task(self._sample(request, attempt.id, on_text)))
        self._sent[content] = job
        try:
            await asyncio.wait([job])
        finally:
            job.cancel()
        if job.cancelled():
            raise Refused(410, "The episode has ended.")
        answer = job.result()[1]
        if earlier and replaces and self._ctx.forget(earlier.result()[0]):
            self._runtime.warn(
                "An agent repeated a request without saying whether that is a retry, so only the "
                "last reply is kept. To keep each, send a new Idempotency-Key header with each."
            )
        return answer

    def refused(self, message: str) -> None:
        """Show that a request got an error, since an agent may hide that."""
        if not self._serving:
            self._runtime.warn(f"An agent's request was refused. {message}")

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _is_newest(self, job: asyncio.Task[Any]) -> bool:
        return job is self._jobs[-1] and _succeeded(job)

    async def _sample(
        self, request: ChatRequest, id: str, on_text: Callable[[str], None] | None
    ) -> tuple[Turn, Answer]:
        policy = self._policy(request.model)
        earlier = self._responses.get(request.previous)
        history = [*earlier, *self._replies.restored(request.messages)]
        params, shown, tools = self._sampling_params(request, policy), history, request.tools
        if request.instructions:
            shown = [{"role": "system", "content": request.instructions}, *history]
        turn, stopped_by = await self._ctx.sample(shown, tools, policy, None, params, on_text)
        reply = _deliverable(turn.reply, request)
        self._replies.add(history, reply)
        if request.keep:
            self._responses.add(id, [*history, reply])
        if prefill := request.output.prefill.lstrip():  # A client is sent only what follows it.
            begun = prefill if reply.content.startswith(prefill) else prefill.rstrip()
            reply = replace(reply, content=reply.content.removeprefix(begun))
        counts = len(turn.prompt_ids), len(turn.sampled_ids)
        return turn, Answer(id, reply, *counts, turn.finish_reason == "length", stopped_by)

    def _policy(self, model: str) -> str:
        """An agent that is unchanged still names the model that it was written for."""
        if model in self.models:
            return model
        if len(self.models) == 1:
            return MAIN
        hint = suggest(model[:100], self.models)
        raise Refused(404, f"`model` must name one of the policies. {hint}", "model_not_found")

    def _sampling_params(self, request: ChatRequest, policy: str) -> SamplingParams:
        config = self._runtime.config
        wanted: Any = {key: value for key, value in request.sampling.items() if value is not None}
        if request.brevity:  # The OpenAI Agents SDK asks by default, so it cannot be refused.
            self._runtime.warn(
                "An agent asks for low verbosity or reasoning effort. Here sampling.max_tokens and "
                "chat.options, such as enable_thinking=false, decide that."
            )
        if self._serving:  # It is no evaluation, which would be greedy by default.
            wanted.setdefault("temperature", config.sampling.temperature)
            return SamplingParams(
                **wanted, stop=request.stop, output=request.output, fit_context=True
            )
        limit = config.sampling.max_tokens
        used = wanted | {"max_tokens": min(wanted.get("max_tokens", limit), limit)}
        if self._ctx.training and policy in config.trained:
            own = {"temperature": config.sampling.temperature, "top_p": 1.0, "top_k": 0}
            used |= own | {"seed": None}
        if any(used[key] != value for key, value in wanted.items()):
            self._runtime.warn(
                "The run's sampling settings override the agent's: sampling.max_tokens bounds each "
                "reply, and a trained one has sampling.temperature, with no top_p, top_k or seed."
            )
        return SamplingParams(**used, stop=request.stop, output=request.output)


def _succeeded(job: asyncio.Task[Any]) -> bool:
    return job.done() and not job.cancelled() and not job.exception()


def _deliverable(reply: Reply, request: ChatRequest) -> Reply:
    """Agents crash on a call that the API rules out, so such a reply reaches them as text."""
    calls: Sequence[Any] = reply.tool_calls[: 1 if request.output.one_call else None]
    for call in calls:
        schema = parameters_of(request.tools, call.name)
        if not schema or (call.name in request.strict and misfit(call.arguments, schema)):
            text = split_thinking(reply.text, "<think>" if reply.reasoning else None)[1]
            return replace(reply, tool_calls=[], content=(text or "").strip())
    return replace(reply, tool_calls=list(calls))
