"""One call's prefill and constraint, from what the caller asks to what the turn records."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from llguidance import LLMatcher

from callgrove.chat.constraints.endings import Endings
from callgrove.chat.constraints.frames import thinking_marks
from callgrove.chat.constraints.grammars import Grammar, GrammarWriter
from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.replies import Ids, Prompt, encode
from callgrove.chat.template import ChatTemplate
from callgrove.errors import InputError
from callgrove.protocols import Completion
from callgrove.records import Constraint, Reply
from callgrove.util.values import brief

_NAMES = "tool_choice, response_format or thinking_budget"
_writer = lru_cache(8)(GrammarWriter)


def spellings(template: ChatTemplate, ids: Sequence[int]) -> list[bytes]:
    """Each token's own bytes, of which decoding would lose a space or part of a character."""
    tokens = _writer(template).lexicon.tokens
    return [tokens.decode_bytes([token]) for token in ids]


class ReplyPlan:
    def __init__(self, template: ChatTemplate, prompt: Prompt, options: OutputOptions) -> None:
        self._template, self.prompt, self._options = template, prompt, options
        self.lead: Ids = encode(template.tokenizer, options.prefill) if options.prefill else ()
        """The reply's start, which joins the prompt and so carries no loss."""
        self.constraint: Constraint | None = None
        if template.stop_ids.intersection(self.lead):
            raise InputError(f"The prefill {brief(options.prefill)} holds the end of the reply.")
        if grammar := self._written():
            self._grammar, self._lexicon = grammar, _writer(template).lexicon
            self.constraint = Constraint(grammar.lark, len(self.lead))
            self._start()

    def can_stream(self) -> bool:
        """Whether plain words are sure to be content, and to stay, as soon as they are sampled."""
        # With tools on offer, or thinking that the prompt opens, any text may prove no content.
        if self.prompt.tools or self.lead or self._options.is_structured:
            return False
        return self._template.begins_with_content(self.prompt)

    def play(self, lead: Ids, ids: Ids) -> Ids:
        """Take a given reply, after the thinking that leads up to it. Gives its ids with a loss."""
        whole, start = lead + ids, len(self.lead)
        # The prefill may end inside one of the reply's tokens, or take the place of its thinking.
        if whole[:start] != self.lead:
            decode = self._template.decode
            text = decode(ids).lstrip() if lead else decode(ids)
            rest = encode(self._template.tokenizer, text.removeprefix(decode(self.lead)))
            whole, lead = self.lead + rest, ()
            if decode(whole) != text:
                raise InputError(
                    f"A given reply must begin with the prefill {brief(self._options.prefill)}."
                )
        self.lead = whole[: max(start, len(lead))]
        self.constraint = self.constraint and replace(self.constraint, prefilled=len(self.lead))
        return whole[len(self.lead) :]

    def finished(self, completion: Completion, max_tokens: int) -> Completion:
        """Check a reply against its grammar, and end it if it is of no use when cut off."""
        if self.constraint is None:
            return completion
        if not self.admits(completion.ids):
            cause = " Its schema allows none, or is too complex." if completion.versions else ""
            raise InputError(
                f"A reply does not fit its {_NAMES}.{cause}\n"
                f"It is {brief(self._template.decode(completion.ids))}."
            )
        if completion.finish_reason == "stop" or not self._options.is_structured:
            return completion
        endings = Endings(self._lexicon.tokens, self._grammar)
        if not (found := endings.fitted(self._start(), completion.ids, max_tokens)):
            raise InputError(
                f"No whole {'call' if self._options.requires_call else 'answer'} was found that "
                f"fits in {max_tokens} tokens. Raise max_tokens or sampling.max_tokens, or "
                "simplify any `pattern` in the schema."
            )
        kept, ending = found
        self.constraint = replace(self.constraint, forced_from=kept)
        logprobs = completion.logprobs and completion.logprobs[:kept] + (0.0,) * len(ending)
        versions = completion.versions[:kept] + completion.versions[-1:] * len(ending)
        return Completion((*completion.ids[:kept], *ending), logprobs, versions, "length")

    def admits(self, ids: Sequence[int]) -> bool:
        matcher, stopped = self._start(), ids[-1] in self._template.stop_ids
        fits = matcher.consume_tokens(list(ids[:-1] if stopped else ids))
        return fits and (matcher.is_accepting() or not stopped)

    def read(self, completion: Completion, stopped_by: str | None) -> Reply:
        """The reply, which includes its prefill."""
        template, ids = self._template, completion.ids
        if stopped_by:  # Only the reply is cut. What is trained on is what was sampled.
            text = template.decode(self.lead + ids)
            end = text.find(stopped_by, len(template.decode(self.lead)))
            return template.read_text(self.prompt, text[:end])
        is_ended = self.constraint is not None and self.constraint.forced_from is not None
        stopped = completion.finish_reason == "stop" or is_ended
        return template.read(self.prompt, self.lead + ids, stopped=stopped)

    def _written(self) -> Grammar | None:
        options, tools = self._options, self.prompt.tools
        forbids_calls = options.tool_choice == "none" and tools
        if not (options.is_structured or forbids_calls or options.thinking_budget is not None):
            return None
        thinking = thinking_marks(self._template, self.prompt)
        if options.thinking_budget and not thinking:
            raise InputError(
                "thinking_budget would have no effect, since this model does not think, or its "
                "prompt turns that off. Leave it out, or set chat.options.enable_thinking=true."
            )
        if not (options.is_structured or forbids_calls or thinking):
            return None
        asked = [vars(options) | {"prefill": ""}, tools, thinking]
        return _grammar(self._template, json.dumps(asked, default=dict))

    def _start(self) -> LLMatcher:
        """A matcher that has read the prefill."""
        matcher = self._lexicon.matcher(self._grammar.lark)
        if matcher.is_error():
            cause = " ".join(matcher.get_error().split())
            raise InputError(f"A schema cannot be enforced: {cause:.300}. Simplify it.")
        if not matcher.consume_tokens(list(self.lead)):
            raise InputError(
                f"No reply that fits its {_NAMES} begins with "
                f"{brief(self._template.decode(self.lead))}."
            )
        return matcher


@lru_cache(256)
def _grammar(template: ChatTemplate, asked: str) -> Grammar:
    """The episodes of a group ask the same, and so do the turns of an episode."""
    options, tools, thinking = json.loads(asked)
    return _writer(template).write(OutputOptions(**options), tools, thinking)
