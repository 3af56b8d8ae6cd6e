"""Make a harder task from an ordinary one. Each way gives None where its answer would be unsure."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from callgrove.chat.schemas import followed
from callgrove.chat.tools import parameters_of, tool_name
from callgrove.data.matching import AcceptedCall, Expected
from callgrove.data.missing_arguments import MISSING, needed_arguments
from callgrove.data.neighbours import MOST_TOOLS, ToolPool, description_of, does_the_same, nearest
from callgrove.data.prompt_keys import content_key
from callgrove.data.task_columns import column
from callgrove.data.tasks import TaskWithReply
from callgrove.data.words import keywords, spelled
from callgrove.errors import InputError
from callgrove.records import Message, Task, Tool

_NAME = re.compile(r"\w+(?:[.\-]\w+)*")
_PREPOSITIONS = "in|for|to|from|at|on|of|with|about|by|using"


def without_tool(task: Task) -> Task | None:
    """Take away the tools that the answer calls, and any that may do the same. Keep the rest."""
    called = sorted({call.name for call in _calls(task)})
    if not called or task.messages[-1]["role"] != "user":
        return None
    near = nearest(task.tools, called)
    needed = [tool for tool in near if tool_name(tool) in called]
    kept = tuple(tool for tool in near if not any(does_the_same(tool, one) for one in needed))
    removed = set(map(tool_name, near)) - set(map(tool_name, kept))
    if not kept or any(_mentions(message, removed) for message in task.messages):
        return None
    return Task(task.id, task.messages, kept, [], task.extra)


def borrowed_tools(task: Task, pool: ToolPool) -> Task | None:
    """Replace the tools with other tasks' that sound as if they would serve, but do other things.

    A request for several things is skipped, since one of them would too often be served.
    """
    *earlier, request = task.messages
    called = {call.name for call in _calls(task)}
    needed = [tool for tool in task.tools if tool_name(tool) in called]
    if len(needed) != 1 or request["role"] != "user" or any(map(_called_in, earlier)):
        return None
    if any(_mentions(message, called) for message in task.messages):
        return None
    tools = pool.near(request["content"], unlike=needed[0])
    return Task(task.id, task.messages, tools, [], task.extra) if tools else None


def renamed_tools(task: Task) -> Task | None:
    """Give every tool a name that says nothing, so that it must be chosen by its description."""
    if task.answer != [] and not _calls(task):
        return None
    try:
        asked_about = {tool_name(tool) for one in needed_arguments(task) for tool in one.tools}
    except InputError:  # The check that tasks can be won reports the source.
        return None
    used = {call.name for call in _calls(task)}.union(asked_about, *map(_called_in, task.messages))
    # A request that no tool serves has no neighbours to keep of a large catalogue.
    if not task.tools or (not used and len(task.tools) > MOST_TOOLS):
        return None
    tools = nearest(task.tools, sorted(used))
    descriptions = Counter(map(description_of, tools))
    needed = [tool for tool in tools if tool_name(tool) in used]
    if "" in descriptions or any(descriptions[description_of(tool)] > 1 for tool in needed):
        return None

    salt = content_key(task.messages)
    names = {name: f"tool_{_digest(salt + name)}" for name in map(tool_name, tools)}
    arguments = _text([call.arguments for call in _calls(task)])
    if len(set(names.values())) < len(tools) or _in_text(arguments, names) != arguments:
        return None
    renamed = replace(
        task,
        messages=tuple(_in_message(message, names) for message in task.messages),
        recorded=tuple(_in_message(message, names) for message in task.recorded),
        tools=tuple(_in_tool(tool, names) for tool in tools),
        answer=[replace(call, name=names.get(call.name, call.name)) for call in _calls(task)],
    )
    if isinstance(missing := column(task, MISSING, Any, None), Mapping):
        by_tool = {names.get(name, name): listed for name, listed in missing.items()}
        renamed = replace(renamed, extra={**task.extra, MISSING: by_tool})
    if isinstance(renamed, TaskWithReply):
        return replace(renamed, reply=_in_message(renamed.reply, names))
    return renamed


def without_argument(task: Task) -> Task | None:
    """Cut the phrase that gives a required argument from the request, such as "in Oslo"."""
    *earlier, request = task.messages
    if len(calls := _calls(task)) != 1 or request["role"] != "user" or "images" in request:
        return None
    call = calls[0].first() if isinstance(calls[0], AcceptedCall) else calls[0]
    schema = parameters_of(task.tools, call.name)
    required = {
        key: call.arguments.get(key) for key in followed(schema, schema).get("required", ())
    }
    # Unless the request spells out each of them, it is not known what else it leaves open.
    if not all(_is_spelled_out(value, request["content"]) for value in required.values()):
        return None
    elsewhere = _text([earlier, [tool for tool in task.tools if tool_name(tool) == call.name]])
    for name, value in required.items():
        text, cuts = _phrase_giving(name, value).subn("", request["content"])
        others = [other for key, other in required.items() if key != name]
        is_gone = not _is_spelled_out(value, f"{text} {elsewhere}") and not keywords(
            str(value)
        ) & keywords(text)
        if cuts == 1 and is_gone and all(_is_spelled_out(other, text) for other in others):
            messages = (*earlier, {**request, "content": text})
            extra = {**task.extra, MISSING: {call.name: [name]}}
            return Task(task.id, messages, task.tools, [], extra)
    return None


@dataclass(frozen=True)
class Derivation:
    derive: Callable[[Task, ToolPool], Task | None]
    needs: str


DERIVATIONS = {
    "without_tool": Derivation(
        lambda task, _: without_tool(task),
        "tasks that expect a call, and also have a tool that does something else",
    ),
    "renamed_tools": Derivation(
        lambda task, _: renamed_tools(task),
        "tasks about calls, whose tools have descriptions that tell them apart",
    ),
    "without_argument": Derivation(
        lambda task, _: without_argument(task),
        'tasks that expect one call, and give a required value in a phrase such as "in Oslo"',
    ),
    "borrowed_tools": Derivation(
        borrowed_tools, "tasks that call one tool, and others whose tools do something else"
    ),
}
"""By the name of its `data.*` setting, which is also the category of its tasks."""


def _calls(task: Task) -> list[Expected]:
    answer = task.answer if isinstance(task.answer, list) else []
    return answer if all(isinstance(call, Expected) for call in answer) else []


def _called_in(message: Message) -> set[str]:
    return {call["function"]["name"] for call in message.get("tool_calls", ())}


def _mentions(message: Message, names: Collection[str]) -> bool:
    is_in_text = _in_text(message["content"], dict.fromkeys(names, "")) != message["content"]
    return is_in_text or not _called_in(message).isdisjoint(names)


def _in_text(text: str, names: Mapping[str, str]) -> str:
    """A name that is an ordinary word, such as `search`, is left as that word."""
    return _NAME.sub(
        lambda word: names[word[0]] if word[0] in names and " " in spelled(word[0]) else word[0],
        text,
    )


def _in_message(message: Message, names: Mapping[str, str]) -> Message:
    changed = dict(message)
    for key in message.keys() & {"content", "reasoning_content"}:
        changed[key] = _in_text(message[key], names)
    if message["role"] == "tool" and message.get("name") in names:
        changed["name"] = names[message["name"]]
    if "tool_calls" in message:
        changed["tool_calls"] = [_with_name(call, names) for call in message["tool_calls"]]
    return changed


def _in_tool(tool: Tool, names: Mapping[str, str]) -> Tool:
    def in_descriptions(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: in_descriptions(inner, name) for name, inner in value.items()}
        is_prose = key in ("description", "title") and isinstance(value, str)
        return _in_text(value, names) if is_prose else value

    return _with_name(in_descriptions(tool), names)


def _with_name(entry: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    name = entry["function"]["name"]
    return {**entry, "function": {**entry["function"], "name": names.get(name, name)}}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:5]


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _is_spelled_out(value: Any, text: str) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
        return False
    return re.search(rf"(?i)(?<!\w){re.escape(str(value))}(?!\w)", text) is not None


def _phrase_giving(name: str, value: Any) -> re.Pattern[str]:
    """As in " with the tracking number 'A1'", where the sentence is whole without it."""
    label = "|".join(spelled(name).split())
    article = r"(?:(?:the|an?|my) )?"
    named = rf"{article}(?:(?:{label})[ _]?)+ (?:of |as )?"
    return re.compile(
        rf"(?<=[\w'\"])(?<! and)(?<! or) "
        rf"(?:(?:{_PREPOSITIONS}) (?:{named}|{article})|and {named}|named |called )"
        rf"(['\"]?){re.escape(str(value))}\1(?=[.?!](?:\s|$)|$)",
        re.IGNORECASE,
    )
