"""An agent's requests as the turns of one episode.

The history that it sends back is turned into our own replies again, whose ids are then reused.
"""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from callgrove.chat.abilities import QUESTION
from callgrove.chat.constraints.frames import thinking_marks
from callgrove.chat.constraints.plans import spellings
from callgrove.chat.parsing import split_thinking
from callgrove.chat.schemas import misfit
from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import parameters_of
from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.engine.rollouts.requests import SamplingParams, check_characters
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.envs.memory import Messages
from callgrove.errors import suggest
from callgrove.records import MAIN, Reply, Turn
from callgrove.serving.endpoint.forms import Answer, Attempt, ChatRequest, Refused, Token
from callgrove.serving.endpoint.recall import ReplyMatcher, StoredResponses
from callgrove.util.threads import all_of


class Conversation:
    def __init__(
        self, ctx: EpisodeContext, runtime: EpisodeRuntime, responses: StoredResponses | None = None
    ) -> None:
        """With `responses`, it is one request to a plain server, whose sampling parameters hold."""
        self.models = ctx.policies
        self._ctx, self._runtime, self._serving = ctx, runtime, responses is not None
        self._responses, self._replies = responses or StoredResponses(), ReplyMatcher()
        self._sent: dict[bytes, asyncio.Task[tuple[list[Turn], Answer]]] = {}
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
        replaced = earlier.result()[0] if earlier and replaces else []
        if [turn for turn in replaced if self._ctx.forget(turn)]:
            self._runtime.warn(
                "An agent repeated a request without saying whether that is a retry, so only the "
                "last reply is kept. To keep each, send a new Idempotency-Key header with each."
            )
        return answer

    def count(self, request: ChatRequest) -> int:
        """How many tokens the request's prompt has. Nothing is sampled or recorded."""
        policy = self._policy(request.model)
        if not (template := self._template(request, policy)):
            raise Refused(400, "Tokens cannot be counted for a model behind an API.")
        messages = list(map(template.message, _shown(request, self._history(request))))
        characters = sum(len(message["content"]) for message in messages)
        check_characters(characters, self._runtime.chats[policy][1])
        return len(template.render(messages, request.tools).ids)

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
    ) -> tuple[list[Turn], Answer]:
        policy, history = self._policy(request.model), self._history(request)
        template = self._template(request, policy)
        params = self._sampling_params(self._fitted(request, template), policy)
        on_text = on_text if request.n == 1 else None

        async def choice(number: int) -> tuple[Turn, Answer]:
            own = params if params.seed is None else replace(params, seed=params.seed + number)
            asked = _shown(request, history), request.tools, policy, None, own, on_text
            turn, stopped_by = await self._ctx.sample(*asked)
            reply = self._delivered(turn, request, history, id)
            counts = len(turn.prompt_ids), len(turn.sampled_ids)
            tokens = _tokens(turn, template) if request.logprobs else ()
            cut_off = turn.finish_reason == "length"
            return turn, Answer(id, reply, *counts, cut_off, stopped_by, tokens)

        turns, (first, *others) = zip(*await all_of(map(choice, range(request.n))), strict=True)
        return list(turns), replace(first, others=others)

    def _history(self, request: ChatRequest) -> Messages:
        return [*self._responses.get(request.previous), *self._replies.restored(request.messages)]

    def _template(self, request: ChatRequest, policy: str) -> ChatTemplate | None:
        """A model behind an API has none."""
        template = self._runtime.chats[policy][0]
        return template and template.with_options(request.template_options)

    def _fitted(self, request: ChatRequest, template: ChatTemplate | None) -> ChatRequest:
        """Report what has no effect on this model. Any budget holds for one that does not think."""
        for notice in request.notices:
            self._runtime.warn(notice)
        if request.sets_effort:
            self._runtime.warn(
                "An agent sets a verbosity or a reasoning effort. Here sampling.max_tokens and "
                "chat.options, such as enable_thinking=false, decide those."
            )
        if template is None:
            return request
        for key in request.template_options.keys() - template.option_names:
            self._runtime.warn(f"`chat_template_kwargs.{key:.100}` has no effect on this model.")
        if request.output.thinking_budget is None or _thinks(template):
            return request
        self._runtime.warn("An agent sets a thinking budget, and this model does not think.")
        return replace(request, output=replace(request.output, thinking_budget=None))

    def _delivered(self, turn: Turn, request: ChatRequest, history: Messages, id: str) -> Reply:
        """The reply as the client gets it, which is noted so as to be known again."""
        reply = _deliverable(turn.reply, request)
        self._replies.add(history, reply)
        if request.keep:
            self._responses.add(id, [*history, reply])
        if prefill := request.output.prefill.lstrip():  # A client is sent only what follows it.
            begun = prefill if reply.content.startswith(prefill) else prefill.rstrip()
            reply = replace(reply, content=reply.content.removeprefix(begun))
        return reply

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
        params = SamplingParams(
            stop=request.stop, output=request.output, template_options=request.template_options
        )
        if self._serving:  # It is no evaluation, which would be greedy by default.
            wanted.setdefault("temperature", config.sampling.temperature)
            return replace(params, **wanted, fit_context=True)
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
        return replace(params, **used)


def _shown(request: ChatRequest, history: Messages) -> Messages:
    system = [{"role": "system", "content": request.instructions}] if request.instructions else []
    return [*system, *history]


@lru_cache(16)
def _thinks(template: ChatTemplate) -> bool:
    return thinking_marks(template, template.render([QUESTION], ())) is not None


def _tokens(turn: Turn, template: ChatTemplate | None) -> list[Token]:
    if template is None or not turn.logprobs:
        raise Refused(
            400, "An API gives no `logprobs`, and nor does a server under top_p or top_k."
        )
    ids = turn.sampled_ids
    said = ids[:-1] if ids[-1] in template.stop_ids else ids
    return list(map(Token, spellings(template, said), turn.logprobs))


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
