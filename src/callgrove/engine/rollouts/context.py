"""The context of one episode: it renders each call, samples it and records it as a turn."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from callgrove.chat import given
from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.constraints.plans import ReplyPlan
from callgrove.chat.history import History
from callgrove.chat.replies import Ids, shared_length
from callgrove.chat.tools import as_tool
from callgrove.engine.rollouts.guides import GUIDE, Guide
from callgrove.engine.rollouts.requests import (
    SamplingParams,
    as_reply_message,
    check_characters,
    check_length,
)
from callgrove.engine.rollouts.runtime import Endpoint, EpisodeRuntime
from callgrove.engine.rollouts.stop_strings import TextStreamer, cut_at_stop
from callgrove.engine.rollouts.transcripts import Transcripts
from callgrove.errors import ContextFull, InputError, check_policy
from callgrove.protocols import Completion, Request
from callgrove.records import MAIN, Episode, GivenReply, Message, Reply, Reward, Tool, Turn
from callgrove.util.deadlines import Clock
from callgrove.util.secrets import new_key

_DEFAULT_CONTEXT = 2**15
"""The context length that is assumed for a model that states none."""


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def _experts_kept(sampled: Completion, kept: Completion) -> Any:
    """A stop string or a forced ending may have taken the place of the last ids."""
    if sampled.experts is None:
        return None
    changed = len(sampled.ids) - 1 - shared_length(sampled.ids[:-1], kept.ids[:-1])
    return sampled.experts[: len(sampled.experts) - changed]


class EpisodeContext:
    def __init__(
        self,
        runtime: EpisodeRuntime,
        *,
        training: bool,
        seed: int,
        sample: int | None,
        clock: Clock,
        judge: Callable[[Episode], Awaitable[Episode]] | None = None,
        guide: Guide | None = None,
    ) -> None:
        """`sample` is the episode's number in its group, or None for the greedy baseline."""
        self.training = training
        self.seed = seed
        self.sampler_error: Exception | None = None
        """A failure of the sampler ends the run, even if the rollout catches it."""
        self.policies = tuple(runtime.chats)
        self.asked_for_score = False
        self._runtime, self._config, self._sample = runtime, runtime.config, sample
        self._clock, self._judge, self._guide = clock, judge, guide
        self._turns: dict[int, Turn] = {}
        self._transcripts = Transcripts()
        self._histories: dict[Hashable, History] = defaultdict(History)
        """Each policy and role has a conversation of its own, under each form of its template."""
        self._calls = 0
        self._ended: str | None = None
        self._loop, self._key = clock.over.get_loop(), new_key()
        self._endpoint: Endpoint | None = None

    @property
    def turns(self) -> tuple[Turn, ...]:
        return tuple(self._turns[index] for index in sorted(self._turns))

    @property
    def ended(self) -> str | None:
        return self._ended

    @property
    def guiding(self) -> bool:
        if self._guide:
            self._guide.has_solver = True
        return self._sample == GUIDE

    @property
    def base_url(self) -> str:
        return self._runtime.endpoint.base_url(self._loop)

    @property
    def api_key(self) -> str:
        self._endpoint = self._runtime.endpoint  # The episode may end while this is being made.
        if not self._clock.over.done():
            self._endpoint.open_episode(self._key, self)
        return self._key

    def close(self) -> None:
        if self._endpoint:
            self._endpoint.close_episode(self._key)

    def episode(self, name: str, error: str | None) -> Episode:
        episode = Episode(name, self.turns, error=error, ended=self._ended)
        if not episode.turns:
            return episode
        prompt, transcript = self._transcripts.texts(episode.last_turn)
        return replace(episode, prompt_text=prompt, transcript=transcript)

    async def chat(
        self,
        messages: Sequence[Message | Reply],
        tools: Sequence[Tool] = (),
        *,
        policy: str = MAIN,
        role: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: Sequence[str] = (),
        reply: GivenReply | None = None,
        tool_choice: str | Sequence[str] | None = None,
        response_format: Mapping[str, Any] | None = None,
        prefill: str = "",
        thinking_budget: int | None = None,
    ) -> Reply:
        output = OutputOptions(tool_choice, response_format, prefill, thinking_budget)
        params = SamplingParams(max_tokens, temperature, top_p, top_k, stop, output, reply=reply)
        return (await self.sample(messages, tools, policy, role, params))[0].reply

    async def sample(
        self,
        messages: Sequence[Message | Reply],
        tools: Sequence[Tool],
        policy: str,
        role: str | None,
        params: SamplingParams,
        on_text: Callable[[str], None] | None = None,
    ) -> tuple[Turn, str | None]:
        """Render, sample and record one turn. Also gives the stop string that ended it, if any."""
        template, context_length = self._runtime.chats[check_policy(policy, self.policies)]
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("ctx.chat takes a list of messages, each with a role and content.")
        template = template.with_options(params.template_options)
        history = self._histories[policy, role, template]
        shown = history.read(template, messages)
        offered = tuple(map(as_tool, tools or ()))
        params = self._resolved(params, policy)
        played = self._given_reply(params, policy, offered)
        try:
            check_characters(history.characters, context_length)
            prompt = history.render(template, offered)
            latest_first = (self._turns[index] for index in sorted(self._turns, reverse=True))
            own_turns = (turn for turn in latest_first if turn.policy == policy)
            splice = self._transcripts.splice(template, own_turns, shown, prompt)
            plan = ReplyPlan(template, prompt, params.output)
            index, request = self._request(policy, splice.ids + plan.lead, params)
            request = replace(request, images=history.images, constraint=plan.constraint)
            if self.training and self._config.replay_routing and policy in self._config.trained:
                known = len(splice.ids) - len(splice.added_ids)
                request = replace(request, experts_from=max(0, known - 1))
            on_text = on_text if on_text and plan.can_stream() else None
            if params.stop or on_text:
                listener = TextStreamer(template.decode, params.stop, on_text)
                request = replace(request, listener=listener)
            if played:
                completion = await self._play(played, shown, plan, request)
            else:
                completion = await self._generate(request)
        except ContextFull:  # A server raises it too, if its cache is smaller than the context.
            self.end("context")
            raise

        stopped_by, sampled = None, completion
        if params.stop:
            completion, stopped_by = cut_at_stop(completion, params.stop, template.decode)
        completion = plan.finished(completion, request.max_tokens)
        reply = plan.read(completion, stopped_by)
        if self._ended == "context":  # The rollout caught that, and went on with less.
            self._ended = None
        parent, added = splice.parent, splice.added_ids + plan.lead
        splice = replace(splice, ids=splice.ids + plan.lead)
        self._transcripts.add(template, index, splice, shown, prompt, plan.lead + completion.ids)
        self._turns[index] = Turn(
            added_ids=added,
            sampled_ids=completion.ids,
            logprobs=completion.logprobs,
            versions=completion.versions,
            temperature=request.temperature,
            constraint=plan.constraint,
            prefill=params.output.prefill or None,
            finish_reason=completion.finish_reason,
            reply=reply,
            added_messages=splice.added_messages,
            tools=parent.tools if parent and parent.tools == offered else offered,
            images=request.images,
            parent=parent,
            index=index,
            policy=policy,
            frozen=policy not in self._config.trained,
            given=played is not None,
            experts=_experts_kept(sampled, completion),
            role=role,
        )
        return self._turns[index], stopped_by

    def reward(self, reply: Reply, value: float, state: str | None = None) -> None:
        turn = self._turn_of(reply, "reward")
        if not math.isfinite(value):
            raise InputError(f"ctx.reward takes a finite number, but got {value}.")
        total, state = (turn.reward or 0.0) + float(value), turn.state if state is None else state
        self._turns[turn.index] = replace(turn, reward=total, state=state)

    def end(self, reason: str) -> None:
        self._ended = str(reason)

    async def score(self, reply: Reply) -> Reward:
        turn = replace(self._turn_of(reply, "score"), reward=None)
        prompt, transcript = self._transcripts.texts(turn)
        assert self._judge
        self.asked_for_score = True
        scored = await self._judge(Episode("", (turn,), prompt_text=prompt, transcript=transcript))
        if scored.reward is None:
            raise InputError(scored.error)
        return replace(scored.reward, per_token=())

    async def resource(self, make: Callable[..., Any], *arguments: Hashable) -> Any:
        return await self._runtime.resources.get(make, *arguments)

    def forget(self, turn: Turn) -> bool:
        """Drop a turn, unless a later one continues it. Gives whether it was dropped."""
        if any(other.parent and other.parent.index == turn.index for other in self.turns):
            return False
        del self._turns[turn.index]
        return True

    def _turn_of(self, reply: Reply, method: str) -> Turn:
        turn = next((turn for turn in reversed(self._turns.values()) if turn.reply is reply), None)
        if turn is None:
            raise InputError(f"ctx.{method} takes a reply from this ctx.chat.")
        return turn

    def _next_call(self) -> int:
        if self._clock.over.done():
            raise InputError("This episode is over, so its ctx cannot call the model.")
        if self._calls == self._config.limits.turns:
            self.end("turns")
            raise InputError(
                f"The rollout called the model more than limits.turns={self._calls} times. "
                "End it sooner, or raise the limit."
            )
        self._calls += 1
        return self._calls - 1

    def _resolved(self, params: SamplingParams, policy: str) -> SamplingParams:
        trained, warn = self.training and policy in self._config.trained, self._runtime.warn
        return params.resolved(self._config, training=self.training, trained=trained, warn=warn)

    def _request(self, policy: str, ids: Ids, params: SamplingParams) -> tuple[int, Request]:
        """Count a call whose prompt fits. Gives its index in the episode, and its request."""
        template, context_length = self._runtime.chats[policy]
        max_tokens, temperature = params.max_tokens or 1, params.temperature or 0.0
        if params.fit_context or self._config.sampling.fit_context:
            max_tokens = max(1, min(max_tokens, (context_length or _DEFAULT_CONTEXT) - len(ids)))
        check_length(len(ids), max_tokens, self._config, context_length)
        temperature = 0.0 if self._sample is None else temperature
        index = self._next_call()
        own = (self.seed, self._sample, index) if params.seed is None else (params.seed,)
        sampling = temperature, derive_seed(*own), template.stop_ids, params.top_p, params.top_k
        return index, Request(ids, max_tokens, *sampling, group=self.seed, policy=policy)

    def _given_reply(
        self, params: SamplingParams, policy: str, tools: Sequence[Tool]
    ) -> Message | None:
        guide = self._guide if self._sample == GUIDE and policy == MAIN else None
        if params.reply is not None:
            message = as_reply_message(params.reply)
            if guide:
                guide.note_given()
            # An evaluation must measure the model, whatever the rollout offers it.
            return message if self.training or policy not in self._config.trained else None
        return guide.next_reply(tools, params.output) if guide else None

    async def _play(
        self, reply: Message, shown: Sequence[Message], plan: ReplyPlan, request: Request
    ) -> Completion:
        """The model's own thinking, which joins the prompt, and the given reply after it."""
        (template, context_length), own = self._runtime.chats[request.policy], Ids()
        thinks = (self._guide and self._guide.thinks) or given.may_think(template, plan.prompt)
        if thinks and not given.has_thinking(reply):
            listener = TextStreamer(template.decode, given.END_OF_THINKING, None)
            own = (await self._generate(replace(request, listener=listener))).ids
        prompt_length = len(request.prompt_ids) - len(plan.lead)
        ids = plan.play(*given.spell_given(template, shown, plan.prompt, reply, plan.lead + own))
        if len(ids) > request.max_tokens:
            raise InputError(
                f"A given reply has {len(ids)} tokens, so the model could not write it within "
                f"max_tokens={request.max_tokens}. Raise sampling.max_tokens."
            )
        if context_length and prompt_length + len(plan.lead + ids) > context_length:
            raise ContextFull("A given reply does not fit the context after the model's thinking.")
        return Completion(ids, (), (), "stop")

    async def _generate(self, request: Request) -> Completion:
        with self._clock.stopped():  # Waiting in the sampler's queue is not the episode's fault.
            try:
                return await self._runtime.sampler.generate(request)
            except Exception as error:
                if not isinstance(error, ContextFull):
                    self.sampler_error = error
                raise
