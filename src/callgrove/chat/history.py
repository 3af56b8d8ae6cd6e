"""Render a conversation's prompts incrementally, from the messages that each turn adds."""

import copy
import operator
from collections.abc import Sequence

from callgrove.chat.excerpts import Excerpt
from callgrove.chat.replies import Prompt
from callgrove.chat.template import ChatTemplate
from callgrove.records import Media, Message, Reply, Tool, images_in


class History:
    def __init__(self) -> None:
        self._tools = ""
        self._excerpt: Excerpt | None = None
        self._keys: list[str] = []
        """Each message's `repr`, which tells 1 from 1.0 as a template does and `==` does not."""
        self._clear()

    def read(
        self, template: ChatTemplate, messages: Sequence[Message | Reply]
    ) -> tuple[Message, ...]:
        """The messages of the next call, in the shape that the template takes."""
        if not self._is_continued_by(messages):
            self._clear()
        known = len(self._given)
        added = tuple(map(template.message, messages[known:]))
        keys = self._keys[:known] + list(map(repr, added))
        if keys[: len(self._keys)] != self._keys:
            self._excerpt = None
        self._keys = keys
        self._messages += added
        self.characters += sum(len(message["content"]) for message in added)
        self.images += images_in(added)
        self._given += messages[known:]
        if not self.images:
            for message in messages[known:]:
                self._watch(message)
        return self._messages

    def render(self, template: ChatTemplate, tools: Sequence[Tool]) -> Prompt:
        """The prompt for the messages of the last call to `read`."""
        earlier = self._excerpt if (key := repr(tools)) == self._tools else None
        self._excerpt, self._tools = template.excerpts.render(self._messages, tools, earlier), key
        return self._excerpt.prompt

    def _clear(self) -> None:
        self.characters = 0
        self.images: tuple[Media, ...] = ()
        self._messages: tuple[Message, ...] = ()
        self._given: list[Message | Reply] = []
        self._mutable: list[object] = []
        self._copies: list[object] = []

    def _watch(self, message: Message | Reply) -> None:
        """Copy what the rollout could change in place."""
        parts: list[object] = [message]
        if isinstance(message, Reply):
            self._mutable.append(message.tool_calls)
            self._copies.append(copy.copy(message.tool_calls))
            parts = [call.arguments for call in message.tool_calls]
        self._mutable += parts
        try:
            self._copies += copy.deepcopy(parts)
        except Exception:  # It holds an object of the user's own, and so is read again each time.
            self._copies.append(None)

    def _is_continued_by(self, messages: Sequence[Message | Reply]) -> bool:
        if self.images or len(messages) < len(self._given):  # An image's file may have changed.
            return False
        try:
            return all(map(operator.is_, self._given, messages)) and self._mutable == self._copies
        except (ValueError, RuntimeError):  # An array or a tensor is among a message's values.
            return False
