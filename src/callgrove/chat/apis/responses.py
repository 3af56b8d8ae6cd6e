"""An item of OpenAI's Responses."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from callgrove.chat.apis import parts
from callgrove.chat.apis.parts import Json, Part, Words


class Message(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Words]

    def entries(self) -> Iterator[Json]:
        yield {"role": self.role, "content": parts.text_of(self.content)}


class Call(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str | Json

    def entries(self) -> Iterator[Json]:
        yield parts.called(flat_name(self.namespace, self.name), self.arguments, self.call_id)


def flat_name(namespace: str, name: str) -> str:
    """Chat templates have no namespaces, and some allow no dot in a name."""
    return name if namespace in ("", "functions") else f"{namespace.rstrip('_')}__{name}"


class Result(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | list[Words]
    is_error: bool = False

    def entries(self) -> Iterator[Json]:
        text = parts.marked(parts.text_of(self.output), is_error=self.is_error)
        yield parts.result(text, self.call_id)


class _Thought(Part):
    text: str


class Reasoning(Part):
    type: Literal["reasoning"]
    content: list[_Thought] = Field(default_factory=list)
    summary: list[_Thought] = Field(default_factory=list)

    def entries(self) -> Iterator[Json]:
        if thoughts := self.content or self.summary:
            yield parts.thought("\n".join(one.text for one in thoughts))


def typed(item: Any) -> Any:
    """A message may leave out its type."""
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


Item = Annotated[
    Message | Call | Result | Reasoning, Field(discriminator="type"), BeforeValidator(typed)
]
