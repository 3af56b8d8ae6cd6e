"""The context of one episode: it renders each call, samples it and records it as a turn."""

import hashlib
import logging
import math
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from callgrove.chat.replies import Prompt
from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import as_tool
from callgrove.config import Config
from callgrove.errors import ContextFull, InputError, check_policy
from callgrove.protocols import Generator, Request
from callgrove.records import MAIN, Episode, Message, Reply, Reward, Tool, Turn
from callgrove.rollouts.clock import Clock
from callgrove.rollouts.resources import Resources

_log = logging.getLogger(__name__)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


@dataclass(frozen=True)
class Stage:
    """What all the episodes of a process share."""

    sampler: Generator
    chats: Mapping[str, tuple[ChatTemplate, int | None]]
    """Each policy's template and context length."""
    config: Config
    resources: Resources = field(default_factory=Resources)
    warn: Callable[[str], None] = field(default_factory=lambda: cache(partial(_log.warning, "%s")))


def check_length(prompt: int, reply: int, config: Config, context_length: int | None) -> None:
    """Refuse a prompt that is too long. Nothing is ever cut."""
    limit = config.sampling.max_prompt_tokens
    shorter = "Show fewer tools (rollout=shortlist rollout.k=8), shorten the messages"
    if limit is not None and prompt > limit:
        raise ContextFull(
            f"The prompt has {prompt} tokens, over sampling.max_prompt_tokens={limit}. "
            f"{shorter}, or raise the limit."
        )
    if context_length is not None and prompt + reply > context_length:
        raise ContextFull(
            f"The prompt has {prompt} tokens, so a reply of {reply} does not fit the model's "
            f"context of {context_length}. {shorter}, or lower sampling.max_tokens."
        )


