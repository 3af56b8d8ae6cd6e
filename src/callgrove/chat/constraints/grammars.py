"""The grammar of a whole reply: its thinking, then its calls or its content, then its end."""

import json
from dataclasses import dataclass
from functools import cached_property

from callgrove.chat.constraints import frames
from callgrove.chat.constraints.arguments import Arguments, Unsupported, json_rule
from callgrove.chat.constraints.frames import CALL_ID, GEMMA_QUOTE
from callgrove.chat.constraints.matching import Lexicon
from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.constraints.rules import ANY_TEXT, Rules, either, escaped, one_of_ids, quoted
from callgrove.chat.replies import encode
from callgrove.chat.schemas import misfit
from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import tool_name
from callgrove.errors import InputError
from callgrove.records import Tool

_JSON_CALL = r'\s*\[?\s*\{\s*"(name|type|function|arguments|parameters)"'
_PYTHON_NAME = r"[a-zA-Z_\x{80}-\x{10ffff}][a-zA-Z0-9_.\-\x{80}-\x{10ffff}]*"


@dataclass(frozen=True)
class Grammar:
    lark: str
    text_closers: list[list[int]]
    """What ends a string or the thinking. This and the rest are for ending a reply quickly."""
    shortcuts: list[list[int]]
    """Elsewhere, what leads soonest to the end, with the best first."""
    stop_id: int


