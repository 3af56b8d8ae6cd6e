"""Messages to ids, and sampled ids to a reply, for one model."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from callgrove.chat import parsing
from callgrove.chat.messages import as_message, as_tool, reply_message
from callgrove.chat.tool_prompt import with_tool_prompt
from callgrove.errors import InputError
from callgrove.records import Message, Reply, Tool

_MARK = "callgrove_probe"
_QUESTION: Message = {"role": "user", "content": "Hello"}


class ChatTemplate:
    def __init__(self, tokenizer: Any, end_ids: Iterable[int] = ()) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                f"The model {tokenizer.name_or_path!r} has no chat template. "
                "Use its instruction-tuned version."
            )
        self.tokenizer = tokenizer
        self.encode = lru_cache(maxsize=256)(self._encode)
        probe = as_tool({"name": _MARK, "description": "", "parameters": {"properties": {}}})
        self.has_tools = _MARK in self._try([_QUESTION], [probe])
        self._has_system = _MARK in self._try([{"role": "system", "content": _MARK}, _QUESTION])
        self._syntaxes = self._own_syntax(probe) if self.has_tools else (parsing.python_calls,)
        ends = {*end_ids, tokenizer.eos_token_id, self._end_of_turn()}
        self.stop_ids = frozenset(token for token in ends if token is not None)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """The prompt that is really sent, tools included."""
        if tools and self.has_tools and not self._syntaxes:
            raise InputError(
                f"callgrove cannot read the tool calls of {self.tokenizer.name_or_path!r}. "
                "The formats that it reads are listed in docs/function-calling.md."
            )
        if not self.has_tools:
            messages, tools = with_tool_prompt(messages, tools), ()
        if not self._has_system:
            messages = _without_system(messages)
        try:
            return self._apply(messages, tools)
        except Exception as error:  # A template is a program, and raises what it likes.
            raise InputError(f"The model's chat template refuses the messages: {error}") from None

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def parse(self, text: str, tools: Sequence[Tool]) -> Reply:
        if not self._syntaxes or not (tools or self.has_tools):
            return Reply(text, content=text)  # With no tools on offer, `f(x=1)` is only text.
        return parsing.parse_reply(text, self._syntaxes)

    def message(self, message: Message | Reply) -> Message:
        """An entry of the user's message list, in the shape that `render` takes."""
        if not isinstance(message, Reply):
            return as_message(message)
        return reply_message(message, verbatim=not self.has_tools)

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool], ask: bool = True) -> str:
        text = self.tokenizer.apply_chat_template(
            list(messages), tools=list(tools) or None, add_generation_prompt=ask, tokenize=False
        )
        return str(text)

    def _try(self, messages: list[Message], tools: Sequence[Tool] = (), ask: bool = True) -> str:
        try:
            return self._apply(messages, tools, ask)
        except Exception:
            return ""

    def _own_syntax(self, tool: Tool) -> tuple[parsing.Syntax, ...]:
        """The syntax that reads back a call as this template writes it."""
        call = {"id": "abcdefghi", "name": _MARK, "arguments": {"key": "value"}}
        answer = as_message({"role": "assistant", "tool_calls": [call]})
        written = self._try([_QUESTION, answer], [tool], ask=False).rpartition("Hello")[2]
        for syntax in (parsing.tagged_calls, parsing.mistral_calls, parsing.bare_json_calls):
            start = written.find("{") if syntax is parsing.bare_json_calls else 0
            calls = parsing.parse_reply(written[start:], (syntax,)).tool_calls
            if [(c.name, c.arguments) for c in calls] == [(_MARK, call["arguments"])]:
                return (syntax,)
        return ()

    def _end_of_turn(self) -> int | None:
        """The control token that closes a reply, which a model's files do not always list."""
        written = self._try([_QUESTION, {"role": "assistant", "content": _MARK}], ask=False)
        after = self.encode(written.partition(_MARK)[2].strip())
        return after[0] if after and after[0] in self.tokenizer.added_tokens_decoder else None


def _without_system(messages: Sequence[Message]) -> Sequence[Message]:
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
