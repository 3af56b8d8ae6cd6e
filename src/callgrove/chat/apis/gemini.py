"""The contents and tools of Gemini's generateContent, with keys in camel case or snake case."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from callgrove.chat.apis import parts
from callgrove.chat.apis.parts import Json, Parameters


class Object(Parameters):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class _Call(Object):
    id: str | None = None
    name: str
    args: Json = Field(default_factory=dict)


class _Words(Object):
    text: str


class _Result(Object):
    id: str | None = None
    name: str
    response: Json = Field(default_factory=dict)
    parts: list[_Words] = Field(default_factory=list)
    """Its images and sounds, which have become tags."""

    def text(self) -> str:
        """A result must be an object, so clients wrap any other."""
        wrapped = list(self.response) in (["result"], ["output"])
        value = next(iter(self.response.values())) if wrapped else self.response
        text = value if isinstance(value, str) else parts.compact(value)
        return "\n".join([text, *(part.text for part in self.parts)])


class _Part(Object):
    text: str | None = None
    thought: bool = False
    function_call: _Call | None = None
    function_response: _Result | None = None
    inert = "thought_signature"

    @model_validator(mode="after")
    def _is_of_a_known_kind(self) -> Self:
        others = [key for key, _ in parts.unread(self)]
        if others and self.text is None and not (self.function_call or self.function_response):
            raise ValueError(f"a model cannot be shown `{others[0]}`")
        return self


class Content(Object):
    role: Literal["user", "model", "tool", "function", "system"] = "user"
    parts: list[_Part] = Field(default_factory=list)

    def text(self) -> str:
        gap = "" if self.role == "model" else "\n"
        return gap.join(part.text for part in self.parts if part.text and not part.thought)

    def entries(self) -> Iterator[Json]:
        for part in self.parts:
            if result := part.function_response:
                yield parts.result(result.text(), result.id, result.name)
            if call := part.function_call:
                yield parts.called(call.name, call.args, call.id)
            if part.thought and part.text:
                yield parts.thought(part.text)
        if any(part.text is not None for part in self.parts):
            yield {"role": "assistant" if self.role == "model" else "user", "content": self.text()}


class _Declaration(Object):
    name: str
    description: str | None = None
    parameters: Json = Field(default_factory=dict)
    parameters_json_schema: Json = Field(default_factory=dict)
    inert = "response response_json_schema"


class Tools(Object):
    """Any other key is one of Google's own tools."""

    function_declarations: list[_Declaration] = Field(default_factory=list)

    def functions(self) -> Iterator[Json]:
        for one in self.function_declarations:
            schema = one.parameters_json_schema or one.parameters
            yield {"name": one.name, "description": one.description, "parameters": schema}
