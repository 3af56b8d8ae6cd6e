"""One model's chat template, which turns messages into ids and sampled ids into a reply."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from callgrove.chat import parsing, syntaxes
from callgrove.chat.abilities import QUESTION, Abilities
from callgrove.chat.customising import stopped_clock, variables_in
from callgrove.chat.excerpts import Excerpter
from callgrove.chat.fitting import fit
from callgrove.chat.image_places import MediaFormat, expanded, in_parts, loaded, tagged
from callgrove.chat.messages import as_message, assistant_message
from callgrove.chat.replies import Prompt, ReplyReader, decode, encode
from callgrove.errors import InputError
from callgrove.protocols import Parser
from callgrove.records import Message, Reply, Tool, images_in

_CANNOT_TAKE = {
    "image": "The messages have an image, which %r cannot see. Use a SmolVLM or Qwen-VL model, "
    "such as HuggingFaceTB/SmolVLM-256M-Instruct.",
    "audio": "The messages have a sound, which %r cannot hear. Use Voxtral or Qwen2-Audio.",
}


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        end_ids: Iterable[int] = (),
        parser: Parser = parsing.auto,
        images: MediaFormat | None = None,
        day: date | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """`day` takes the place of the clock, or every prompt could change at midnight."""
        self._clock, self._options = stopped_clock(day) if day else "", dict(options or {})
        same = partial(ChatTemplate, tokenizer, end_ids := tuple(end_ids), parser, images, day)
        self._variant = lru_cache(16)(lambda text: same(json.loads(text)))
        self.tokenizer, self.media, self.needs_parts = tokenizer, images, False
        # Some templates that were made for images take text only as a list of parts.
        self.needs_parts = QUESTION["content"] not in self._try([QUESTION], [], True)
        self._ids([QUESTION], [])  # A template that fails on this has nothing to probe.
        self.can = Abilities(self._try)
        self._reader = ReplyReader(tokenizer, self._try, self.can, parser)
        self._parses_itself = parser is parsing.auto
        self.read = self._reader.read
        ends = {*end_ids, tokenizer.eos_token_id, *self._reader.end_ids}
        self.stop_ids = frozenset(token for token in ends if token is not None)
        self._last: tuple[str, Prompt] | None = None
        self.excerpts = Excerpter(tokenizer, self.render, self.transcript)

    @cached_property
    def option_names(self) -> set[str]:
        """The variables that the template reads, and that a caller may set."""
        source = self.tokenizer.chat_template
        names = variables_in(source.values() if isinstance(source, dict) else [source])
        # These would be taken as orders to transformers, such as to run another template.
        taken = inspect.signature(self.tokenizer.apply_chat_template).parameters
        return names - {*taken, *self.tokenizer.special_tokens_map, "messages", "conversations"}

    def with_options(self, options: Mapping[str, Any]) -> "ChatTemplate":
        """The template under these values of its variables, which may change what it can do."""
        known = {key: value for key, value in options.items() if key in self.option_names}
        return self._variant(json.dumps(known, sort_keys=True)) if known else self

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], omitted: int = 0
    ) -> Prompt:
        """The prompt that is really sent, tools included. `omitted` is for excerpts."""
        if tools and not self._reader.reads_calls:
            raise InputError(
                f"callgrove cannot read the tool calls of {self.tokenizer.name_or_path!r}. "
                "Give it a function that can: parser=FILE.py:FUNCTION."
            )
        # The episodes of a group ask the same, one after another.
        key = repr((messages, tools, omitted))
        if self._last is None or self._last[0] != key:
            ids = self._fitted_ids(messages, tools, ask=True, omitted=omitted)
            self._last = key, Prompt(ids, self.decode(ids), tools)
        return self._last[1]

    def begins_with_content(self, prompt: Prompt) -> bool:
        """Whether plain words at the start of a reply are its content, and not its thinking."""
        return self._parses_itself and self.read_text(prompt, "Yes").content == "Yes"

    def read_text(self, prompt: Prompt, text: str) -> Reply:
        """Parse text as if the model had sampled exactly that, and then stopped."""
        return self.read(prompt, (*encode(self.tokenizer, text), min(self.stop_ids)), stopped=True)

    def transcript(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[int, ...]:
        """The ids of a finished conversation, with no generation prompt."""
        return self._fitted_ids(messages, tools, ask=False)

    def decode(self, ids: Sequence[int]) -> str:
        if self.media:
            ids = [self.media.placeholder if token < 0 else token for token in ids]
        return decode(self.tokenizer, ids)

    def ending(self, prompt: Prompt, characters: int) -> tuple[int, int]:
        """Where, in its ids and its text, an ending of over so many characters begins.

        It begins at a control token or at the start, and so is decoded alone as in the whole.
        """
        ids, span = prompt.ids, 1
        while span < len(ids):
            places = range(len(ids) - span, 0, -1)
            start = next((place for place in places if ids[place] in self._reader.controls), 0)
            text = self.decode(ids[start:])
            if len(text) > characters and prompt.text.endswith(text):
                return start, len(prompt.text) - len(text)
            span = 2 * (len(ids) - start)
        return 0, 0

    def save(self, folder: Path) -> None:
        """Save the tokenizer and any image processor into a model's folder."""
        self.tokenizer.save_pretrained(folder)
        if self.media:
            self.media.save(folder)

    def message(self, message: Message | Reply) -> Message:
        """An entry of the user's message list, in the shape that `render` takes."""
        if not isinstance(message, Reply):
            return loaded(as_message(message))
        can, reply = self.can, message
        if reply.tool_calls and can.tools and can.calls:
            if not can.reasoning_key:
                text = parsing.inline_thinking(reply.reasoning) + reply.content
                return assistant_message(text, reply.tool_calls)
            return assistant_message(reply.content, reply.tool_calls, reply.reasoning)
        if can.reasoning_key and not reply.tool_calls:
            return assistant_message(reply.content, (), reply.reasoning)
        return assistant_message(reply.text)

    def _fitted_ids(
        self, messages: Sequence[Message], tools: Sequence[Tool], *, ask: bool, omitted: int = 0
    ) -> tuple[int, ...]:
        for one in (shown := images_in(messages)):
            if not self.media or one.kind != self.media.kind:
                raise InputError(_CANNOT_TAKE[one.kind] % self.tokenizer.name_or_path)
        short_ids = self._reader.syntax is syntaxes.mistral_calls
        named = list(map(tagged, messages))
        fitted, tools = fit(named, tools, self.can, short_ids=short_ids, omitted=omitted)
        ids = self._ids(fitted, tools, ask)
        if shown and self.media:
            return tuple(expanded(ids, messages, fitted, self.media))
        return ids

    def _ids(
        self, messages: Sequence[Message], tools: Sequence[Tool], ask: bool = True
    ) -> tuple[int, ...]:
        options = {"return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        apply = partial(self._apply, messages, tools, ask, **options)
        try:
            try:  # Text that spells a control token stays text.
                return tuple(apply(sanitize_control_tokens=True))
            except ValueError:  # Some tokenizers have no other way to spell one.
                return tuple(apply(sanitize_control_tokens=False))
        except Exception as error:  # A template is a program, and raises what it likes.
            raise InputError(f"The model's chat template refuses the messages: {error}") from None

    def _try(self, messages: Sequence[Message], tools: Sequence[Tool], ask: bool) -> str:
        try:
            return str(self._apply(messages, tools, ask, tokenize=False))
        except Exception:
            return ""

    def _apply(
        self, messages: Sequence[Message], tools: Sequence[Tool], ask: bool, **options: Any
    ) -> Any:
        template = self.tokenizer.get_chat_template(None, list(tools) or None)
        if "strftime_now" in template:
            options["chat_template"] = self._clock + template
        return self.tokenizer.apply_chat_template(
            [in_parts(message, always=self.needs_parts) for message in messages],
            tools=list(tools) or None,
            add_generation_prompt=ask,
            **self._options | options,
        )
