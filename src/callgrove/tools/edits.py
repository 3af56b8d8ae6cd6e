"""Edit what a rollout shows the model, to try another prompt or description without retraining."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from callgrove.chat.tools import VerbatimTool, as_tool
from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.errors import InputError, suggest
from callgrove.records import IMAGE_MARK, MAIN, Tool


@dataclass
class Edits:
    """For one episode. They apply to each call, so they reach an environment's own texts too."""

    prompt: str | None = None
    """Takes the place of the last user message of the first call."""
    system: str | None = None
    descriptions: Mapping[str, str] = field(default_factory=dict)
    """By `TOOL`, or by `TOOL/ARGUMENT`."""
    _request: Any = None
    _described: set[str] = field(default_factory=set)

    def context(self) -> type[EpisodeContext]:
        edits = self

        class Edited(EpisodeContext):
            async def sample(
                self, messages: Any, tools: Any, policy: str, *others: Any, **options: Any
            ) -> Any:
                if policy == MAIN and isinstance(messages, list | tuple):
                    messages, tools = edits._messages(messages), list(map(edits._tool, tools or ()))
                return await super().sample(messages, tools, policy, *others, **options)

        return Edited

    def check_applied(self) -> None:
        if self.prompt is not None and self._request is None:
            raise InputError("--prompt replaces the user's message, and this task has none.")
        if unknown := sorted(self.descriptions.keys() - self._described):
            raise InputError(
                f"The model was shown no tool or argument {unknown[0]!r}. "
                + suggest(unknown[0], self._described)
            )

    def _messages(self, messages: Sequence[Any]) -> list[Any]:
        edited = list(messages)
        asked = [at for at, message in enumerate(edited) if _role(message) == "user"]
        if self.prompt is not None and asked:
            self._request = self._request or (asked[-1], edited[asked[-1]])
            place, original = self._request
            if edited[place : place + 1] == [original]:
                edited[place] = _with_text(original, self.prompt)
        if self.system is not None:
            rest = edited[1:] if edited and _role(edited[0]) in ("system", "developer") else edited
            edited = [{"role": "system", "content": self.system}, *rest] if self.system else rest
        return edited

    def _tool(self, given: Tool) -> Tool:
        tool = deepcopy(given.written if isinstance(given, VerbatimTool) else as_tool(given))
        function = tool.get("function", tool)
        name, arguments = function["name"], function.get("parameters", {}).get("properties") or {}
        parts = {name: function}
        parts |= {f"{name}/{key}": one for key, one in arguments.items() if isinstance(one, dict)}
        self._described.update(parts)
        for key in parts.keys() & self.descriptions.keys():
            parts[key]["description"] = self.descriptions[key]
        return VerbatimTool(tool) if isinstance(given, VerbatimTool) else tool


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, Mapping) else "assistant"


def _with_text(message: Mapping[str, Any], text: str) -> dict[str, Any]:
    """Its images stay, before the text."""
    marks = IMAGE_MARK * len(message.get("images", ()))
    return {**message, "content": marks + text.replace(IMAGE_MARK, "")}
