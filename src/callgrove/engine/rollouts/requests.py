"""A model call's sampling parameters, and the checks that its prompt fits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.messages import as_call, as_message, assistant_message
from callgrove.config import Config
from callgrove.data.matching import AcceptedCall
from callgrove.errors import ContextFull, InputError
from callgrove.records import GivenReply, Message, Reply
from callgrove.util.values import brief

_SHORTER = "Show fewer tools (rollout=shortlist rollout.k=8), shorten the messages"
_LONGEST_TOKEN = 64
_MIN_TEMPERATURE = 1e-3
"""Logits divided by less would overflow."""


@dataclass(frozen=True)
class SamplingParams:
    """What a caller asks of one reply. None leaves a value to the run's settings."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float = 1.0
    top_k: int = 0
    stop: Sequence[str] = ()
    output: OutputOptions = field(default_factory=OutputOptions)
    seed: int | None = None
    fit_context: bool = False
    """Lower `max_tokens` to what the context leaves, in place of refusing."""
    reply: GivenReply | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)

    def resolved(
        self, config: Config, *, training: bool, trained: bool, warn: Callable[[str], None]
    ) -> "SamplingParams":
        """Fill in defaults and check ranges. A `trained` reply gets no top-p or top-k."""
        default = config.sampling.temperature
        if not training and (config.eval.samples == 1 or config.eval.temperature):
            default = config.eval.temperature or 0.0
        temperature = default if self.temperature is None else self.temperature
        max_tokens = config.sampling.max_tokens if self.max_tokens is None else self.max_tokens
        top_p, top_k = self.top_p, self.top_k
        whole = isinstance(max_tokens, int) and isinstance(top_k, int)
        if not (whole and max_tokens >= 1 and top_k >= 0 and temperature >= 0 and 0 < top_p <= 1):
            raise InputError(
                "ctx.chat needs whole numbers max_tokens >= 1 and top_k >= 0, temperature >= 0 and "
                f"0 < top_p <= 1, but got {max_tokens=}, {top_k=}, {temperature=}, {top_p=}."
            )
        temperature = temperature if temperature >= _MIN_TEMPERATURE else 0.0
        if trained and (temperature == 0 or top_p < 1 or top_k):
            warn(
                "Training samples from the whole distribution, as the learner assumes, so the "
                "rollout's top_p, top_k or temperature of 0 applies in evaluation only."
            )
            temperature, top_p, top_k = temperature or default, 1.0, 0
        stop = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        if top_p < 1e-6:  # It would round to no token at all.
            top_p, top_k = 1.0, 1
        self.output.check_stop(stop)
        return replace(
            self,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            stop=stop,
        )


def check_characters(count: int, context_length: int | None) -> None:
    """Refuse a prompt that is far too long, before tokenising it takes a long time."""
    if context_length and count > _LONGEST_TOKEN * context_length:
        raise ContextFull(
            f"The prompt has {count} characters, far over the model's context of {context_length} "
            f"tokens. {_SHORTER}."
        )


def check_length(prompt: int, reply: int, config: Config, context_length: int | None) -> None:
    """Refuse a prompt that is too long. Nothing is ever cut."""
    limit = config.sampling.max_prompt_tokens
    if limit is not None and prompt > limit:
        raise ContextFull(
            f"The prompt has {prompt} tokens, over sampling.max_prompt_tokens={limit}. "
            f"{_SHORTER}, or raise the limit."
        )
    if context_length is not None and prompt + reply > context_length:
        raise ContextFull(
            f"The prompt has {prompt} tokens, so a reply of {reply} does not fit the model's "
            f"context of {context_length}. {_SHORTER}, or lower sampling.max_tokens."
        )


def as_reply_message(given: GivenReply) -> Message:
    if isinstance(given, str):
        return assistant_message(given)
    if isinstance(given, Reply):
        return assistant_message(given.content, given.tool_calls, given.reasoning)
    if isinstance(given, Mapping) and "name" not in given:
        message = as_message({"role": "assistant", **given})
        if message["role"] != "assistant":
            raise InputError(f"ctx.chat's `reply` is the model's, not a {message['role']}'s.")
        return message
    listed = given if isinstance(given, list | tuple) else [given]
    try:
        calls = [one.first() if isinstance(one, AcceptedCall) else as_call(one) for one in listed]
    except InputError:
        calls = []
    if not calls:
        raise InputError(
            "ctx.chat's `reply` takes text, one or more calls, a Reply or an assistant's message, "
            f"but got {brief(given)}. To make no call, give the words to say."
        )
    return assistant_message("", calls)
