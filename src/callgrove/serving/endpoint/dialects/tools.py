"""The kinds of tool that the APIs have, as the functions that a model is shown."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from callgrove.chat.apis.parts import Json, Part
from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.tools import as_tool
from callgrove.serving.endpoint.forms import Refused


class Function(Part):
    name: str
    description: str | None = None
    parameters: Json = Field(default_factory=dict)
    strict: bool = False


class _TextFormat(Part):
    syntax: str = ""
    definition: str = ""
    grammar: "_TextFormat | None" = None
    """Chat Completions has the other two in here."""


class Custom(Part):
    """One of OpenAI's tools that take free text. A model is shown a function of one argument."""

    name: str
    description: str | None = None
    format: _TextFormat = _TextFormat()

    def function(self) -> Function:
        text, grammar = {"type": "string"}, self.format.grammar or self.format
        if grammar.definition:
            text["description"] = f"It follows this {grammar.syntax} grammar:\n{grammar.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Function(
            name=self.name, description=self.description, parameters=schema, strict=True
        )


class BuiltIn(Part):
    """A tool that its provider runs, or whose definition only its provider has."""

    type: str


def by_type(**kinds: Any) -> Any:
    """The type of an API's tools. One whose `type` is not among these is built in."""

    def kind_of(tool: Any) -> str:
        kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
        if not isinstance(kind, str):
            return next(iter(kinds))
        return kind if kind in kinds else "built_in"

    tagged = (Annotated[kind, Tag(name)] for name, kind in (kinds | {"built_in": BuiltIn}).items())
    return Annotated[reduce(or_, tagged), Discriminator(kind_of)]


def offered(
    given: Sequence[Function | Custom | BuiltIn],
    mode: str,
    names: Sequence[str] = (),
    **output: Any,
) -> Json:
    """The fields of a `ChatRequest` for these tools, and for the other `OutputOptions`.

    `mode` is auto, none or required. If there are `names`, only those tools may be called. A model
    is not shown a tool that it can neither call nor be kept from calling.
    """
    functions, notices = [], []
    for tool in given:
        if isinstance(tool, BuiltIn):
            notices.append(f"The built-in tool `{tool.type:.100}` is not shown to the model.")
        elif isinstance(tool, Custom):
            functions.append(tool.function())
            if (tool.format.grammar or tool.format).definition:
                notices.append(f"The grammar of `{tool.name:.100}` is shown, and is not enforced.")
        else:
            functions.append(tool)
    if given and not functions:
        raise Refused(400, f"{notices[0]} Offer a function with a schema in its place.")
    if unknown := set(names) - {one.name for one in functions}:
        raise Refused(400, f"The tool choice names {min(unknown)!r:.100}, which is not offered.")
    is_forced = mode == "required"
    shown = [
        f for f in functions if is_forced or (mode == "auto" and f.name in (names or [f.name]))
    ]
    options = OutputOptions((list(names) or mode) if is_forced else None, **output)
    tools = [as_tool(one.model_dump(exclude={"strict"})) for one in shown]
    strict = [one.name for one in shown if one.strict]
    return {"tools": tools, "strict": strict, "output": options, "notices": notices[:32]}
