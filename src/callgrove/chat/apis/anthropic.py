"""A message of Anthropic's Messages."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from callgrove.chat.apis import parts
from callgrove.chat.apis.parts import Json, Part, Words

OWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
"""The types of block that OpenAI's messages do not have."""


class _Call(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _Reference(Part):
    """A tool that a search has found. The request's `tools` hold its definition."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class _Result(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Words | _Reference, Field(discriminator="type")]] = ""
    is_error: bool = False

    def text(self) -> str:
        return parts.marked(parts.text_of(self.content), is_error=self.is_error)


class _Thinking(Part):
    type: Literal["thinking"]
    thinking: str


class _Encrypted(Part):
    type: Literal["redacted_thinking"]


_Block = Annotated[Words | _Call | _Result | _Thinking | _Encrypted, Field(discriminator="type")]


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]

    def entries(self) -> Iterator[Json]:
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        for block in self.content:
            if isinstance(block, _Result):
                yield parts.result(block.text(), block.tool_use_id)
            elif isinstance(block, _Call):
                yield parts.called(block.name, block.input, block.id)
            elif isinstance(block, _Thinking):
                yield parts.thought(block.thinking)
        if words := [block for block in self.content if isinstance(block, Words)]:
            yield {"role": self.role, "content": parts.text_of(words)}
