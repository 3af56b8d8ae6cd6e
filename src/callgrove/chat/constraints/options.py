"""What a caller can ask of a reply's form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from callgrove.chat.schemas import Schema
from callgrove.chat.tools import tool_name
from callgrove.errors import InputError, suggest
from callgrove.records import Tool
from callgrove.util.values import brief, check_json


@dataclass(frozen=True)
class OutputOptions:
    tool_choice: str | Sequence[str] | None = None
    """`auto`, `none`, `required`, a tool's name, or the names of which some must be called."""
    response_format: Schema | None = None
    prefill: str = ""
    thinking_budget: int | None = None
    one_call: bool = False
    """Where calls are required, there is only one."""

    def __post_init__(self) -> None:
        choice, budget = self.tool_choice, self.thinking_budget
        names = choice if isinstance(choice, list | tuple) and choice else [choice]
        if choice is not None and not all(isinstance(name, str) for name in names):
            raise InputError(
                "tool_choice is 'auto', 'none', 'required', a tool's name or a list of names, but "
                f"it is {brief(choice)}."
            )
        if not isinstance(self.prefill, str):
            raise InputError(f"prefill is the reply's start as text, not {brief(self.prefill)}.")
        if budget is not None and (type(budget) is not int or budget < 0):
            raise InputError(f"thinking_budget is a number of tokens, not {brief(budget)}.")
        if self.response_format is not None:
            _check_schema(self.response_format)

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def is_named(self) -> bool:
        """Whether it asks for exactly one call, to one tool."""
        return self.requires_call and self.tool_choice != "required" and self._is_word

    @property
    def is_structured(self) -> bool:
        """Whether the reply is of use only when it is whole."""
        return self.requires_call or self.response_format is not None

    @property
    def _is_word(self) -> bool:
        return isinstance(self.tool_choice, str)

    def check_stop(self, stop: Sequence[str]) -> None:
        if stop and self.is_structured:
            raise InputError(
                "`stop` could cut a required call or a response_format short. Leave it out."
            )

    def callable_among(self, tools: Sequence[Tool]) -> list[Tool]:
        """The tools that the reply may call."""
        if self.requires_call and not tools:
            raise InputError(f"tool_choice={self.tool_choice!r} needs tools, and none is offered.")
        if not self.requires_call or self.tool_choice == "required":
            return [] if self.tool_choice == "none" else list(tools)
        names: Any = [self.tool_choice] if self._is_word else self.tool_choice
        offered = list(map(tool_name, tools))
        for name in names:
            if name not in offered:
                raise InputError(
                    f"tool_choice names {brief(name)}, which is not offered. "
                    f"{suggest(name[:100], offered)}"
                )
        return [tool for tool in tools if tool_name(tool) in names]


def _check_schema(schema: object) -> None:
    if not isinstance(schema, Mapping):
        raise InputError(
            f"response_format is a JSON schema, not {brief(schema)}. A pydantic model gives its "
            "own with model_json_schema()."
        )
    if schema.get("type") in ("json_schema", "json_object", "text"):
        raise InputError(
            "response_format is the JSON schema itself, without OpenAI's wrapper. For any object, "
            "give {'type': 'object'}."
        )
    try:
        check_json(schema)
    except ValueError as error:
        raise InputError(f"response_format is not JSON: {error}.") from None
