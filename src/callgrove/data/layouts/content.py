"""What a layout's reader returns, and helpers that read the columns which layouts share."""

from dataclasses import dataclass, field
from typing import Any

from callgrove.chat.messages import as_text, assistant_message
from callgrove.data.columns import Columns
from callgrove.data.layouts.conversations import as_messages, is_message
from callgrove.errors import InputError
from callgrove.records import Message
from callgrove.util.values import as_list, decoded

# The names that a column may have, in order of preference.
CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "query", "problem", "problem_statement", "instruction", "input")
REPLIES = ("completion", "output", "response")
ANSWERS = (
    *("answer", "answers", "ground_truth", "tool_calls", "label", "target", "solution"),
    *(*REPLIES, "answerkey"),
)
TOOLS = ("tools", "functions", "function", "available_tools")
SYSTEM = ("system", "system_prompt", "system_message")
_SUBJECTS = (
    *("instruction", "context", "contexts", "passage", "flores_passage", "paragraph", "premise"),
    *("story", "article", "document", "body", "table"),
)
"""Beside a question, these hold what it is about."""


@dataclass(frozen=True)
class Content:
    """What a layout's reader finds in a row."""

    layout: str
    """The name that `callgrove data check` reports."""
    messages: list[Message]
    answer: Any = None
    tools: Any = None
    """The tools as the row lists them: "" for an empty column, and None for no column."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Values to add to `task.extra`, which also gets every column that was not taken."""
    reward: str | None = None
    """The built-in reward that such rows are scored with."""
    recorded: bool = False
    """Whether the assistant's messages are the answers."""


def take_prompt(row: Columns) -> list[Message]:
    """The prompt column as messages, joined with any columns that hold its subject."""
    if (given := row.take(*PROMPTS)) is None:
        return []
    if isinstance(given, str | int | float) and not row.is_mapped("prompt"):
        if _holds_messages(given):
            return as_messages(given, "prompt")
        # Beside a question, these hold its subject, as in Alpaca and Dolly.
        keys = [key for key in ("input", "context") if isinstance(row.peek(key), str | int | float)]
        parts = [given, *map(row.take, keys)]
        given = "\n\n".join(filter(None, map(as_text, parts)))
        for key in ("question", "problem"):  # Beside a `prompt` that only says what to do.
            if (question := _as_subject(row.peek(key))) and question not in given:
                given = f"{given}\n\n{question}"
        for key in _SUBJECTS:
            if (subject := _as_subject(row.peek(key))) and subject not in given:
                given = f"{subject}\n\n{given}"
    return as_messages(given, "prompt")


def _as_subject(value: Any) -> str:
    if isinstance(value, list | tuple) and all(isinstance(one, str) for one in value):
        return "\n\n".join(value).strip()
    return "" if value is None else as_text(value, data=True).strip()


def _holds_messages(value: Any) -> bool:
    listed = decoded(value, python=True)
    return is_message(listed) or (isinstance(listed, list) and any(map(is_message, listed)))


def take_answer(row: Columns) -> Any:
    """The answer. A column with another name than `answer` also stays in `task.extra`."""
    key = row.first(*ANSWERS)
    return row.take(key) if key == "answer" else row.peek(key)


def take_history(row: Columns) -> list[Message]:
    """The turns before a prompt, as messages or as pairs of a question and its reply."""
    if not (given := row.take("history")) or _holds_messages(given):
        return as_messages(given or [], "history")
    history: list[Message] = []
    for pair in as_list(given, "history"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise InputError("`history` must be messages, or a list of [question, reply] pairs")
        history += [
            {"role": "user", "content": as_text(pair[0])},
            assistant_message(as_text(pair[1])),
        ]
    return history


def take_tools(row: Columns) -> Any:
    listed = row.has(*TOOLS)
    tools = row.take(*TOOLS)
    return "" if listed and tools is None else tools


def required(value: Any, name: str) -> Any:
    if value is None:
        raise InputError(f"`{name}` is missing or empty")
    return value
