"""Find how a model writes its replies, and read them that way."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from callgrove.chat import parsing, syntaxes
from callgrove.chat.abilities import CALL, MARK, QUESTION, TOOL, Abilities, Render
from callgrove.chat.derived_syntax import derived_syntax
from callgrove.chat.messages import as_call, as_message, assistant_message, call_id
from callgrove.protocols import Parser
from callgrove.records import Reply, Tool

Ids = tuple[int, ...]
_LONGEST_ANCHOR = 16
"""The most ids that a reply's header is taken to have."""


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    text: str
    tools: Sequence[Tool] = ()


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def encode(tokenizer: Any, text: str) -> Ids:
    return tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def shared_length(ours: Ids, theirs: Ids) -> int:
    return sum(1 for _ in takewhile(lambda two: two[0] == two[1], zip(ours, theirs, strict=False)))


def header_end(tokenizer: Any, prompt: Ids, whole: Ids) -> int:
    """The index just past the last control token or line break before the two differ."""
    end, controls = shared_length(prompt, whole), tokenizer.added_tokens_decoder
    while end and not (whole[end - 1] in controls or "\n" in decode(tokenizer, [whole[end - 1]])):
        end -= 1
    return end


class ReplyReader:
    """Uses the user's parser, or else the tokenizer's response template, or else a syntax.

    That is one of ours, or else is derived from the chat template.
    """

    def __init__(self, tokenizer: Any, render: Render, can: Abilities, parser: Parser) -> None:
        self._tokenizer = tokenizer
        self._parser = None if parser is parsing.auto else parser
        asked = render([QUESTION], [TOOL], True)
        answered = render([QUESTION, assistant_message("", [CALL])], [TOOL], False)
        called = self._after(asked, answered) if can.calls else ""
        self.syntax: syntaxes.Syntax | None = syntaxes.python_calls
        self.end_ids = self._control(
            render([QUESTION, assistant_message(MARK)], [], False).partition(MARK)[2].strip(), 0
        )
        """The tokens that close a reply, which a model's files do not always list."""
        if can.tools and not can.calls:
            self.syntax = syntaxes.tagged_calls if "<tool_call>" in asked else None
        elif can.tools:
            # Calls may have their own end. A last token that the syntax needs is not one.
            end = self._control(called, -1)
            bare = called.removesuffix(decode(tokenizer, list(end)))
            self.syntax = _syntax_of(bare) or _syntax_of(called)
            self.end_ids |= end if _syntax_of(bare) else set()
        self._tokenizer_parses = False
        self.controls = frozenset(tokenizer.added_tokens_decoder)
        # In XML only the schema gives a value its type, and transformers follows no `$ref`.
        has_template = getattr(tokenizer, "response_template", None)
        if can.tools and called and has_template and self.syntax is not syntaxes.xml_calls:
            prompt = Prompt(encode(self._tokenizer, asked), asked, [TOOL])
            reply = self._by_tokenizer(called, prompt, encode(self._tokenizer, called))
            self._tokenizer_parses = reply.tool_calls == [CALL]
        if can.tools and can.calls and not (self.syntax or self._tokenizer_parses):
            added = tokenizer.get_added_vocab()
            if derived := derived_syntax(render, added.__contains__):
                self.syntax = derived
                self.end_ids |= self._control(derived.stop, 0)
        self.reads_calls = bool(self._parser or self._tokenizer_parses or self.syntax)

    def read(self, prompt: Prompt, sampled: Ids, *, stopped: bool) -> Reply:
        text = decode(self._tokenizer, sampled[:-1] if stopped else sampled)
        tail = prompt.text.rstrip()
        opened = next((mark for mark in parsing.THINKING if tail.endswith(mark)), None)
        if self._parser:
            reply = parsing.parse_with(self._parser, text, prompt.tools, opened)
        else:
            # With no tools on offer, `f(x=1)` or a JSON object is only an answer.
            unmarked = self.syntax in (syntaxes.python_calls, syntaxes.bare_json_calls)
            syntax = None if unmarked and not prompt.tools else self.syntax
            reply = parsing.parse_reply(text, prompt.tools, syntax, opened)
            # A response template forgives a call that is not closed, so our objection stands.
            if self._tokenizer_parses and prompt.tools and not reply.parse_error:
                reply = self._by_tokenizer(text, prompt, sampled)
                if reply.tool_calls and not stopped and syntax is None:
                    reply = replace(reply, tool_calls=[], parse_error="the reply is cut off")
        calls = [
            call if call.id else replace(call, id=call_id(len(prompt.ids), text, number))
            for number, call in enumerate(reply.tool_calls)
        ]
        return replace(reply, tool_calls=calls)

    def _by_tokenizer(self, text: str, prompt: Prompt, sampled: Ids) -> Reply:
        try:
            parsed = self._tokenizer.parse_response(
                list(sampled),
                prefix=[token for token in self._from_last_anchor(prompt.ids) if token >= 0],
                tools=list(prompt.tools),
            )
            found = {key: value for key, value in parsed.items() if value}
            message = as_message({"content": "", **found, "role": "assistant"})
        except Exception as error:  # It is driven by a model's file, and raises what it likes.
            return Reply(text, content=text, parse_error=str(error) or type(error).__name__)
        calls = list(map(as_call, message.get("tool_calls", ())))
        reasoning = message.get("reasoning_content", "").strip()
        return Reply(text, calls, message["content"].strip(), reasoning=reasoning)

    def _from_last_anchor(self, ids: Ids) -> Ids:
        """A response template reads only what follows the header of the last reply."""
        template = self._tokenizer.response_template
        literals = template.get("start_anchor", ())
        literals = [literals] if isinstance(literals, str) else literals
        pattern = template.get("start_anchor_pattern") or "|".join(map(re.escape, literals))
        with suppress(re.error):  # transformers takes a wider dialect.
            for place in reversed(range(len(ids))):
                if ids[place] in self.controls:
                    header = [token for token in ids[place : place + _LONGEST_ANCHOR] if token >= 0]
                    if re.match(pattern, decode(self._tokenizer, header)):
                        return ids[place:]
        return ids

    def _after(self, asked: str, answered: str) -> str:
        """The reply in a conversation, which may lack thinking that the prompt alone opens."""
        if answered.startswith(asked):
            return answered.removeprefix(asked).strip()
        prompt, whole = encode(self._tokenizer, asked), encode(self._tokenizer, answered)
        start = header_end(self._tokenizer, prompt, whole)
        return decode(self._tokenizer, whole[start:]).strip()

    def _control(self, text: str, index: int) -> set[int]:
        """The text's first or last id, if that is a control token."""
        ids = encode(self._tokenizer, text)
        return {ids[index]} & self._tokenizer.added_tokens_decoder.keys() if ids else set()


def _syntax_of(called: str) -> syntaxes.Syntax | None:
    """The syntax that reads back the probe's call as the template wrote it."""
    reads = (
        s for s in parsing.SYNTAXES if parsing.parse_reply(called, [TOOL], s).tool_calls == [CALL]
    )
    return next(reads, None)
