"""One episode's tools. Whatever becomes of a call, the model gets a result."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any

from pydantic_core import to_json

from callgrove.chat.media import media_taken_from
from callgrove.chat.tools import tool_name
from callgrove.envs.functions import BadCall, FunctionTool
from callgrove.errors import CallgroveError, InputError, suggest
from callgrove.records import IMAGE_MARK, Message, ToolCall
from callgrove.util.deadlines import within
from callgrove.util.threads import awaited, in_thread


def as_text(value: Any) -> str:
    """A result or an observation, as the model reads it."""
    if not isinstance(value, str):
        return to_json(value, fallback=lambda v: getattr(v, "tolist", v.__str__)()).decode()
    # A tokenizer refuses the lone surrogates that undecodable file names hold.
    return value.encode(errors="replace").decode()


def as_content(value: Any) -> dict[str, Any]:
    """A message's `content`, and its `images` if the value holds any."""
    value, images = media_taken_from(value)
    return {"content": as_text(value)} | ({"images": images} if images else {})


class Toolbox:
    def __init__(
        self,
        functions: Iterable[Callable[..., Any] | FunctionTool],
        seconds: float,
        characters: int,
    ) -> None:
        self._tools: dict[str, FunctionTool] = {}
        for tool in map(FunctionTool.of, functions):
            if self._tools.setdefault(name := tool_name(tool.schema), tool) is not tool:
                raise InputError(f"Two tools are called {name}. Rename one.")
        self.schemas = [tool.schema for tool in self._tools.values()]
        self._seconds, self._characters = seconds, characters
        self._one_at_a_time = asyncio.Lock()

    async def result(self, call: ToolCall, shown: Collection[str]) -> Message:
        try:
            result = as_content(await self._run(call, shown))
        except CallgroveError:  # This is the environment's fault, so the episode goes unscored.
            raise
        except BadCall as error:
            result = {"content": f"Error: {error}"}
        except (Exception, SystemExit) as error:
            result = {"content": f"Error: {type(error).__name__}: {error}"}
        text = result["content"]
        if cut := text[self._characters :]:
            text = f"{text[: self._characters]}\n[{len(cut)} more characters were cut]"
            if "images" in result:  # Each image keeps its mark.
                text += IMAGE_MARK * cut.count(IMAGE_MARK)
        result["content"] = as_text(text)
        return {"role": "tool", "tool_call_id": call.id, "name": call.name, **result}

    async def _run(self, call: ToolCall, shown: Collection[str]) -> Any:
        if call.name not in shown or call.name not in self._tools:
            raise BadCall(f"There is no tool {call.name!r}. {suggest(call.name, shown)}")
        work = self._tools[call.name].bound(call.arguments)
        too_late = BadCall(f"The tool took over {self._seconds:g} seconds.")
        if inspect.iscoroutinefunction(work):
            return await within(self._seconds, _settled(work()), too_late)
        # Plain functions run in the reply's order, so their state need not be thread-safe.
        async with self._one_at_a_time:
            return await within(self._seconds, _settled(in_thread(work)), too_late)


async def _settled(work: Awaitable[Any]) -> Any:
    """A plain wrapper around an async function gives something to await in turn."""
    return await awaited(await work)