class EpisodeContext:
    def __init__(
        self,
        stage: Stage,
        *,
        training: bool,
        seed: int,
        sample: int | None,
        clock: Clock,
        judge: Callable[[Episode], Awaitable[Episode]],
    ) -> None:
        """A `sample` of None is the group's greedy baseline."""
        self.training = training
        self.seed = seed
        self.fault: Exception | None = None
        """The sampler's failure, which is the run's and not the episode's."""
        self.policies = tuple(stage.chats)
        self._stage, self._config, self._sample = stage, stage.config, sample
        self._clock, self._judge = clock, judge
        self._turns: dict[int, Turn] = {}
        self._texts: dict[int, tuple[str, str]] = {}
        self._calls = 0
        self._ended: str | None = None

    @property
    def turns(self) -> tuple[Turn, ...]:
        return tuple(self._turns[index] for index in sorted(self._turns))

    def episode(self, name: str, error: str | None) -> Episode:
        prompt, transcript = self._texts[max(self._texts)] if self._texts else ("", "")
        return Episode(
            name,
            self.turns,
            error=error,
            ended=self._ended,
            prompt_text=prompt,
            transcript=transcript,
        )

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
    ) -> Reply:
        template, _ = self._stage.chats[check_policy(policy, self.policies)]
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("ctx.chat takes a list of messages, each with a role and content.")
        shown = tuple(map(template.message, messages))
        offered = tuple(map(as_tool, tools or ()))
        prompt = template.render(shown, offered)
        parent, before, added = self._splice(policy, shown, prompt)
        index = self._next_call()
        seed = derive_seed(self.seed, self._sample, index)
        request = self._request(policy, before + added, seed, max_tokens, temperature, top_p, top_k)
        with self._clock.stopped():  # Waiting in the sampler's queue is not the episode's fault.
            try:
                completion = await self._stage.sampler.generate(request)
            except Exception as error:
                self.fault = error
                raise

        reply = template.read(prompt, completion.ids, stopped=completion.finish_reason == "stop")
        if self._ended == "context":  # The rollout caught that, and went on with less.
            self._ended = None
        self._texts[index] = prompt.text, template.decode(request.prompt_ids + completion.ids)
        self._turns[index] = Turn(
            added_ids=added,
            sampled_ids=completion.ids,
            logprobs=completion.logprobs,
            versions=completion.versions,
            temperature=request.temperature,
            finish_reason=completion.finish_reason,
            reply=reply,
            added_messages=shown[len(parent.messages) if parent else 0 :],
            tools=parent.tools if parent and parent.tools == offered else offered,
            parent=parent,
            index=index,
            policy=policy,
            role=role,
        )
        return reply

    def reward(self, reply: Reply, value: float, state: str | None = None) -> None:
        turn = self._turn_of(reply, "reward")
        if not math.isfinite(value):
            raise InputError(f"ctx.reward takes a finite number, but got {value}.")
        self._turns[turn.index] = replace(turn, reward=float(value), state=state)

    def end(self, reason: str) -> None:
        self._ended = str(reason)

    async def score(self, reply: Reply) -> Reward:
        turn = replace(self._turn_of(reply, "score"), reward=None)
        prompt, transcript = self._texts[turn.index]
        judged = await self._judge(Episode("", (turn,), prompt_text=prompt, transcript=transcript))
        if judged.reward is None:
            raise InputError(judged.error)
        return replace(judged.reward, per_token=())

    async def resource(self, make: Callable[..., Any], *arguments: Hashable) -> Any:
        return await self._stage.resources.get(make, *arguments)

    def _turn_of(self, reply: Reply, method: str) -> Turn:
        turn = next((turn for turn in self._turns.values() if turn.reply is reply), None)
        if turn is None:
            raise InputError(f"ctx.{method} takes a reply from this ctx.chat.")
        return turn

    def _next_call(self) -> int:
        if self._clock.over.done():
            raise InputError("This episode is over, so its ctx cannot call the model.")
        if self._calls == self._config.limits.turns:
            raise InputError(
                f"The rollout called the model more than limits.turns={self._calls} times. "
                "End it sooner, or raise the limit."
            )
        self._calls += 1
        return self._calls - 1

    def _splice(
        self, policy: str, messages: tuple[Message, ...], prompt: Prompt
    ) -> tuple[Turn | None, tuple[int, ...], tuple[int, ...]]:
        """The earlier turn that this prompt continues, that turn's stored ids, and the rest."""
        decode, fresh = self._stage.chats[policy][0].decode, prompt.ids
        for turn in (turn for turn in reversed(self.turns) if turn.policy == policy):
            transcript, earlier = self._texts[turn.index][1], turn.messages
            if not prompt.text.startswith(transcript) or messages[: len(earlier)] != earlier:
                continue
            stored = turn.prompt_ids + turn.sampled_ids
            if fresh[: len(stored)] == stored:
                return turn, stored, fresh[len(stored) :]
            # The model spelled its reply in other ids than the tokenizer would.
            ends = range(1, len(fresh) + 1)
            cut = bisect_right(ends, len(transcript), key=lambda end: len(decode(fresh[:end])))
            if decode(fresh[:cut]) == transcript:
                return turn, stored, fresh[cut:]
        return None, (), fresh

    def _request(
        self,
        policy: str,
        ids: tuple[int, ...],
        seed: int,
        max_tokens: int | None,
        temperature: float | None,
        top_p: float,
        top_k: int,
    ) -> Request:
        config, (template, context_length) = self._config, self._stage.chats[policy]
        default = config.sampling.temperature
        if not self.training and (config.eval.samples == 1 or config.eval.temperature):
            default = config.eval.temperature or 0.0
        temperature = default if temperature is None else temperature
        max_tokens = config.sampling.max_tokens if max_tokens is None else max_tokens
        whole = isinstance(max_tokens, int) and isinstance(top_k, int)
        if not (whole and max_tokens >= 1 and top_k >= 0 and temperature >= 0 and 0 < top_p <= 1):
            raise InputError(
                "ctx.chat needs whole numbers max_tokens >= 1 and top_k >= 0, temperature >= 0 and "
                f"0 < top_p <= 1, but got {max_tokens=}, {top_k=}, {temperature=}, {top_p=}."
            )
        if self.training and (temperature == 0 or top_p < 1 or top_k):
            self._stage.warn(
                "Training samples from the whole distribution that the learner scores, so the "
                "rollout's top_p, top_k or temperature of 0 applies in evaluation only."
            )
            temperature, top_p, top_k = temperature or default, 1.0, 0
        temperature = 0.0 if self._sample is None else temperature
        try:
            check_length(len(ids), max_tokens, config, context_length)
        except ContextFull:
            self.end("context")
            raise
        stop_ids = template.stop_ids
        return Request(
            ids, max_tokens, temperature, seed, stop_ids, top_p, top_k, self.seed, policy
        )