class GrammarWriter:
    """For one model. Probing its template is slow, so that is done once."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self.lexicon = template, Lexicon(lambda: template.tokenizer)
        tokens = self.lexicon.tokens
        added = template.tokenizer.added_tokens_decoder.items()
        self.controls = {token.content: id for id, token in added if tokens.is_special_token(id)}
        self._all_ids = frozenset(range(tokens.vocab_size))
        spelled = tokens.decode_bytes(list(encode(template.tokenizer, "a")))
        self._begins_with_space = spelled != b"a"  # As SentencePiece makes every text do.

    @cached_property
    def _frame(self) -> frames.Frame:
        return frames.call_frame(self._template)

    @cached_property
    def _content(self) -> tuple[str, int]:
        return frames.content_frame(self._template)

    def write(
        self, options: OutputOptions, tools: list[Tool], thinking: tuple[str, str] | None
    ) -> Grammar:
        rules, called = Rules(self.controls), options.callable_among(tools)
        answers: list[str] = []
        closers, shortcuts = ['"'], ["}", "]", ")"]
        lead, stop_id = self._content
        if options.response_format is not None and not options.requires_call:
            answers.append(f"{rules.literal(lead)} {json_rule(rules, options.response_format)}")
            shortcuts += [lead, "{"]
        if called and options.is_structured:
            frame, arguments = self._frame, Arguments(rules, self._frame.style)
            called.sort(key=lambda tool: len(tool["function"]["parameters"].get("required", ())))
            single = options.requires_call and (options.is_named or options.one_call)
            answers.append(self._calls(rules, arguments, called, single=single))
            end = frame.end.replace(CALL_ID, "0" * len(CALL_ID))
            closers += [GEMMA_QUOTE, frame.style.end]
            shortcuts += [end, frame.style.end, *arguments.required_keys, frame.style.separator]
            shortcuts += [frame.start, tool_name(called[0]) + frame.after_name + frame.style.open]
            stop_id = frame.stop_id if options.requires_call else stop_id
        elif options.tool_choice == "none" and tools and not answers:
            answers.append(f"{rules.literal(lead)} {rules.terminal(self._without_calls(tools))}")

        if answers:
            answer = rules.add('" "? ' * self._begins_with_space + either(answers))
        else:
            answer = self._any_answer(rules, thinking)
        if thinking:
            thought = self._thinking(rules, *thinking, options.thinking_budget)
            thought += r" /\n{1,2}/?" if answers else ""
            answer = f"({thought})? {answer}" if thinking[0] else f"{thought} {answer}"
            closers.append(thinking[1])
        # llguidance allows the tokenizer's own end by itself, and vLLM fails if a rule names it.
        ends = self._template.stop_ids - {self._template.tokenizer.eos_token_id}
        start = f"start: {answer} {f'{one_of_ids(ends)}?' if ends else ''}"
        shortcuts += [",", '"', GEMMA_QUOTE]
        lark = "\n".join([start, *rules.lines])
        return Grammar(lark, self._ids(rules, closers), self._ids(rules, shortcuts), stop_id)

    def _ids(self, rules: Rules, texts: list[str]) -> list[list[int]]:
        """Unlike the tokenizer, this puts no space before a text."""

        def ids(piece: str) -> list[int]:
            is_control = piece in self.controls
            return [self.controls[piece]] if is_control else self.lexicon.tokens.tokenize_str(piece)

        distinct = filter(None, dict.fromkeys(texts))
        return [[id for piece in rules.pieces(text) for id in ids(piece)] for text in distinct]

    def _calls(self, rules: Rules, arguments: Arguments, tools: list[Tool], single: bool) -> str:
        frame, calls = self._frame, []
        quote = '"' * frame.start.endswith('"')  # It goes with the name, as one of JSON's lexemes.
        after_name = rules.literal(frame.after_name.removeprefix(quote))
        for tool in tools:
            name, parameters = tool_name(tool), tool["function"]["parameters"]
            try:
                written = arguments.of(parameters)
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                if not isinstance(error, Unsupported):
                    misfit({}, parameters)  # It says where a schema is not valid.
                raise InputError(
                    f"Calls to {name!r} cannot be constrained in this model's format: {error}. "
                    "Change its schema, or leave out tool_choice."
                ) from None
            spelled = json.dumps(name, ensure_ascii=False) if quote else name
            calls.append(f"{quoted(spelled)} {after_name} {written}")
        call, more = rules.add(" | ".join(calls)), ""
        if frame.between is not None and not single:
            more = f"({rules.literal(frame.between.removesuffix(quote))} {call})*"
        start = rules.literal(frame.start.removesuffix(quote))
        return f"{start} {call} {more} {rules.literal(frame.end)}"

    def _without_calls(self, tools: list[Tool]) -> str:
        """Text that is not read as a call, nor as a broken one."""
        if marks := frames.call_marks(self._frame):
            call = f"{ANY_TEXT}({'|'.join(map(escaped, marks))})"
        elif self._frame.style is frames.JSON:
            call = _JSON_CALL
        else:
            names = "|".join([_PYTHON_NAME, *(escaped(tool_name(tool)) for tool in tools)])
            call = rf"({ANY_TEXT}\n)?[ \t]*\[?({names})\("
        return f"/{ANY_TEXT}/ & ~/{call}{ANY_TEXT}/"

    def _thinking(self, rules: Rules, opener: str, closer: str, budget: int | None) -> str:
        if rules.pieces(closer)[0] in self.controls:
            words = self._all_ids - self._template.stop_ids - set(self.controls.values())
            count = "*" if budget is None else f"{{0,{budget}}}"
            thought = f"{one_of_ids(words)}{count}" if budget != 0 else r"/\n{1,2}/?"
            return f"{rules.literal(opener)} {thought} {rules.literal(closer)}"
        if budget is not None:
            raise InputError(
                f"thinking_budget needs {closer} to be one token, and this model spells it out. "
                "Leave it out."
            )
        return f"{rules.literal(opener)} {rules.until(f'/{ANY_TEXT}/', closer)}"

    def _any_answer(self, rules: Rules, thinking: tuple[str, str] | None) -> str:
        """Any tokens that do not begin to think again."""
        ids, (lead, _) = self._all_ids - self._template.stop_ids, self._content
        opener = rules.pieces(thinking[0])[:1] if thinking else []
        if opener and lead.startswith(opener[0]):  # gpt-oss opens every channel with one token.
            channel = f'{rules.literal(opener[0])} ("final" | "commentary")'
            return f'({channel} | " to") {one_of_ids(ids)}*'
        return f"{one_of_ids(ids - {self.controls.get(mark, -1) for mark in opener})}*"
