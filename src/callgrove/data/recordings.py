"""A recorded conversation, which has a task for each of its calls."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from callgrove.chat.messages import as_call, call_entry
from callgrove.chat.tools import tool_name
from callgrove.data.expected import read_answer
from callgrove.data.layouts.call_text import check_makes_no_call, read_text, with_calls_read
from callgrove.data.layouts.conversations import is_learned, with_replies_joined
from callgrove.data.missing_arguments import MISSING
from callgrove.data.prompt_keys import (
    DERIVED_FROM,
    SPLIT_KEY,
    content_key,
    prefix_keys,
    split_key_hash,
)
from callgrove.data.questions import arguments_asked_for
from callgrove.errors import InputError
from callgrove.protocols import Parser
from callgrove.records import Message, Task, Tool, ToolCall


@dataclass(frozen=True)
class Subtask:
    """One task of a recording. Its prompt is the messages before index `at`."""

    id: str
    at: int
    answer: Any
    missing: dict[str, list[str]] | None = None
    """The arguments that the recorded reply asks for, by tool."""


@dataclass(frozen=True)
class Recording(Task):
    """A whole conversation, whose assistant messages are what to learn.

    Each task repeats all that came before it, so they are made only when they are asked for.
    """

    replies: tuple[int, ...] = ()
    """The indices of the messages to learn."""
    subtasks: tuple[Subtask, ...] = ()
    split_key: str | None = None
    """Keeps its tasks on one side of a split, unless the row names a key of its own."""

    def task(self, subtask: Subtask) -> Task:
        extra = {SPLIT_KEY: self.split_key, **self.extra} if self.split_key else self.extra
        if subtask.missing:
            extra = {**extra, MISSING: subtask.missing}
        prompt = self.messages[: subtask.at]
        said = [self.messages[at] for at in self.replies if at >= subtask.at]
        if "tool_calls" in said[0]:  # The answer's arguments have the types of their schemas.
            said[0] = {**said[0], "tool_calls": list(map(call_entry, subtask.answer))}
        return Task(subtask.id, prompt, self.tools, subtask.answer, extra, self.row, recorded=said)


def tasks_in(row: Task) -> Iterator[Task]:
    """The tasks that a row gives: itself, or those of a recording."""
    return map(row.task, row.subtasks) if isinstance(row, Recording) else iter([row])


def prompt_keys(row: Task) -> list[str]:
    """The content key of each of `tasks_in`, in one pass."""
    if not isinstance(row, Recording) and (source := row.extra.get(DERIVED_FROM)):
        return [str(source)]
    keys = list(prefix_keys(row.messages))
    return [keys[one.at] for one in row.subtasks] if isinstance(row, Recording) else keys[-1:]


def is_among(task: Task, keys: Collection[str]) -> bool:
    """Whether these keys hold its prompt, or the `split_key` that joins it to other versions."""
    return any(key in keys for key in (*prompt_keys(task), split_key_hash(task)))


def with_history_read(
    messages: Sequence[Message], tools: Sequence[Tool], parser: Parser
) -> list[Message]:
    """Parse the calls that assistant messages hold as text. A malformed one stays as text."""
    read = list(messages)
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            with suppress(InputError):
                read[at] = with_calls_read(message, tools, parser, has_result=_has_result(read, at))
    return with_replies_joined(read)


def as_recording(
    whole: Task, parser: Parser, *, has_tools: bool, abstentions: bool, clarifications: bool
) -> Recording:
    if whole.answer is not None:
        raise InputError(
            "with an `answer`, the messages must end with what the model is to answer, not with "
            "an assistant message"
        )
    messages, tools = whole.messages, whole.tools
    first = next((at for at, m in enumerate(messages) if m["role"] == "user"), len(messages))
    replies = [at for at, message in enumerate(messages) if at > first and is_learned(message)]
    if not replies:
        raise InputError("no assistant message that is to be learned follows one from the user")
    calls = {at: _calls_at(messages, at, tools, parser) for at in replies}
    # Where calls have been found, their syntax is known, and words may quote one.
    unsure_of = () if any("tool_calls" in message for message in messages) else tools
    for at in replies:
        if not calls[at]:
            check_makes_no_call(messages[at]["content"], unsure_of)
    in_words = {
        at for at in replies if not calls[at] and tools and messages[at - 1]["role"] == "user"
    }
    asked = {at: _asked_at(whole, at, calls) for at in in_words} if clarifications else {}
    answers: dict[int, Any] = {
        at: read_answer(made, tools)
        for at, made in calls.items()
        if made or asked.get(at) or (abstentions and at in in_words)
    }
    split_key = content_key(messages[: min(answers)]) if answers else None
    if not has_tools and not answers:
        answers = {replies[-1]: messages[replies[-1]]["content"]}
    subtasks = tuple(
        Subtask(f"{whole.id}/{count}" if count > 1 else whole.id, at, answer, asked.get(at))
        for count, (at, answer) in enumerate(answers.items(), 1)
    )
    return Recording(**vars(whole), replies=tuple(replies), subtasks=subtasks, split_key=split_key)


def _asked_at(whole: Task, at: int, calls: dict[int, list[Any]]) -> dict[str, list[str]] | None:
    """If the user's answer leads to a call, that shows which tool a question was about."""
    called = {as_call(call).name for call in calls.get(at + 2, ())}
    tools = [tool for tool in whole.tools if not called or tool_name(tool) in called]
    return arguments_asked_for(whole.messages[at]["content"], tools, whole.messages[:at])


def _calls_at(
    messages: Sequence[Message], at: int, tools: Sequence[Tool], parser: Parser
) -> list[Any]:
    message, has_result = messages[at], _has_result(messages, at)
    calls: list[ToolCall] = message.get("tool_calls", [])
    if calls:
        return calls
    reply = read_text(message["content"], tools, parser, has_result=has_result)
    if has_result and tools and not reply.tool_calls:
        raise InputError(
            f"a tool's result follows message {at + 1}, in which no call was found. Write the call "
            "under `tool_calls`, read it with parser=FILE.py:FUNCTION, or give it a `weight` of 0"
        )
    return reply.tool_calls


def _has_result(messages: Sequence[Message], at: int) -> bool:
    return at + 1 < len(messages) and messages[at + 1]["role"] == "tool"
